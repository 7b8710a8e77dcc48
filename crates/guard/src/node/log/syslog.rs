//! Writes to the system log.

use agentguard_plan::model::finding::Severity;
use agentguard_plan::model::text::sanitize_for_log;
use agentguard_sys::syslog::{self, Level};

pub fn write(severity: Severity, lines: impl IntoIterator<Item = String>) {
    let level = match severity {
        Severity::Refuse => Level::Error,
        Severity::Warn => Level::Warning,
        Severity::Note => Level::Info,
    };
    syslog::write(
        "agentguard",
        level,
        lines
            .into_iter()
            .map(|line| sanitize_for_log(&line))
            .collect(),
    );
}
