//! Runs external programs and blocking calls with a timeout.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

const PATH: &str = "/usr/sbin:/usr/bin:/sbin:/bin";
/// How long a program may take to clean up after SIGTERM.
const GRACE_PERIOD: Duration = Duration::from_secs(5);
const MAX_OUTPUT: u64 = 16 << 20;

/// Runs `work` on a detached thread, and returns a receiver for its result.
pub fn background<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<Receiver<T>> {
    let (sender, receiver) = mpsc::channel();
    thread::Builder::new()
        .spawn(move || sender.send(work()).is_ok())
        .context("cannot start a thread")?;
    Ok(receiver)
}

/// Runs `work` with a timeout, for blocking calls that have none, such as any access to pmxcfs.
/// After a timeout, the thread keeps running.
pub fn with_timeout<T: Send + 'static>(
    limit: Duration,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    background(work)?
        .recv_timeout(limit)
        .map_err(|_| anyhow!("no answer within {} s", limit.as_secs()))
}

/// Builds a command for a system program, with a fixed environment that is independent of the
/// caller's.
pub fn system(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command
        .env_clear()
        .env("PATH", PATH)
        .env("LC_ALL", "C")
        .env("HOME", "/root");
    command
}

/// The exit status and captured output of a program.
pub struct CommandOutput {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl CommandOutput {
    /// Summarizes a failure: the last lines of stderr, or of stdout if stderr is empty, or else the
    /// exit status.
    pub fn error_summary(&self) -> String {
        let text = if self.stderr.trim().is_empty() {
            &self.stdout
        } else {
            &self.stderr
        };
        let lines: Vec<_> = text
            .lines()
            .map(str::trim)
            .filter(|line| !line.trim_matches(['^', '~', ' ']).is_empty())
            .collect();
        if lines.is_empty() {
            self.status.to_string()
        } else {
            lines[lines.len().saturating_sub(4)..].join("; ")
        }
    }
}

fn program_name(command: &Command) -> String {
    command.get_program().to_string_lossy().into_owned()
}

/// Spawns a command in its own process group, so that a timeout also terminates its children.
pub fn spawn(command: &mut Command) -> Result<Child> {
    command
        .process_group(0)
        .spawn()
        .with_context(|| format!("cannot run {}", program_name(command)))
}

/// Waits for a child started by [`spawn`]. On timeout, sends SIGTERM and then SIGKILL to its
/// process group, and fails.
pub fn wait(name: &str, mut child: Child, limit: Duration) -> Result<ExitStatus> {
    let group = Pid::from_raw(child.id().try_into()?);
    let ended = background(move || child.wait())?;
    if let Ok(status) = ended.recv_timeout(limit) {
        return Ok(status?);
    }
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        let _ = killpg(group, signal);
        let _ = ended.recv_timeout(GRACE_PERIOD);
    }
    bail!(
        "{name} did not finish within {} s, and was terminated",
        limit.as_secs()
    )
}

/// Reads a pipe in the background. The receiver gets the content once the pipe is closed.
pub fn collect(pipe: Option<impl Read + Send + 'static>) -> Result<Receiver<String>> {
    background(move || {
        let mut bytes = Vec::new();
        let _ = pipe.map(|pipe| pipe.take(MAX_OUTPUT).read_to_end(&mut bytes));
        String::from_utf8_lossy(&bytes).into_owned()
    })
}

/// Runs a command with `input` on standard input, and captures its output. A non-zero exit status
/// is not an error.
pub fn capture(command: &mut Command, input: &str, limit: Duration) -> Result<CommandOutput> {
    // Use a memfd instead of a pipe. If this process were killed while writing to a pipe, `nft`
    // would apply half of a transaction.
    let stdin = File::from(memfd_create(c"input", MFdFlags::MFD_CLOEXEC)?);
    stdin.write_all_at(input.as_bytes(), 0)?;
    let mut child = spawn(
        command
            .stdin(stdin)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped()),
    )?;
    let pipes = [collect(child.stdout.take())?, collect(child.stderr.take())?];
    let status = wait(&program_name(command), child, limit)?;
    // Limit the wait, because a daemon that the command started may keep the pipes open.
    let [stdout, stderr] = pipes.map(|pipe| {
        pipe.recv_timeout(Duration::from_secs(1))
            .unwrap_or_default()
    });
    Ok(CommandOutput {
        status,
        stdout,
        stderr,
    })
}

/// Runs a command and returns its standard output. Fails if the exit status is not zero.
pub fn check_output(command: &mut Command, input: &str, limit: Duration) -> Result<String> {
    let output = capture(command, input, limit)?;
    if !output.status.success() {
        bail!(
            "{} failed: {}",
            program_name(command),
            output.error_summary()
        );
    }
    Ok(output.stdout)
}

/// Runs a command that inherits this process's standard output and standard error.
pub fn pass_through(command: &mut Command, limit: Duration) -> Result<ExitStatus> {
    let child = spawn(command.stdin(Stdio::null()))?;
    wait(&program_name(command), child, limit)
}
