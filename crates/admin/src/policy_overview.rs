//! A container's policy as a flat list of entries, for the Proxmox plugin.

use anyhow::Result;
use serde::Serialize;

use agentguard_guard::gather;
use agentguard_guard::node::proxmox::policy_store;
use agentguard_plan::judge::identity::Identity;
use agentguard_plan::model::plan::Egress;
use agentguard_plan::model::profile::ProfileName;
use agentguard_plan::model::secret::SecretName;
use agentguard_plan::policy::{AccessEntry, EffectivePolicy, Policy};
use agentguard_pve::id::Vmid;
use agentguard_sys::clock;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum EntryKind {
    Domain,
    /// An address or a network.
    Lan,
    Inbound,
}

/// One entry, in the form that `allow` and `revoke` accept.
#[derive(Debug, Serialize)]
pub struct EntryOverview {
    pub kind: EntryKind,
    pub entry: String,
    /// Whether the entry comes from the defaults or a profile, so that `revoke` cannot remove it.
    pub inherited: bool,
    pub expires: Option<i64>,
}

impl From<&AccessEntry> for EntryOverview {
    fn from(entry: &AccessEntry) -> Self {
        let (kind, entry) = match entry {
            AccessEntry::Name(name) => (EntryKind::Domain, name.as_stored()),
            AccessEntry::Allow(allowed) => (EntryKind::Lan, allowed.to_string()),
            AccessEntry::Inbound(inbound) => (EntryKind::Inbound, inbound.to_string()),
        };
        Self {
            kind,
            entry,
            inherited: false,
            expires: None,
        }
    }
}

#[derive(Serialize)]
pub struct PolicyOverview {
    pub egress: Egress,
    pub profile: Option<ProfileName>,
    /// The profiles that can be assigned through the plugin.
    pub profiles: Vec<ProfileName>,
    pub secrets: Vec<SecretName>,
    pub entries: Vec<EntryOverview>,
}

fn entries(policy: &EffectivePolicy) -> Vec<AccessEntry> {
    let names = policy.domains.iter().map(|(name, _)| name.clone());
    names
        .map(AccessEntry::Name)
        .chain(policy.allow.iter().copied().map(AccessEntry::Allow))
        .chain(policy.inbound.iter().copied().map(AccessEntry::Inbound))
        .collect()
}

impl PolicyOverview {
    pub fn read(vmid: Vmid) -> Result<Self> {
        let policy = policy_store::policy();
        let identity = Identity::of(&gather::container(vmid)?, &policy);
        Ok(Self::of(&policy, &identity.policy, clock::now()))
    }

    fn of(policy: &Policy, effective: &EffectivePolicy, now: i64) -> Self {
        let inherited = entries(&policy.resolve(None, effective.profile.as_ref()));
        let describe = |entry: &AccessEntry| EntryOverview {
            // A section's `inbound` replaces the inherited list, so any entry can be removed.
            inherited: inherited.contains(entry) && !matches!(entry, AccessEntry::Inbound(_)),
            ..entry.into()
        };
        let mut listed: Vec<_> = entries(effective).iter().map(describe).collect();
        let remaining = effective.temporary.iter().filter(|it| it.applies_at(now));
        listed.extend(remaining.map(|grant| EntryOverview {
            expires: Some(grant.until()),
            ..grant.entry().into()
        }));
        Self {
            egress: effective.egress,
            profiles: policy.unprivileged_profiles().cloned().collect(),
            secrets: effective.listed_secrets(),
            entries: listed,
            profile: effective.profile.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use agentguard_plan::model::text::join;

    use super::*;
    use crate::testing::vmid;

    #[test]
    fn inherited_entries_are_marked_and_privileged_profiles_are_not_offered() {
        let policy = Policy::parse(
            b"[profile.keyed]\nsecrets = ['a']\n[profile.chained]\nchain = 'local:snippets/a'\n\
              [profile.waived]\nwaive = ['dev0: /dev/kfd']\n\
              [container.101]\nprofile = 'claude'\nallow = ['10.0.0.1:80']\ndomains = ['example.org']\n",
        );
        let overview = PolicyOverview::of(&policy, &policy.effective(vmid()), 0);
        assert_eq!(join(&overview.profiles), "claude, codex");
        let entries = overview.entries.iter();
        assert_eq!(
            entries
                .map(|it| (&*it.entry, it.inherited))
                .collect::<Vec<_>>(),
            [
                ("@claude", true),
                ("example.org", false),
                ("10.0.0.1:80", false),
                ("22", false)
            ]
        );
    }
}
