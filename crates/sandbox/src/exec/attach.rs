//! Runs a command in a container through `lxc-attach`, as `pct exec` does.
//!
//! The guest gets pipes, or a terminal that LXC allocates. It never gets one of agentguard's file
//! descriptors, or the admin's terminal, into which it could inject input.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::fchown;
use std::os::unix::process::ExitStatusExt;
use std::process::Child;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, bail};

use agentguard_guard::node::container::lxc::Init;
use agentguard_pve::id::Vmid;
use agentguard_sys::job_control::{self, ProcessGroup, is_background_job, signal_process};
use agentguard_sys::poll::PollFlags;
use agentguard_sys::signals::Signal;
use agentguard_sys::stdio::Blocking;
use agentguard_sys::{files, poll, run};

use crate::run::output::{OutputStream, Recorder};

const LOGIN: &str = include_str!("login.sh");
const COMMAND: &str = include_str!("command.sh");
/// The maximum capacity of a pipe, and so the most output that can remain after the command exits.
const MAX_REMAINING_OUTPUT: usize = 1 << 20;

/// A command to run in a container.
#[derive(Clone, Debug, Default)]
pub struct GuestCommand {
    /// The user to run as. Defaults to `agent` if the guest has that user, and to root otherwise.
    pub user: Option<String>,
    /// The working directory. Defaults to the user's home directory.
    pub directory: Option<OsString>,
    pub environment: Vec<(String, OsString)>,
    /// The program and its arguments. If empty, the user's login shell is started.
    pub argv: Vec<OsString>,
    /// Whether to run the program without the variables that the user's profile sets.
    pub skips_profile: bool,
}

pub type Sink = Box<dyn Write + Send>;

pub type SharedRecorder = Arc<Mutex<Recorder>>;

/// How the command's standard streams are connected.
pub enum Streams {
    /// Forwards this process's standard streams. The recorder, if any, also receives the output.
    Forwarded(Option<SharedRecorder>),
    /// Feeds the given bytes to stdin, and writes both stdout and stderr to the sink.
    Scripted(Vec<u8>, Sink),
}

/// A command that is running in a container.
pub struct AttachedCommand {
    child: Child,
    has_ended: Arc<AtomicBool>,
    outputs: Vec<Receiver<io::Result<()>>>,
    /// `lxc-attach` opens this pipe by its path, to log the terminal's output.
    _terminal_log: Option<io::PipeWriter>,
    /// The command's process group, once it has been sent a signal.
    group: Option<ProcessGroup>,
    has_signalled_group: bool,
}

/// The output of a finished command, which may still be being forwarded to a slow reader.
#[derive(Default)]
pub struct PendingOutput(Vec<Receiver<io::Result<()>>>);

impl PendingOutput {
    /// Waits for the output, and returns the status to report for a command that ended with
    /// `status`.
    pub fn wait(&mut self, mut status: u8, timeout: Duration) -> Result<u8> {
        let mut failure = None;
        self.0.retain(|output| match output.recv_timeout(timeout) {
            Ok(result) => {
                failure = failure.take().or(result.err());
                false
            }
            Err(error) => error == RecvTimeoutError::Timeout,
        });
        match failure {
            // Without our pipe in between, the command would have received SIGPIPE.
            Some(error) if error.kind() == io::ErrorKind::BrokenPipe && status == 0 => {
                status = 128 + Signal::SIGPIPE as u8
            }
            Some(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                bail!("cannot write the command's output: {error}")
            }
            _ => {}
        }
        Ok(status)
    }
}

/// The destination of one of the command's output streams.
struct OutputDestination {
    sink: Sink,
    recorder: Option<(SharedRecorder, OutputStream)>,
}

/// Forwards output from `pipe` until the command exits, even if one of its children still holds the
/// pipe open.
fn forward_output(
    mut pipe: File,
    mut to: OutputDestination,
    has_ended: &AtomicBool,
) -> io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    let mut left = MAX_REMAINING_OUTPUT;
    let mut outcome = Ok(());
    while left > 0 {
        let is_last_round = has_ended.load(Ordering::SeqCst);
        let timeout = Duration::from_millis(if is_last_round { 0 } else { 50 });
        if !poll::ready(&[(pipe.as_fd(), PollFlags::POLLIN)], timeout)
            .is_ok_and(|ready| ready == [true])
        {
            if is_last_round {
                break;
            }
            continue;
        }
        let Ok(length @ 1..) = pipe.read(&mut buffer) else {
            break;
        };
        if is_last_round {
            left = left.saturating_sub(length);
        }
        let mut outlives_reader = false;
        if let Some((recorder, stream)) = &to.recorder {
            let mut recorder = recorder.lock().unwrap_or_else(PoisonError::into_inner);
            recorder.record(*stream, &buffer[..length]);
            outlives_reader = recorder.outlives_reader;
        }
        outcome = outcome.and_then(|()| match to.sink.write_all(&buffer[..length]) {
            Err(error) if outlives_reader && error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            result => result,
        });
        // A recorded command continues after a write error such as a full disk, because its output
        // is not lost.
        if outcome
            .as_ref()
            .is_err_and(|error| to.recorder.is_none() || error.kind() == io::ErrorKind::BrokenPipe)
        {
            break;
        }
    }
    outcome
}

