//! What a container's log holds: one JSON object per line. A later version may add fields and kinds.

use serde::{Deserialize, Serialize};

use super::finding::Finding;
use super::net::Destination;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Start,
    Stop,
    Refusal,
    Snapshot,
    Policy,
    Quarantine,
    Repair,
    /// `verify` sent its probes, which count as the container's.
    Verify,
    /// Packets that were dropped.
    Blocked,
    /// Lookups of a name that is not allowed.
    Lookup,
    /// More was dropped than the log lists.
    Flood,
    /// A name that resolved under `egress = "learn"`.
    Learned,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    /// Seconds since the epoch.
    pub time: i64,
    pub kind: Kind,
    /// Raw. Whatever shows it escapes it.
    pub text: Option<String>,
    pub destination: Option<Destination>,
    pub name: Option<String>,
    /// Packets or lookups.
    pub count: Option<u64>,
    /// What `agentguard allow` would need in order to permit it.
    pub allow: Option<String>,
}

impl Event {
    pub fn new(time: i64, kind: Kind) -> Self {
        Self { time, kind, text: None, destination: None, name: None, count: None, allow: None }
    }
}

/// The reasons of a refusal, in one line.
pub fn reasons(findings: &[Finding]) -> String {
    let refusals = findings.iter().filter(|finding| finding.refuses());
    refusals.map(|finding| finding.message.as_str()).collect::<Vec<_>>().join("; ")
}
