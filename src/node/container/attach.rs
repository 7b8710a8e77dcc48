//! Runs a command in a container through `lxc-attach`, as `pct exec` does.
//!
//! The guest gets pipes, or a terminal that LXC makes for it. It never gets a descriptor of ours, nor the admin's
//! terminal, into which it could type.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::fchown;
use std::os::unix::process::ExitStatusExt;
use std::process::Child;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::Receiver;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::poll::PollFlags;
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{Pid, getpgid, getpgrp, tcgetpgrp};

use super::lxc::Init;
use crate::pve::id::Vmid;
use crate::sys::{files, poll, run};

const LOGIN: &str = include_str!("login.sh");
/// The most that a pipe holds, and so the most output that can be left when the command has ended.
const MAX_LEFT: usize = 1 << 20;

#[derive(Clone, Debug, Default)]
pub struct GuestCommand {
    /// None is `agent` if the guest has that user, and else root.
    pub user: Option<String>,
    /// None is the user's home.
    pub directory: Option<OsString>,
    pub environment: Vec<(String, OsString)>,
    /// Empty for the user's shell.
    pub words: Vec<OsString>,
}

pub type Sink = Box<dyn Write + Send>;

pub enum Streams {
    /// Our own input and output.
    Passed,
    /// This input, and both outputs into the sink.
    Scripted(Vec<u8>, Sink),
}

pub struct Attached {
    child: Child,
    has_ended: Arc<AtomicBool>,
    outputs: Vec<Receiver<()>>,
    /// The command's process group, once it has been sent a signal.
    group: Option<Pid>,
    has_signalled_group: bool,
}

/// Ends when the command has, even if something that it started still holds the pipe.
fn carry_output(mut pipe: File, mut sink: Sink, has_ended: &AtomicBool) {
    let mut buffer = vec![0; 64 << 10];
    let mut left = MAX_LEFT;
    loop {
        let is_last_round = has_ended.load(Ordering::SeqCst);
        let patience = Duration::from_millis(if is_last_round { 0 } else { 50 });
        if !poll::ready(&[(pipe.as_fd(), PollFlags::POLLIN)], patience).is_ok_and(|ready| ready == [true]) {
            if is_last_round {
                return;
            }
            continue;
        }
        let Ok(length @ 1..) = pipe.read(&mut buffer) else { return };
        if is_last_round {
            left = left.saturating_sub(length);
        }
        if sink.write_all(&buffer[..length]).and_then(|()| sink.flush()).is_err() || left == 0 {
            return;
        }
    }
}

/// Not `io::copy`, whose `splice` would keep the pipe locked while it waits for input.
fn carry_input(mut source: impl Read, mut pipe: io::PipeWriter) {
    let mut buffer = vec![0; 64 << 10];
    while let Ok(length @ 1..) = source.read(&mut buffer) {
        if pipe.write_all(&buffer[..length]).is_err() {
            return;
        }
    }
}

/// Reading the terminal would then stop this process, and nobody would watch the command.
fn is_background_job() -> bool {
    tcgetpgrp(io::stdin()).is_ok_and(|foreground| foreground != getpgrp())
}

impl Attached {
    pub fn start(vmid: Vmid, init: Init, job: &GuestCommand, streams: Streams) -> Result<Self> {
        let guests_root = init.mapped_root()?;
        let has_ended = Arc::new(AtomicBool::new(false));
        let mut outputs = Vec::new();
        let mut output_to = |sink: Sink| {
            let (reader, writer) = io::pipe()?;
            fchown(&writer, Some(guests_root.0), Some(guests_root.1))?;
            let has_ended = has_ended.clone();
            outputs
                .push(run::background(move || carry_output(OwnedFd::from(reader).into(), sink, &has_ended))?);
            anyhow::Ok(writer)
        };
        let input_from = |source: Box<dyn Read + Send>| {
            let (reader, writer) = io::pipe()?;
            fchown(&reader, Some(guests_root.0), Some(guests_root.1))?;
            run::background(move || carry_input(source, writer))?;
            anyhow::Ok(reader)
        };

        let has_input = !is_background_job();
        let is_interactive = has_input && io::stdin().is_terminal() && io::stdout().is_terminal();
        let has_terminal = is_interactive && matches!(streams, Streams::Passed);
        // In a session of its own, /dev/tty does not lead to the admin's terminal.
        let mut command = run::system(if has_terminal { "lxc-attach" } else { "setsid" });
        if !has_terminal {
            command.arg("lxc-attach");
        }
        command
            .env_remove("LC_ALL")
            .envs(std::env::var_os("TERM").filter(|_| has_terminal).map(|it| ("TERM", it)));
        command.args(["--name", &vmid.to_string(), "--clear-env", "--keep-var", "TERM"]);
        // Not as arguments, which every user of the node can read. And not under their own names, since one
        // such as LD_PRELOAD would take effect on the node.
        let mut script = String::from("export_given() {\n:\n");
        for (number, (name, value)) in job.environment.iter().enumerate() {
            let carrier = format!("AGENTGUARD_{number}");
            command.env(&carrier, value).args(["--keep-var", &carrier]);
            script += &format!("export {name}=\"${carrier}\"; unset {carrier}\n");
        }

        command.args(["--", "/bin/sh", "-c", &(script + "}\n" + LOGIN), "agentguard"]);
        command
            .arg(job.user.as_deref().unwrap_or_default())
            .arg(job.directory.as_deref().unwrap_or_default());
        command.args(&job.words);

        match streams {
            Streams::Scripted(input, sink) => {
                let output = output_to(sink)?;
                command
                    .stdin(input_from(Box::new(io::Cursor::new(input)))?)
                    .stdout(output.try_clone()?)
                    .stderr(output);
            }
            Streams::Passed if has_terminal => {
                if !io::stderr().is_terminal() {
                    command.stderr(output_to(Box::new(io::stderr()))?);
                }
            }
            Streams::Passed => {
                command.stdin(input_from(if has_input {
                    Box::new(io::stdin())
                } else {
                    Box::new(io::empty())
                })?);
                command.stdout(output_to(Box::new(io::stdout()))?).stderr(output_to(Box::new(io::stderr()))?);
            }
        }
        let child = command.spawn().context("cannot run lxc-attach")?;
        Ok(Self { child, has_ended, outputs, group: None, has_signalled_group: false })
    }

