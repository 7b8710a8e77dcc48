//! Writes to syslog.

use std::time::Duration;

use syslog::{Facility, Formatter3164};

use crate::run;

#[derive(Clone, Copy)]
pub enum Level {
    Error,
    Warning,
    Info,
}

/// Writes lines to syslog, ignoring errors. An unresponsive syslog daemon delays the caller by at
/// most one second.
pub fn write(program: &'static str, level: Level, lines: Vec<String>) {
    let _ = run::with_timeout(Duration::from_secs(1), move || {
        let format = Formatter3164 {
            facility: Facility::LOG_DAEMON,
            hostname: None,
            process: program.into(),
            pid: std::process::id(),
        };
        let Ok(mut logger) = syslog::unix(format) else {
            return;
        };
        for line in lines {
            let _ = match level {
                Level::Error => logger.err(line),
                Level::Warning => logger.warning(line),
                Level::Info => logger.info(line),
            };
        }
    });
}
