//! Rate-limited logging of the service's errors to syslog.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Result;

use agentguard_guard::node::log::syslog;
use agentguard_plan::model::finding::Severity;

/// An error log that reports each failing operation at most once per [`Self::INTERVAL`].
#[derive(Default)]
pub struct RateLimitedLog(BTreeMap<String, Instant>);

impl RateLimitedLog {
    const INTERVAL: Duration = Duration::from_secs(600);

    /// Returns the value of `outcome`, or logs its error as "cannot `action`: ..." and returns
    /// `None`.
    pub fn log_err<T>(&mut self, action: &str, outcome: Result<T>) -> Option<T> {
        let error = match outcome {
            Ok(value) => return Some(value),
            Err(error) => error,
        };
        self.0
            .retain(|_, logged_at| logged_at.elapsed() < Self::INTERVAL);
        self.0.entry(action.into()).or_insert_with(|| {
            syslog::write(Severity::Refuse, [format!("cannot {action}: {error:#}")]);
            Instant::now()
        });
        None
    }
}
