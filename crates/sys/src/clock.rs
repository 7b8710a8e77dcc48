//! The time.

use std::time::Duration;

use nix::time::{ClockId, clock_gettime};
use time::OffsetDateTime;

/// Seconds since the epoch.
pub fn now() -> i64 {
    OffsetDateTime::now_utc().unix_timestamp()
}

/// Seconds since the boot, on the clock by which the kernel's sets expire.
pub fn uptime() -> u64 {
    uptime_ms() / 1000
}

pub fn uptime_ms() -> u64 {
    clock_gettime(ClockId::CLOCK_MONOTONIC)
        .map_or(0, |time| Duration::from(time).as_millis() as u64)
}

/// Seconds and nanoseconds since the epoch, on the clock that stamps files.
pub fn file_time() -> (i64, i64) {
    clock_gettime(ClockId::CLOCK_REALTIME_COARSE)
        .map_or((0, 0), |time| (time.tv_sec(), time.tv_nsec()))
}
