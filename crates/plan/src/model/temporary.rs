//! The part of a network plan that expires.

use std::borrow::Cow;
use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use super::name::{DnsName, Domain};
use super::plan::NetworkPlan;
use crate::policy::temporary::MAX_TEMPORARY;
use crate::policy::{AccessEntry, TemporaryEntry};

/// Formats a deadline as the policy file stores it.
pub fn format_deadline(until: i64) -> String {
    OffsetDateTime::from_unix_timestamp(until)
        .ok()
        .and_then(|time| time.format(&Rfc3339).ok())
        .unwrap_or_else(|| until.to_string())
}

/// A temporary entry of the policy, with the domains that it expands to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TemporaryGrant {
    pub source: TemporaryEntry,
    /// Empty unless the entry is a name or a preset.
    pub domains: Vec<Domain>,
}

impl TemporaryGrant {
    pub fn entry(&self) -> &AccessEntry {
        &self.source.entry
    }

    pub fn until(&self) -> i64 {
        self.source.until
    }

    pub fn applies_at(&self, time: i64) -> bool {
        time < self.until()
    }
}

/// The access that one allowlist entry grants to the addresses of a resolved name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Admission {
    /// The deadline of the entry that allows the name, or `None` if the entry is permanent.
    pub until: Option<i64>,
    /// The TCP port, or `None` for every port that the proxy does not check.
    pub port: Option<u16>,
}

impl NetworkPlan {
    /// Returns the plan with the temporary entries that apply at `time` in its ordinary lists.
    ///
    /// The methods that decide about traffic ignore temporary entries, so a caller that omits this
    /// step allows too little, never too much. Rules must not be rendered from the result.
    pub fn at(&self, time: i64) -> Cow<'_, Self> {
        if self.temporary.is_empty() {
            return Cow::Borrowed(self);
        }
        let mut plan = self.clone();
        for grant in std::mem::take(&mut plan.temporary) {
            match *grant.entry() {
                _ if !grant.applies_at(time) => {}
                AccessEntry::Allow(entry) if !plan.allow.contains(&entry) => plan.allow.push(entry),
                AccessEntry::Inbound(entry) if !plan.inbound.contains(&entry) => {
                    plan.inbound.push(entry);
                }
                _ => plan.domains.extend(grant.domains),
            }
        }
        plan.domains.sort();
        plan.domains.dedup();
        Cow::Owned(plan)
    }

    /// Returns the plan as it is before any entry expires.
    pub fn widest(&self) -> Cow<'_, Self> {
        self.at(i64::MIN)
    }

    /// Makes this plan the successor of a running container's `old` plan, by recording the most
    /// recent temporary `inbound` entries that it no longer has.
    pub fn succeed(&mut self, old: &Self) {
        let mut ended = old.ended_inbound.clone();
        for grant in &old.temporary {
            match grant.entry() {
                AccessEntry::Inbound(entry) if !ended.contains(entry) => ended.push(*entry),
                _ => {}
            }
        }
        let current = self.widest();
        ended.retain(|entry| !current.inbound.contains(entry));
        self.ended_inbound = ended.split_off(ended.len().saturating_sub(MAX_TEMPORARY));
    }

    /// Returns whether the plans differ in anything but entries that have ended at `time`.
    pub fn differs_at(&self, other: &Self, time: i64) -> bool {
        let unexpired = |plan: &Self| {
            let mut plan = plan.clone();
            plan.temporary.retain(|grant| grant.applies_at(time));
            plan.ended_inbound.clear();
            plan
        };
        self != other && unexpired(self) != unexpired(other)
    }

    /// Returns the deadlines after `time`, the earliest first.
    pub fn deadlines_after(&self, time: i64) -> BTreeSet<i64> {
        let remaining = self.temporary.iter().filter(|grant| grant.applies_at(time));
        remaining.map(TemporaryGrant::until).collect()
    }

    /// Returns the deadlines of the temporary names.
    pub fn name_deadlines(&self) -> BTreeSet<i64> {
        let names = self.temporary.iter().filter(|it| !it.domains.is_empty());
        names.map(TemporaryGrant::until).collect()
    }

    /// Returns the ways in which a lookup of this name opens its addresses, whether or not their
    /// deadlines have passed.
    pub fn admissions_of(&self, name: &DnsName) -> BTreeSet<Admission> {
        let temporary = self
            .temporary
            .iter()
            .filter(|grant| grant.domains.iter().any(|domain| domain.matches(name)))
            .map(|grant| (Some(grant.until()), &grant.domains));
        let mut admissions = BTreeSet::new();
        for (until, domains) in [(None, &self.domains)].into_iter().chain(temporary) {
            if self.opens_all_ports_with(domains, name) {
                admissions.insert(Admission { until, port: None });
            }
            for port in self.ports_opened_with(domains, name) {
                let port = Some(port);
                admissions.insert(Admission { until, port });
            }
        }
        admissions
    }
}
