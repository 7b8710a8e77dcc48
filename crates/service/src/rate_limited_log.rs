//! The service's errors, in syslog.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Result;

use agentguard_guard::node::log::syslog;
use agentguard_plan::model::finding::Severity;

/// Says each kind of trouble once in a while, however often it recurs.
#[derive(Default)]
pub struct Complaints(BTreeMap<String, Instant>);

impl Complaints {
    const QUIET: Duration = Duration::from_secs(600);

    pub fn about<T>(&mut self, what: &str, outcome: Result<T>) -> Option<T> {
        let error = match outcome {
            Ok(value) => return Some(value),
            Err(error) => error,
        };
        self.0.retain(|_, said| said.elapsed() < Self::QUIET);
        self.0.entry(what.into()).or_insert_with(|| {
            syslog::write(Severity::Refuse, [format!("cannot {what}: {error:#}")]);
            Instant::now()
        });
        None
    }
}
