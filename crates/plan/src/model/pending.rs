//! The targets that a container was denied, and the admin's decisions about them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::container_id::ContainerId;
use super::event::{Event, EventKind};
use super::net::Service;
use super::plan::{Decision, Egress, NetworkPlan};
use crate::policy::AccessEntry;

/// The maximum number of outbound targets. The one that was denied longest ago is dropped first.
pub const MAX_OUTBOUND: usize = 200;
/// Inbound targets have their own limit, so that a port scan cannot displace the outbound ones.
pub const MAX_INBOUND: usize = 50;
const MAX_DECISIONS: usize = 1000;

/// The denials of one target.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeniedTarget {
    /// The number of denied lookups or packets.
    pub count: u64,
    /// The time of the first denial, in seconds since the epoch.
    pub first: i64,
    /// The log event of the latest denial.
    pub latest: Event,
}

impl DeniedTarget {
    pub fn is_inbound(&self) -> bool {
        self.latest.inbound.is_some()
    }

    /// Adds the denials of the same target.
    pub fn merge(&mut self, other: Self) {
        self.count = self.count.saturating_add(other.count);
        self.first = self.first.min(other.first);
        if other.latest.time >= self.latest.time {
            self.latest = other.latest;
        }
    }

    /// Returns whether the plan still denies the target for want of an entry. Traffic that no entry
    /// can allow, such as a broadcast, needs no decision.
    pub fn needs_entry(&self, plan: &NetworkPlan) -> bool {
        let event = &self.latest;
        if let Some(entry) = event.inbound {
            let service = Service::Port(entry.protocol, entry.ports.first());
            return plan.decide_inbound(entry.from.first(), service).is_none();
        }
        let suggested = event.allow.as_ref().and_then(|text| text.parse().ok());
        if let Some(name) = suggested.as_ref().and_then(AccessEntry::exact_name) {
            let is_allowed = match event.destination {
                _ if plan.egress == Egress::Internet => true,
                Some(to) => plan.allows_passthrough(name, to.port) || plan.has_secret_for(name),
                None => plan.allows_name(name),
            };
            return !is_allowed;
        }
        let Some(to) = event.destination else {
            return false;
        };
        match plan.decide(to.address, to.service(), &[]) {
            Decision::Local(_) | Decision::NoInternet => true,
            // If the address has a name, the log would have suggested any entry that helps.
            Decision::ByName => event.name.is_none(),
            _ => false,
        }
    }
}

/// Returns the target of a denial: the entry that would allow it, or else its destination.
fn target_of(event: &Event) -> Option<String> {
    match event.kind {
        EventKind::Lookup => event.allow.clone(),
        EventKind::Blocked => event
            .allow
            .clone()
            .or_else(|| Some(event.destination?.to_string())),
        EventKind::Inbound => Some(event.inbound?.to_string()),
        _ => None,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct AdminDecision {
    time: i64,
    /// A dismissal also hides later denials. An approval hides only the earlier ones.
    is_dismissal: bool,
}

/// The denied targets of one container, and the decisions about those of the container and its
/// runs. Later versions may add fields.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DenialLedger {
    pub id: ContainerId,
    pub targets: BTreeMap<String, DeniedTarget>,
    decisions: BTreeMap<String, AdminDecision>,
}

impl DenialLedger {
    pub fn new(id: ContainerId) -> Self {
        Self {
            id,
            targets: BTreeMap::new(),
            decisions: BTreeMap::new(),
        }
    }

    /// Counts a log event, unless it is not a denial or its target was dismissed.
    pub fn add(&mut self, event: &Event) {
        let Some(target) = target_of(event).filter(|target| !self.is_dismissed(target)) else {
            return;
        };
        let denied = DeniedTarget {
            count: event.count.unwrap_or(1),
            first: event.time,
            latest: event.clone(),
        };
        if let Some(known) = self.targets.get_mut(&target) {
            return known.merge(denied);
        }
        self.targets.insert(target, denied);
        drop_oldest(&mut self.targets);
    }

    pub fn is_dismissed(&self, target: &str) -> bool {
        self.decisions.get(target).is_some_and(|it| it.is_dismissal)
    }

    /// Returns whether a decision hides these denials, which a run of the container has recorded.
    pub fn has_decided(&self, target: &str, denied: &DeniedTarget) -> bool {
        let decision = self.decisions.get(target);
        decision.is_some_and(|it| it.is_dismissal || denied.latest.time <= it.time)
    }

    /// Hides the target for good.
    pub fn dismiss(&mut self, target: &str, time: i64) {
        self.decide(target, time, true);
    }

    /// Hides the target's denials so far, so that they do not return when its entry expires.
    pub fn approve(&mut self, target: &str, time: i64) {
        self.decide(target, time, false);
    }

    fn decide(&mut self, target: &str, time: i64, is_dismissal: bool) {
        self.targets.remove(target);
        let decision = AdminDecision { time, is_dismissal };
        self.decisions.insert(target.into(), decision);
        if self.decisions.len() > MAX_DECISIONS {
            let others = self.decisions.iter().filter(|(other, _)| *other != target);
            let oldest = others.min_by_key(|(_, it)| (it.is_dismissal, it.time));
            if let Some(oldest) = oldest.map(|(target, _)| target.clone()) {
                self.decisions.remove(&oldest);
            }
        }
    }
}

/// Drops the targets that were denied longest ago, until the limits are met.
pub fn drop_oldest(targets: &mut BTreeMap<String, DeniedTarget>) {
    for (is_inbound, limit) in [(false, MAX_OUTBOUND), (true, MAX_INBOUND)] {
        let mut times: Vec<_> = targets
            .iter()
            .filter(|(_, denied)| denied.is_inbound() == is_inbound)
            .map(|(target, denied)| (denied.latest.time, target.clone()))
            .collect();
        times.sort();
        for (_, target) in times.iter().rev().skip(limit) {
            targets.remove(target);
        }
    }
}

#[cfg(test)]
mod tests;
