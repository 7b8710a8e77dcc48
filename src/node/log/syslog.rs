//! Writes to the system log.

use crate::model::finding::Severity;
use crate::model::text::for_log;
use crate::sys::syslog::{self, Level};

pub fn write(severity: Severity, lines: impl IntoIterator<Item = String>) {
    let level = match severity {
        Severity::Refuse => Level::Error,
        Severity::Warn => Level::Warning,
        Severity::Note => Level::Info,
    };
    syslog::write(
        "agentguard",
        level,
        lines.into_iter().map(|line| for_log(&line)).collect(),
    );
}
