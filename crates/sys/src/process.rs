//! Process information from `/proc`, and process file descriptors.

use std::fs;
use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::str::FromStr;

use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

const START_TIME: usize = 22;
const STDERR: RawFd = 2;

/// Returns a field of `/proc/PID/stat`, numbered as in proc(5). Parsing starts after the last `)`,
/// because the process controls the command name before it.
pub fn stat_field<T: FromStr>(pid: i32, field: usize) -> Option<T> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let (_, fields) = stat.rsplit_once(')')?;
    fields.split_whitespace().nth(field - 3)?.parse().ok()
}

/// Returns a process's start time in clock ticks since boot, or `None` if the process does not
/// exist. The start time distinguishes processes that reuse a PID.
pub fn start_time(pid: i32) -> Option<u64> {
    stat_field(pid, START_TIME)
}

/// Returns a descriptor that becomes readable when the process exits.
pub fn pidfd(pid: i32) -> io::Result<OwnedFd> {
    let pid = Pid::from_raw(pid.max(0)).ok_or(Errno::SRCH)?;
    Ok(pidfd_open(pid, PidfdFlags::empty())?)
}

/// Duplicates the standard error of another process. The two descriptors share a file offset.
pub fn duplicate_stderr(pid: i32) -> io::Result<fs::File> {
    Ok(pidfd_getfd(pidfd(pid)?, STDERR, PidfdGetfdFlags::empty())?.into())
}

/// Returns whether this process runs as root.
pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}
