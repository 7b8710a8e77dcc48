//! The changes that the `allow` and `revoke` commands make to the policy.

use std::fmt;
use std::str::FromStr;

use super::domains::DomainEntry;
use super::edit::Editor;
use super::settings::EffectivePolicy;
use super::temporary;
use crate::model::entries::{AllowEntry, Inbound};
use crate::model::name::{DnsName, Domain};
use crate::model::net::parse_port;
use crate::model::plan::NetworkPlan;

/// An entry of `allow`, `inbound` or `domains`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AccessEntry {
    Allow(AllowEntry),
    Inbound(Inbound),
    Name(DomainEntry),
}

impl AccessEntry {
    pub fn key(&self) -> &'static str {
        match self {
            Self::Allow(_) => "allow",
            Self::Inbound(_) => "inbound",
            Self::Name(_) => "domains",
        }
    }

    pub fn is_name(&self) -> bool {
        matches!(self, Self::Name(_))
    }

    /// Returns the host name, or `None` for a wildcard, a preset or an entry that is not a name.
    pub fn exact_name(&self) -> Option<&DnsName> {
        let Self::Name(DomainEntry::Domain(domain)) = self else {
            return None;
        };
        if let Domain::Exact(name) = domain.without_port() {
            Some(name)
        } else {
            None
        }
    }

    pub fn all_in(policy: &EffectivePolicy) -> impl Iterator<Item = Self> {
        let allowed = policy.allow.iter().copied().map(Self::Allow);
        let names = policy
            .domains
            .iter()
            .map(|(entry, _)| Self::Name(entry.clone()));
        allowed
            .chain(policy.inbound.iter().copied().map(Self::Inbound))
            .chain(names)
    }

    /// Parses `text` as an entry of the same list as this one.
    fn parse_same_kind(&self, text: &str) -> Option<Self> {
        match self {
            Self::Allow(_) => text.parse().ok().map(Self::Allow),
            Self::Inbound(_) => text.parse().ok().map(Self::Inbound),
            Self::Name(_) => text.parse().ok().map(Self::Name),
        }
    }

    fn compare_with(&self, other: &Self, holds: fn(AllowEntry, AllowEntry) -> bool) -> bool {
        match (self, other) {
            (Self::Allow(this), Self::Allow(other)) => holds(*this, *other),
            (Self::Inbound(this), Self::Inbound(other)) => {
                holds(this.as_allow_entry(), other.as_allow_entry())
            }
            _ => false,
        }
    }

    pub(super) fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Name(DomainEntry::Domain(this)), Self::Name(DomainEntry::Domain(other))) => {
                this.covers(other)
            }
            _ => self == other || self.compare_with(other, AllowEntry::covers),
        }
    }

    /// Returns an entry of the policy that still allows some of the traffic that this entry
    /// describes.
    pub fn overlapping_entry(&self, policy: &EffectivePolicy) -> Option<Self> {
        if let Self::Name(DomainEntry::Domain(domain)) = self {
            let overlaps = |other: &Domain| domain.overlaps(other);
            let found = policy
                .domains
                .iter()
                .find(|(_, domains)| domains.iter().any(overlaps));
            return found.map(|(entry, _)| Self::Name(entry.clone()));
        }
        Self::all_in(policy)
            .find(|entry| entry == self || entry.compare_with(self, AllowEntry::overlaps))
    }

    /// Returns the entry as its list has it, without the word `inbound`.
    pub fn entry(&self) -> String {
        match self {
            Self::Allow(entry) => entry.to_string(),
            Self::Inbound(inbound) => inbound.to_string(),
            Self::Name(entry) => entry.to_string(),
        }
    }

    /// Prepares the list for editing. A container's `inbound` replaces the default list, so it
    /// starts as a copy of the default.
    fn prepare(&self, editor: &mut Editor, policy: &EffectivePolicy) -> Result<(), String> {
        if matches!(self, Self::Inbound(_)) {
            editor.init_list(self.key(), &policy.inbound)
        } else {
            Ok(())
        }
    }

    /// Adds this entry, unless an existing one already covers it. It replaces the temporary entries
    /// that it covers.
    pub fn add(&self, editor: &mut Editor, policy: &EffectivePolicy) -> Result<(), String> {
        temporary::remove_where(editor, |old| self.covers(&old.entry));
        if Self::all_in(policy).any(|entry| entry.covers(self)) {
            return Ok(());
        }
        self.prepare(editor, policy)?;
        match self {
            Self::Name(entry) => editor.push(self.key(), entry.as_stored()),
            _ => editor.push(self.key(), self.entry()),
        }
    }

    /// Removes this entry and any narrower one from a plan. For a `domains` entry, `names` is its
    /// expansion.
    pub fn remove_from_plan(&self, plan: &mut NetworkPlan, names: &[Domain]) {
        plan.allow
            .retain(|entry| !self.covers(&Self::Allow(*entry)));
        plan.inbound
            .retain(|entry| !self.covers(&Self::Inbound(*entry)));
        plan.domains
            .retain(|domain| !names.iter().any(|name| name.covers(domain)));
        plan.temporary.retain(|grant| !self.covers(grant.entry()));
        for grant in &mut plan.temporary {
            grant
                .domains
                .retain(|domain| !names.iter().any(|name| name.covers(domain)));
        }
    }

    /// Removes this entry and any narrower one.
    pub fn remove(&self, editor: &mut Editor, policy: &EffectivePolicy) -> Result<(), String> {
        temporary::remove_where(editor, |old| self.covers(&old.entry));
        if Self::all_in(policy).any(|entry| self.covers(&entry)) {
            self.prepare(editor, policy)?;
            editor.remove(self.key(), |text| {
                self.parse_same_kind(text)
                    .is_some_and(|entry| self.covers(&entry))
            });
        }
        Ok(())
    }
}

impl fmt::Display for AccessEntry {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "{}{}",
            if matches!(self, Self::Inbound(_)) {
                "inbound "
            } else {
                ""
            },
            self.entry()
        )
    }
}

/// Parses an outbound entry. Inbound entries are given with a separate flag.
impl FromStr for AccessEntry {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.eq_ignore_ascii_case("from") {
            return Err(
                "put the whole entry in quotes, as in --inbound '3000 from 192.168.1.0/24'".into(),
            );
        }
        if parse_port(text).is_ok() {
            return Err(format!(
                "that is a port; write ADDR:{text} for outbound traffic, or --inbound {text} for inbound traffic"
            ));
        }
        // Choose the parser by the text before any port or prefix length, so that the error
        // describes the right kind of entry.
        let host = text.split([':', '/']).next().unwrap_or_default();
        let is_address = text.matches(':').count() > 1
            || host.trim().chars().all(|c| c.is_ascii_digit() || c == '.');
        if is_address || text.contains("://") {
            text.parse().map(Self::Allow)
        } else {
            text.parse().map(Self::Name)
        }
    }
}
