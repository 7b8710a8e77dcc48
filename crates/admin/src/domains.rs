//! The `domains` command. Compares the names that a container has used with its allowlist.

use std::collections::{BTreeMap, BTreeSet};

use agentguard_guard::gather;
use agentguard_guard::node::log::journal::{LogReader, LogStream};
use agentguard_guard::node::proxmox::{peers, policy_store};
use agentguard_plan::command;
use agentguard_plan::judge::identity::Identity;
use agentguard_plan::model::credentials;
use agentguard_plan::model::event::Event;
use agentguard_plan::model::finding::{Finding, Id};
use agentguard_plan::model::fix::Fix;
use agentguard_plan::model::name::{DnsName, Domain};
use agentguard_plan::model::plan::Egress;
use agentguard_plan::policy::{DomainEntry, KeyChange, MAX_DOMAINS, MAX_ENTRIES};
use agentguard_pve::id::Vmid;
use anyhow::Result;
use serde::Serialize;

use crate::log::LogQuery;
use crate::set::SectionChange;

/// The result of `domains` without `--apply`.
#[derive(Serialize)]
pub struct DomainsReport<'a> {
    pub vmid: Vmid,
    pub domains: &'a [String],
    pub learned: &'a [DnsName],
    pub findings: Vec<Finding>,
}

/// A comparison of the names that a container has used with its allowlist.
pub struct DomainReview {
    pub vmid: Vmid,
    pub has_records: bool,
    /// The `domains` entries that apply to the container, including those from `[defaults]` and its
    /// profile.
    entries: Vec<String>,
    /// The entries in the container's own policy section.
    pub own_entries: Vec<String>,
    /// The names that the container used and that no entry allows.
    pub learned: Vec<DnsName>,
    /// The number of names that can still be added to the container's own list.
    pub capacity: usize,
    /// The egress mode that `--apply` sets.
    pub egress: Egress,
    in_cluster: bool,
}

/// Formats a name as it is written in the policy file.
pub fn policy_entry(name: &DnsName) -> String {
    DomainEntry::Domain(Domain::Exact(name.clone())).as_stored()
}

/// Returns the learned names, except those that the policy parser would reject as pasted keys. The
/// guest chooses the names, so one invalid name must not prevent the others from being applied.
fn usable_names(names: impl Iterator<Item = DnsName>) -> BTreeSet<DnsName> {
    names
        .filter(|name| !credentials::has_key(name.as_str()))
        .collect()
}

impl DomainReview {
    pub fn of(history: &LogQuery) -> Result<Self> {
        let vmid = history.vmid;
        let events = history.read(&mut LogReader::new(vmid, &[LogStream::Learned]))?;
        let file = policy_store::policy();
        let policy = match gather::container(vmid) {
            Ok(container) => Identity::of(&container, &file).policy,
            Err(_) => file.effective(vmid),
        };
        let listed = policy.all_domains();
        let used = usable_names(events.iter().filter_map(Event::learned_name));
        let mut learned: Vec<_> = used
            .into_iter()
            .filter(|name| !listed.iter().any(|domain| domain.matches(name)))
            .collect();
        // Sort by reversed labels to group the names of each domain.
        learned.sort_by_cached_key(|name| {
            name.as_str()
                .rsplit('.')
                .map(String::from)
                .collect::<Vec<_>>()
        });
        let shared = file.resolve(None, policy.profile.as_ref());
        // If the profile or the defaults are strict, treat `learn` as temporary and return to
        // strict.
        let use_strict = policy.egress == Egress::Strict
            || (policy.egress == Egress::Learn && shared.egress == Egress::Strict);
        let own_domains: Vec<_> = policy
            .domains
            .iter()
            .filter(|entry| !shared.domains.contains(entry))
            .collect();
        let own_names: usize = own_domains.iter().map(|(_, names)| names.len()).sum();
        Ok(Self {
            vmid,
            has_records: !events.is_empty(),
            entries: policy
                .domains
                .iter()
                .map(|(entry, _)| entry.to_string())
                .collect(),
            own_entries: own_domains
                .iter()
                .map(|(entry, _)| entry.to_string())
                .collect(),
            learned,
            capacity: MAX_ENTRIES
                .saturating_sub(own_domains.len())
                .min(MAX_DOMAINS.saturating_sub(own_names)),
            egress: if use_strict {
                Egress::Strict
            } else {
                Egress::Allowlist
            },
            in_cluster: peers::members().is_ok_and(|members| members.len() > 1),
        })
    }

