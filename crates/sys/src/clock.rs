//! Access to the system clocks.

use std::time::Duration;

use nix::time::{ClockId, clock_gettime};
use time::OffsetDateTime;

/// Returns the number of seconds since the Unix epoch.
pub fn now() -> i64 {
    OffsetDateTime::now_utc().unix_timestamp()
}

/// Returns the number of seconds since boot, on the monotonic clock by which nftables set elements
/// expire.
pub fn uptime() -> u64 {
    uptime_ms() / 1000
}

pub fn uptime_ms() -> u64 {
    clock_gettime(ClockId::CLOCK_MONOTONIC)
        .map_or(0, |time| Duration::from(time).as_millis() as u64)
}

/// Returns the time since boot including any suspension, which is the clock that process start
/// times refer to.
pub fn boot_time() -> Duration {
    clock_gettime(ClockId::CLOCK_BOOTTIME).map_or(Duration::ZERO, Duration::from)
}

/// Returns seconds and nanoseconds since the Unix epoch, on the coarse clock that the kernel uses
/// for file timestamps.
pub fn file_time() -> (i64, i64) {
    clock_gettime(ClockId::CLOCK_REALTIME_COARSE)
        .map_or((0, 0), |time| (time.tv_sec(), time.tv_nsec()))
}
