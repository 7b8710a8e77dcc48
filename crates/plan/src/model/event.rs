//! What a container's log holds: one JSON object per line. A later version may add fields and kinds.

use serde::{Deserialize, Serialize};

use agentguard_proxy_protocol::Request;

use super::container_id::ContainerId;
use super::entries::Inbound;
use super::finding::Finding;
use super::name::Name;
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
    /// `verify` sent its probes.
    Verify,
    /// Packets that were dropped.
    Blocked,
    /// Packets from a caller that were dropped.
    Inbound,
    /// The rules had no room to remember a connection.
    Full,
    /// Lookups of a name that is not allowed.
    Lookup,
    /// More was dropped than the log lists.
    Flood,
    /// A name that resolved under `egress = "learn"`.
    Learned,
    /// A resolver does not answer the node.
    Resolver,
    /// A request to a host that has a secret.
    Request,
    /// A run of this container started or ended.
    Run,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    /// Seconds since the epoch.
    pub time: i64,
    pub kind: Kind,
    /// Whose line it is. None if 0.1.0 wrote it, or if the container had no id yet.
    pub id: Option<ContainerId>,
    /// Raw. Whatever shows it escapes it.
    pub text: Option<String>,
    pub destination: Option<Destination>,
    pub name: Option<String>,
    /// Packets or lookups.
    pub count: Option<u64>,
    /// What `agentguard allow` would need in order to permit it.
    pub allow: Option<String>,
    /// The port that a blocked caller asked for, and its address.
    pub inbound: Option<Inbound>,
    /// A command that would permit it, where an `allow` entry would not.
    pub fix: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request: Option<Request>,
}

impl Event {
    pub fn new(time: i64, kind: Kind) -> Self {
        Self {
            time,
            kind,
            id: None,
            text: None,
            destination: None,
            name: None,
            count: None,
            allow: None,
            inbound: None,
            fix: None,
            request: None,
        }
    }

    /// The name that `learn` recorded. A line with a text is about a lookup that no allowlist needs.
    pub fn learned_name(&self) -> Option<Name> {
        if self.kind != Kind::Learned || self.text.is_some() {
            return None;
        }
        self.name.as_ref()?.parse().ok()
    }
}

/// The container that has a VMID now, as far as the log of that VMID is concerned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogOwner {
    pub id: Option<ContainerId>,
    /// Lines without an id are this container's from this time on. Zero for one that 0.1.0 guarded.
    since: i64,
}

impl LogOwner {
    /// `predates_ids` says that 0.1.0 guarded the container, and so wrote its lines without an id.
    pub fn following(
        last: Option<Self>,
        id: Option<ContainerId>,
        predates_ids: bool,
        now: i64,
    ) -> Self {
        let since = match last {
            Some(last) if last.id.is_some() && last.id == id => last.since,
            None | Some(Self { id: None, .. }) if predates_ids => 0,
            // Its starts have only been refused so far.
            Some(Self {
                id: None,
                since: since @ 1..,
            }) => since,
            _ => now,
        };
        Self { id, since }
    }

    pub fn owns(&self, event: &Event) -> bool {
        match event.id {
            Some(id) => self.id == Some(id),
            None => event.time >= self.since,
        }
    }
}

/// The reasons of a refusal, in one line.
pub fn reasons(findings: &[Finding]) -> String {
    let refusals = findings.iter().filter(|finding| finding.refuses());
    refusals
        .map(|finding| finding.message.as_str())
        .collect::<Vec<_>>()
        .join("; ")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::samples::id;

    fn line(time: i64, id: Option<ContainerId>) -> Event {
        Event {
            id,
            ..Event::new(time, Kind::Start)
        }
    }

    #[test]
    fn lines_of_the_first_release_stay_with_their_container() {
        let upgraded = LogOwner::following(None, Some(id(1)), true, 100);
        let later = LogOwner::following(Some(upgraded), Some(id(1)), false, 200);
        assert!(later.owns(&line(50, None)));
        for last in [
            None,
            Some(later),
            Some(LogOwner::following(None, None, true, 100)),
        ] {
            let successor = LogOwner::following(last, Some(id(2)), false, 300);
            assert!(!successor.owns(&line(50, None)) && !successor.owns(&line(300, Some(id(1)))));
        }
    }

    #[test]
    fn a_refusal_before_the_first_start_stays_with_its_container() {
        let earlier = LogOwner::following(None, Some(id(1)), false, 100);
        let refused = LogOwner::following(Some(earlier), None, false, 200);
        let started = LogOwner::following(Some(refused), Some(id(2)), false, 300);
        assert!(started.owns(&line(200, None)) && !started.owns(&line(100, None)));
    }
}
