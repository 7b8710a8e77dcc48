//! The system log.

use std::time::Duration;

use syslog::{Facility, Formatter3164};

use super::run;
use crate::model::finding::Severity;
use crate::model::text::plain;

/// Logging never fails a start, and a stuck syslog daemon never holds one up for long.
pub fn write(severity: Severity, lines: impl IntoIterator<Item = String>) {
    let lines: Vec<_> = lines.into_iter().map(|line| plain(&line)).collect();
    let _ = run::within(Duration::from_secs(1), move || {
        let format = Formatter3164 {
            facility: Facility::LOG_DAEMON,
            hostname: None,
            process: "agentguard".into(),
            pid: std::process::id(),
        };
        let Ok(mut logger) = syslog::unix(format) else { return };
        for line in lines {
            let _ = match severity {
                Severity::Refuse => logger.err(line),
                Severity::Warn => logger.warning(line),
                Severity::Note => logger.info(line),
            };
        }
    });
}
