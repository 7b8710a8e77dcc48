//! Processes, as `/proc` shows them.

use std::fs;
use std::str::FromStr;

const START_TIME: usize = 22;

/// A field of `/proc/PID/stat`, counted as in proc(5). The name before them is the process's own text.
pub fn stat_field<T: FromStr>(pid: i32, field: usize) -> Option<T> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let (_, fields) = stat.rsplit_once(')')?;
    fields.split_whitespace().nth(field - 3)?.parse().ok()
}

/// In ticks since the boot. It tells a process from a later one with the same id. None if it has ended.
pub fn start_time(pid: i32) -> Option<u64> {
    stat_field(pid, START_TIME)
}