    /// Not `lxc-attach`, which would end at once, and so hide the command's status.
    fn signal_group(&mut self, group: Pid, signal: Signal) {
        self.has_signalled_group = true;
        let names = fs::read_dir("/proc").into_iter().flatten().flatten().map(|entry| entry.file_name());
        for pid in names.filter_map(|name| name.to_str()?.parse().ok()).map(Pid::from_raw) {
            if getpgid(Some(pid)) == Ok(group) && pid.as_raw().unsigned_abs() != self.child.id() {
                let _ = kill(pid, signal);
            }
        }
    }

    /// With `to_all`, SIGTERM goes to what the command has started too. False if it has not started yet.
    pub fn signal(&mut self, signal: Signal, to_all: bool) -> bool {
        let id = self.child.id();
        let children = fs::read_to_string(format!("/proc/{id}/task/{id}/children")).unwrap_or_default();
        let Some(pid) =
            children.split_whitespace().last().and_then(|pid| pid.parse().ok()).map(Pid::from_raw)
        else {
            return false;
        };
        // As from a terminal, these two go to all that it has started. `lxc-attach` ignores them.
        self.group = getpgid(Some(pid)).ok().filter(|group| *group != getpgrp()).or(self.group);
        match (signal, self.group) {
            (Signal::SIGINT | Signal::SIGQUIT, Some(group)) => killpg(group, signal).is_ok(),
            (Signal::SIGTERM, Some(group)) if to_all => {
                self.signal_group(group, signal);
                true
            }
            _ => kill(pid, signal).is_ok(),
        }
    }

    pub fn ends_within(&self, limit: Duration) -> Result<bool> {
        let pid = rustix::process::Pid::from_child(&self.child);
        let end = rustix::process::pidfd_open(pid, rustix::process::PidfdFlags::empty())?;
        Ok(poll::ready(&[(end.as_fd(), PollFlags::POLLIN)], limit)? == [true])
    }

    /// For a command that has ended. Gives its status as a shell would, once all of its output has been passed on.
    pub fn status(&mut self) -> Result<u8> {
        let status = self.child.wait()?;
        self.has_ended.store(true, Ordering::SeqCst);
        for output in &self.outputs {
            // A pager may hold it up, but not for ever.
            let _ = output.recv_timeout(Duration::from_secs(3600));
        }
        Ok(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
    }

    /// A signal that ends a script leaves the programs that it has started.
    pub fn end_leftovers(&mut self, grace: Duration) -> Result<()> {
        // Until then, `lxc-attach` itself counts as one of the group.
        self.child.wait()?;
        let Some(group) = self.group else { return Ok(()) };
        if !self.has_signalled_group {
            self.signal_group(group, Signal::SIGTERM);
        }
        if files::poll(grace, || Ok(killpg(group, None).err()))?.is_none() {
            let _ = killpg(group, Signal::SIGKILL);
        }
        Ok(())
    }

    /// For a command that cannot end, such as a frozen one. This gives the terminal back.
    pub fn detach(mut self) {
        if let Ok(pid) = self.child.id().try_into() {
            let _ = kill(Pid::from_raw(pid), Signal::SIGTERM);
        }
        if self.ends_within(Duration::from_secs(2)).unwrap_or(false) {
            let _ = self.status();
        } else {
            let _ = self.child.kill();
        }
    }
}