    pub fn no_records_message(&self) -> String {
        let vmid = self.vmid;
        format!(
            "No name is recorded for CT {vmid}. To record them: agentguard set {vmid} --egress learn"
        )
    }

    /// Returns a hint about other cluster nodes, because the log is not migrated with a container.
    pub fn other_nodes_hint(&self) -> Option<String> {
        let vmid = self.vmid;
        self.in_cluster.then(|| format!("If the container has run on other nodes, run `agentguard domains {vmid}` on each to see the names that it used there."))
    }

    /// Returns a finding if the learned names do not fit in the list. A wildcard allows more names
    /// than were used, so one is only suggested and never applied.
    pub fn overflow_finding(&self) -> Option<Finding> {
        if self.learned.len() <= self.capacity {
            return None;
        }
        let mut sites = BTreeMap::<&str, usize>::new();
        for (_, parent) in self
            .learned
            .iter()
            .filter_map(|name| name.as_str().split_once('.'))
        {
            *sites.entry(parent).or_default() += 1;
        }
        sites.retain(|parent, names| parent.contains('.') && *names > 1);
        let vmid = self.vmid;
        let mut fix = Fix::default();
        if let Some((parent, names)) = sites.into_iter().max_by_key(|(_, names)| *names) {
            fix = Fix::run(
                format!("if you trust every name below {parent} ({names} of them)"),
                command!["agentguard", "allow", vmid, format!("*.{parent}")],
            );
        }
        let fix = fix.and(Fix::run(
            "to add only recent names",
            command!["agentguard", "domains", vmid, "--since", "1h", "--apply"],
        ));
        let message = format!(
            "the container used {} new names, but `domains` can take only {}: the limit is {MAX_ENTRIES} entries, or {MAX_DOMAINS} names with presets expanded",
            self.learned.len(),
            self.capacity
        );
        Some(
            Finding::refuse(Id::TooManyNames, message)
                .key("domains")
                .fix(fix),
        )
    }

    pub fn report(&self) -> DomainsReport<'_> {
        DomainsReport {
            vmid: self.vmid,
            domains: &self.entries,
            learned: &self.learned,
            findings: self.overflow_finding().into_iter().collect(),
        }
    }

    /// Returns the change that allows the learned names and blocks all others.
    pub fn section_change(&self) -> SectionChange {
        SectionChange::Keys(vec![
            KeyChange::AddDomains(self.learned.iter().map(policy_entry).collect()),
            KeyChange::Value("egress", self.egress.to_string()),
        ])
    }
}

#[cfg(test)]
mod tests {
    use agentguard_plan::policy::Policy;

    use super::*;

    #[test]
    fn a_learned_name_that_resembles_a_key_does_not_invalidate_the_list() {
        let key = format!("sk-ant-{}", "a".repeat(40));
        let hosts = [
            "a.example",
            "sk-ant-aaaaaaaaaaaa.example.com",
            &format!("{key}.example.com"),
            &key,
        ];
        let names: Vec<_> = usable_names(hosts.iter().map(|host| host.parse().unwrap()))
            .iter()
            .map(policy_entry)
            .collect();
        let policy = Policy::parse(format!("[defaults]\ndomains = {names:?}").as_bytes());
        assert_eq!(
            (policy.global_errors(), policy.defaults().domains.len()),
            (&[][..], 3)
        );
    }
}
