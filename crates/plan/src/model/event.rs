//! The events in a container's log, stored as one JSON object per line. Later versions may add
//! fields and kinds.

use serde::{Deserialize, Serialize};

use agentguard_proxy_protocol::LoggedRequest;

use super::container_id::ContainerId;
use super::entries::Inbound;
use super::finding::Finding;
use super::name::DnsName;
use super::net::Destination;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum EventKind {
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
    /// Packets from an inbound client that were dropped.
    Inbound,
    /// The rules could not track a connection because their set was full.
    Full,
    /// Lookups of a name that is not allowed.
    Lookup,
    /// More packets or lookups were denied than the log lists.
    Flood,
    /// A name that resolved under `egress = "learn"`.
    Learned,
    /// A resolver does not answer the node's queries.
    Resolver,
    /// A request to a host that has a secret.
    Request,
    /// A run of this container started or ended.
    Run,
}

/// One line of a container's log.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    /// Seconds since the epoch.
    pub time: i64,
    pub kind: EventKind,
    /// The container that the event belongs to. `None` if 0.1.0 wrote the event, or if the
    /// container had no id yet.
    pub id: Option<ContainerId>,
    /// Unescaped text, which must be escaped for display.
    pub text: Option<String>,
    pub destination: Option<Destination>,
    pub name: Option<String>,
    /// The number of packets or lookups.
    pub count: Option<u64>,
    /// The argument to `agentguard allow` that would permit the traffic.
    pub allow: Option<String>,
    /// The address of a blocked inbound client, and the port that it tried to reach.
    pub inbound: Option<Inbound>,
    /// A command that would permit the traffic, if an `allow` entry would not.
    pub fix: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request: Option<LoggedRequest>,
    /// The Proxmox user or API token that asked for the action, if it came through the plugin.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
}

impl Event {
    pub fn new(time: i64, kind: EventKind) -> Self {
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
            user: None,
        }
    }

    /// Returns the name that `learn` mode recorded. Events with `text` are skipped, because they
    /// describe lookups that no allowlist needs.
    pub fn learned_name(&self) -> Option<DnsName> {
        if self.kind != EventKind::Learned || self.text.is_some() {
            return None;
        }
        self.name.as_ref()?.parse().ok()
    }
}

/// The container that currently has a VMID. It determines which lines of that VMID's log belong to
/// the container.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogOwner {
    pub id: Option<ContainerId>,
    /// The time from which lines without an id belong to this container. Zero for a container that
    /// 0.1.0 guarded.
    since: i64,
}

impl LogOwner {
    /// Returns the log owner that succeeds `last`. `predates_ids` means that 0.1.0 guarded the
    /// container, so its lines have no id.
    pub fn successor_of(
        last: Option<Self>,
        id: Option<ContainerId>,
        predates_ids: bool,
        now: i64,
    ) -> Self {
        let since = match last {
            Some(last) if last.id.is_some() && last.id == id => last.since,
            None | Some(Self { id: None, .. }) if predates_ids => 0,
            // The container has no id yet because every start so far was refused.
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

/// Joins the messages of the findings that refuse a start into one line.
pub fn refusal_reasons(findings: &[Finding]) -> String {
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
            ..Event::new(time, EventKind::Start)
        }
    }

    #[test]
    fn lines_of_the_first_release_stay_with_their_container() {
        let upgraded = LogOwner::successor_of(None, Some(id(1)), true, 100);
        let later = LogOwner::successor_of(Some(upgraded), Some(id(1)), false, 200);
        assert!(later.owns(&line(50, None)));
        for last in [
            None,
            Some(later),
            Some(LogOwner::successor_of(None, None, true, 100)),
        ] {
            let successor = LogOwner::successor_of(last, Some(id(2)), false, 300);
            assert!(!successor.owns(&line(50, None)) && !successor.owns(&line(300, Some(id(1)))));
        }
    }

    #[test]
    fn a_refusal_before_the_first_start_stays_with_its_container() {
        let earlier = LogOwner::successor_of(None, Some(id(1)), false, 100);
        let refused = LogOwner::successor_of(Some(earlier), None, false, 200);
        let started = LogOwner::successor_of(Some(refused), Some(id(2)), false, 300);
        assert!(started.owns(&line(200, None)) && !started.owns(&line(100, None)));
    }
}