/// Forwards input to `pipe`. This avoids `io::copy`, whose `splice` would keep the pipe locked
/// while it waits for input.
fn forward_input(mut source: impl Read, mut pipe: io::PipeWriter) {
    let mut buffer = vec![0; 64 << 10];
    while let Ok(length @ 1..) = source.read(&mut buffer) {
        if pipe.write_all(&buffer[..length]).is_err() {
            return;
        }
    }
}

/// Returns whether a command that uses this process's standard streams gets a terminal.
pub fn has_terminal() -> bool {
    !is_background_job() && io::stdin().is_terminal() && io::stdout().is_terminal()
}

impl AttachedCommand {
    pub fn start(vmid: Vmid, init: Init, job: &GuestCommand, streams: Streams) -> Result<Self> {
        let guest_root = init.mapped_root()?;
        let has_ended = Arc::new(AtomicBool::new(false));
        let mut outputs = Vec::new();
        let recorder = if let Streams::Forwarded(recorder) = &streams {
            recorder.clone()
        } else {
            None
        };
        let mut output_to = |sink: Sink, stream| {
            let to = OutputDestination {
                sink,
                recorder: recorder.clone().map(|recorder| (recorder, stream)),
            };
            let (reader, writer) = io::pipe()?;
            fchown(&writer, Some(guest_root.0), Some(guest_root.1))?;
            let has_ended = has_ended.clone();
            outputs.push(run::background(move || {
                forward_output(OwnedFd::from(reader).into(), to, &has_ended)
            })?);
            anyhow::Ok(writer)
        };
        let input_from = |source: Box<dyn Read + Send>| {
            let (reader, writer) = io::pipe()?;
            fchown(&reader, Some(guest_root.0), Some(guest_root.1))?;
            run::background(move || forward_input(source, writer))?;
            anyhow::Ok(reader)
        };

        let has_terminal = has_terminal() && matches!(streams, Streams::Forwarded(_));
        // In a new session, /dev/tty does not refer to the admin's terminal.
        let mut command = run::system(if has_terminal { "lxc-attach" } else { "setsid" });
        if !has_terminal {
            command.arg("lxc-attach");
        }
        command.env_remove("LC_ALL");
        command.args(["--name", &vmid.to_string(), "--clear-env"]);
        // `--keep-var TERM` would have no effect, because Proxmox sets TERM in `lxc.environment`.
        let terminal_type =
            std::env::var_os("TERM").filter(|_| matches!(streams, Streams::Forwarded(_)));
        let mut terminal_log = None;
        if has_terminal && recorder.is_some() {
            let pipe = terminal_log.insert(output_to(Box::new(io::sink()), OutputStream::Stdout)?);
            command.arg(format!(
                "--pty-log=/proc/{}/fd/{}",
                std::process::id(),
                pipe.as_raw_fd()
            ));
        }
        // Pass the variables through the environment, because every user on the node can read
        // arguments. Use temporary names, because a variable such as LD_PRELOAD would take effect
        // on the node.
        let mut exports = String::new();
        let mut unsets = String::new();
        for (number, (name, value)) in job.environment.iter().enumerate() {
            let carrier = format!("AGENTGUARD_{number}");
            command.env(&carrier, value).args(["--keep-var", &carrier]);
            exports += &format!("export {name}=\"${carrier}\"; ");
            unsets += &format!("unset {carrier}; ");
        }
        let script = format!(
            "export_given() {{ {exports}:; }}\nunset_carriers() {{ {unsets}:; }}\n\
             agentguard_reads_profile={}\n{COMMAND}",
            !job.skips_profile
        );

        command.args(["--", "/bin/sh", "-c", LOGIN, "agentguard"]);
        command
            .arg(script)
            .arg(terminal_type.unwrap_or_default())
            .arg(job.user.as_deref().unwrap_or_default())
            .arg(job.directory.as_deref().unwrap_or_default());
        command.args(&job.argv);

        match streams {
            Streams::Scripted(input, sink) => {
                let output = output_to(sink, OutputStream::Stdout)?;
                command
                    .stdin(input_from(Box::new(io::Cursor::new(input)))?)
                    .stdout(output.try_clone()?)
                    .stderr(output);
            }
            Streams::Forwarded(_) if has_terminal => {
                if !io::stderr().is_terminal() {
                    command.stderr(output_to(
                        Box::new(Blocking(io::stderr())),
                        OutputStream::Stderr,
                    )?);
                }
            }
            Streams::Forwarded(_) => {
                let input: Box<dyn Read + Send> = if is_background_job() {
                    Box::new(io::empty())
                } else {
                    Box::new(Blocking(io::stdin()))
                };
                command.stdin(input_from(input)?);
                command.stdout(output_to(
                    Box::new(Blocking(io::stdout())),
                    OutputStream::Stdout,
                )?);
                command.stderr(output_to(
                    Box::new(Blocking(io::stderr())),
                    OutputStream::Stderr,
                )?);
            }
        }
        let child = command.spawn().context("cannot run lxc-attach")?;
        Ok(Self {
            child,
            has_ended,
            outputs,
            _terminal_log: terminal_log,
            group: None,
            has_signalled_group: false,
        })
    }

