//! Other programs and slow calls, each with a deadline.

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
/// How long a program gets to clean up after SIGTERM.
const GRACE: Duration = Duration::from_secs(5);
const MAX_OUTPUT: u64 = 16 << 20;

/// Starts `work` on a thread that is left behind if nobody waits for it.
pub fn background<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<Receiver<T>> {
    let (sender, receiver) = mpsc::channel();
    thread::Builder::new()
        .spawn(move || sender.send(work()).is_ok())
        .context("cannot start a thread")?;
    Ok(receiver)
}

/// For calls that take no timeout, such as any on pmxcfs.
pub fn within<T: Send + 'static>(
    limit: Duration,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    background(work)?
        .recv_timeout(limit)
        .map_err(|_| anyhow!("no answer within {} s", limit.as_secs()))
}

/// A program of the system, whatever the caller's environment.
pub fn system(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command
        .env_clear()
        .env("PATH", PATH)
        .env("LC_ALL", "C")
        .env("HOME", "/root");
    command
}

pub struct Output {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    /// The last lines of its output, or else its exit status.
    pub fn complaint(&self) -> String {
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

fn name(command: &Command) -> String {
    command.get_program().to_string_lossy().into_owned()
}

/// In a process group of its own, so that a timeout ends its children too.
pub fn spawn(command: &mut Command) -> Result<Child> {
    command
        .process_group(0)
        .spawn()
        .with_context(|| format!("cannot run {}", name(command)))
}

/// For a child that [`spawn`] started.
pub fn wait(name: &str, mut child: Child, limit: Duration) -> Result<ExitStatus> {
    let group = Pid::from_raw(child.id().try_into()?);
    let ended = background(move || child.wait())?;
    if let Ok(status) = ended.recv_timeout(limit) {
        return Ok(status?);
    }
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        let _ = killpg(group, signal);
        let _ = ended.recv_timeout(GRACE);
    }
    bail!(
        "{name} did not finish within {} s, and was ended",
        limit.as_secs()
    )
}

/// All that comes through the pipe, once it has been closed.
pub fn collect(pipe: Option<impl Read + Send + 'static>) -> Result<Receiver<String>> {
    background(move || {
        let mut bytes = Vec::new();
        let _ = pipe.map(|pipe| pipe.take(MAX_OUTPUT).read_to_end(&mut bytes));
        String::from_utf8_lossy(&bytes).into_owned()
    })
}

/// Runs it with `input`, whatever its exit status.
pub fn capture(command: &mut Command, input: &str, limit: Duration) -> Result<Output> {
    // Not a pipe: if we were killed while filling one, `nft` would carry out the first half of a transaction.
    let stdin = File::from(memfd_create(c"input", MFdFlags::MFD_CLOEXEC)?);
    stdin.write_all_at(input.as_bytes(), 0)?;
    let mut child = spawn(
        command
            .stdin(stdin)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped()),
    )?;
    let pipes = [collect(child.stdout.take())?, collect(child.stderr.take())?];
    let status = wait(&name(command), child, limit)?;
    // A daemon that it left behind may hold the pipes open.
    let [stdout, stderr] = pipes.map(|pipe| {
        pipe.recv_timeout(Duration::from_secs(1))
            .unwrap_or_default()
    });
    Ok(Output {
        status,
        stdout,
        stderr,
    })
}

/// Its standard output, if it succeeds.
pub fn succeed(command: &mut Command, input: &str, limit: Duration) -> Result<String> {
    let output = capture(command, input, limit)?;
    if !output.status.success() {
        bail!("{} failed: {}", name(command), output.complaint());
    }
    Ok(output.stdout)
}

/// Runs it with our own output.
pub fn pass_through(command: &mut Command, limit: Duration) -> Result<ExitStatus> {
    let child = spawn(command.stdin(Stdio::null()))?;
    wait(&name(command), child, limit)
}
