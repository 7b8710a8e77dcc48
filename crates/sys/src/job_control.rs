//! Job control: sessions, process groups, and the foreground process group of a terminal.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::process::Child;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::poll::PollFlags;
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{Pid, dup2_stderr, dup2_stdout, getpgid, getpgrp, setsid, tcgetpgrp};
use rustix::process::{PidfdFlags, pidfd_open};

use crate::poll;

/// A process group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProcessGroup(Pid);

impl ProcessGroup {
    /// Returns the group of this process.
    pub fn current() -> Self {
        Self(getpgrp())
    }

    /// Returns the group of a process, or `None` if the process does not exist.
    pub fn of(pid: i32) -> Option<Self> {
        getpgid(Some(Pid::from_raw(pid))).ok().map(Self)
    }

    /// Returns the PIDs of the processes in the group.
    pub fn members(self) -> impl Iterator<Item = i32> {
        fs::read_dir("/proc")
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
            .filter(move |pid| Self::of(*pid) == Some(self))
    }

    /// Sends a signal to every process in the group.
    pub fn signal(self, signal: Signal) -> io::Result<()> {
        Ok(killpg(self.0, signal)?)
    }

    /// Returns whether the group still has a process that can be signalled.
    pub fn exists(self) -> bool {
        killpg(self.0, None).is_ok()
    }
}

/// Sends a signal to one process.
pub fn signal_process(pid: i32, signal: Signal) -> io::Result<()> {
    Ok(kill(Pid::from_raw(pid), signal)?)
}

/// Returns whether standard input is a terminal on which this process is a background job. Reading
/// the terminal would then stop the process.
pub fn is_background_job() -> bool {
    tcgetpgrp(io::stdin()).is_ok_and(|foreground| foreground != getpgrp())
}

/// Returns whether the child exits within `limit`. The child is not reaped.
pub fn exits_within(child: &Child, limit: Duration) -> Result<bool> {
    let pidfd = pidfd_open(rustix::process::Pid::from_child(child), PidfdFlags::empty())?;
    Ok(poll::ready(&[(pidfd.as_fd(), PollFlags::POLLIN)], limit)? == [true])
}

/// Starts a new session, which has no controlling terminal.
pub fn start_session() -> Result<()> {
    setsid().map(drop).context("cannot start a new session")
}

/// Redirects standard output and standard error to `/dev/null`.
pub fn discard_output() -> Result<()> {
    let null = File::options().write(true).open("/dev/null")?;
    dup2_stdout(&null)?;
    Ok(dup2_stderr(&null)?)
}
