//! Process information from `/proc`.

use std::fs;
use std::str::FromStr;

const START_TIME: usize = 22;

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

/// Returns whether this process runs as root.
pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}