    /// Signals every process in the group except `lxc-attach`, which would exit immediately and
    /// hide the command's exit status.
    fn signal_group(&mut self, group: ProcessGroup, signal: Signal) {
        self.has_signalled_group = true;
        for pid in group.members() {
            if pid.unsigned_abs() != self.child.id() {
                let _ = signal_process(pid, signal);
            }
        }
    }

    /// Sends a signal to the command. With `to_all`, SIGTERM also goes to the command's process
    /// group. Returns false if the command has not started yet.
    pub fn signal(&mut self, signal: Signal, to_all: bool) -> bool {
        let id = self.child.id();
        let children =
            fs::read_to_string(format!("/proc/{id}/task/{id}/children")).unwrap_or_default();
        let Some(pid) = children
            .split_whitespace()
            .last()
            .and_then(|pid| pid.parse().ok())
        else {
            return false;
        };
        // Like a terminal, send SIGINT and SIGQUIT to the whole process group. `lxc-attach` ignores
        // both.
        self.group = ProcessGroup::of(pid)
            .filter(|group| *group != ProcessGroup::current())
            .or(self.group);
        match (signal, self.group) {
            (Signal::SIGINT | Signal::SIGQUIT, Some(group)) => group.signal(signal).is_ok(),
            (Signal::SIGTERM, Some(group)) if to_all => {
                self.signal_group(group, signal);
                true
            }
            _ => signal_process(pid, signal).is_ok(),
        }
    }

    /// Returns true if the command exits within `limit`.
    pub fn exits_within(&self, limit: Duration) -> Result<bool> {
        job_control::exits_within(&self.child, limit)
    }

    /// Collects a finished command. Returns its exit status as a shell would report it, and its
    /// remaining output.
    pub fn finish(mut self) -> Result<(u8, PendingOutput)> {
        let status = self.child.wait()?;
        self.has_ended.store(true, Ordering::SeqCst);
        let status = status
            .code()
            .or(status.signal().map(|signal| 128 + signal))
            .unwrap_or(1) as u8;
        Ok((status, PendingOutput(self.outputs)))
    }

    /// Terminates the processes that remain in the command's process group, because a signal that
    /// ends a script leaves its children running. Sends SIGKILL after `grace`.
    pub fn terminate_remaining(&mut self, grace: Duration) -> Result<()> {
        // Reap `lxc-attach` first, because it counts as a member of the group until then.
        self.child.wait()?;
        let Some(group) = self.group else {
            return Ok(());
        };
        if !self.has_signalled_group {
            self.signal_group(group, Signal::SIGTERM);
        }
        if files::poll(grace, || Ok((!group.exists()).then_some(())))?.is_none() {
            let _ = group.signal(Signal::SIGKILL);
        }
        Ok(())
    }

    /// Detaches from a command that cannot exit, such as a frozen one, and releases the terminal.
    pub fn detach(mut self) {
        if let Ok(pid) = self.child.id().try_into() {
            let _ = signal_process(pid, Signal::SIGTERM);
        }
        if self.exits_within(Duration::from_secs(2)).unwrap_or(false) {
            let _ = self
                .finish()
                .and_then(|(status, mut output)| output.wait(status, Duration::from_secs(1)));
        } else {
            let _ = self.child.kill();
        }
    }
}
