//! The parsed policy file, and the effective policy for one container.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use ipnetwork::IpNetwork;

use agentguard_pve::container::{ConfigEntry, ordinary_line, raw_line};
use agentguard_pve::id::Vmid;

use super::domains::{DomainEntry, Presets};
use super::section_path::SectionPath;
use super::setting::Setting;
use super::snapshot_interval::SnapshotInterval;
use super::temporary::TemporaryEntry;
use crate::model::container_id::ContainerId;
use crate::model::entries::{AllowEntry, Inbound};
use crate::model::facts::firewall_file;
use crate::model::finding::{Finding, Id};
use crate::model::fix::Fix;
use crate::model::name::Domain;
use crate::model::net::Net;
use crate::model::plan::Egress;
use crate::model::profile::ProfileName;
use crate::model::secret::{PlannedSecret, SecretName, Secrets};
use crate::model::temporary::TemporaryGrant;
use crate::policy::AccessEntry;
use crate::policy::secrets::clash::{self, SecretClash};

/// The maximum number of names in one `domains` list after its presets are expanded.
pub const MAX_DOMAINS: usize = 2048;
/// The maximum number of entries in one list.
pub const MAX_ENTRIES: usize = 512;

/// The `snapshots` setting, ordered from the strongest protection to the weakest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum SnapshotMode {
    #[default]
    Required,
    BestEffort,
    Off,
}

impl SnapshotMode {
    /// Returns the value as it is written in the policy file.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Required => "required",
            Self::BestEffort => "best-effort",
            Self::Off => "off",
        }
    }
}

/// A line of a container's config that the admin has explicitly accepted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Waiver {
    pub key: String,
    pub value: String,
}

impl Waiver {
    pub fn parse(line: &str) -> Result<Self, String> {
        let (key, value) = raw_line(line.trim())
            .or_else(|| ordinary_line(line.trim()))
            .ok_or(format!(
                "`{line}` is not a whole config line such as `dev0: /dev/dri/renderD128`"
            ))?;
        Ok(Self {
            key: key.into(),
            value: value.into(),
        })
    }

    /// Returns whether the line sets an environment variable. Such a waiver has to repeat the
    /// value, even if it is a credential.
    pub fn may_hold_credential(line: &str) -> bool {
        Self::parse(line)
            .is_ok_and(|waiver| waiver.key == "env" || waiver.key.starts_with("lxc.environment"))
    }

    pub fn matches(&self, entry: &ConfigEntry) -> bool {
        self.key == entry.key && self.value == entry.value
    }
}

/// `[defaults]`, one `[profile.NAME]` or one `[container.N]`, as written.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct PolicySection {
    pub id: Option<ContainerId>,
    pub hostname: Option<String>,
    pub profile: Option<ProfileName>,
    pub egress: Option<Egress>,
    /// `blocked = "reject"`.
    pub rejects: Option<bool>,
    pub domains: Vec<DomainEntry>,
    pub allow: Vec<AllowEntry>,
    pub deny: Vec<Net>,
    pub public: Vec<Net>,
    pub gateway: Option<Ipv4Addr>,
    pub waive: Vec<Waiver>,
    pub secrets: Option<Vec<SecretName>>,
    pub inbound: Option<Vec<Inbound>>,
    pub temporary: Vec<TemporaryEntry>,
    pub dns: Option<Vec<Ipv4Addr>>,
    pub snapshots: Option<SnapshotMode>,
    pub snapshot_interval: Option<SnapshotInterval>,
    pub keep: Option<usize>,
    pub chain: Option<String>,
    /// The errors in this section. They prevent every container that the section applies to from
    /// starting.
    pub errors: Vec<Finding>,
    /// The lint warnings for this section's entries.
    pub warnings: Vec<Finding>,
}

impl PolicySection {
    /// Merges this section over `base`. Single values replace those of `base`. Lists are appended,
    /// except for `inbound`, `dns` and `secrets`, which also replace.
    pub fn merge_over(self, base: Self) -> Self {
        Self {
            id: self.id,
            hostname: self.hostname,
            profile: self.profile,
            egress: self.egress.or(base.egress),
            rejects: self.rejects.or(base.rejects),
            domains: union(base.domains, self.domains),
            allow: union(base.allow, self.allow),
            deny: union(base.deny, self.deny),
            public: union(base.public, self.public),
            gateway: self.gateway.or(base.gateway),
            waive: union(base.waive, self.waive),
            secrets: self.secrets.or(base.secrets),
            inbound: self.inbound.or(base.inbound),
            temporary: union(base.temporary, self.temporary),
            dns: self.dns.or(base.dns),
            snapshots: self.snapshots.or(base.snapshots),
            snapshot_interval: self.snapshot_interval.or(base.snapshot_interval),
            keep: self.keep.or(base.keep),
            chain: self.chain.or(base.chain),
            errors: [base.errors, self.errors].concat(),
            warnings: [base.warnings, self.warnings].concat(),
        }
    }
}

/// The policy that applies to one container, after merging the defaults, its profile and its own
/// section.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EffectivePolicy {
    pub profile: Option<ProfileName>,
    pub egress: Egress,
    /// Whether a denied connection is rejected immediately instead of dropped.
    pub rejects: bool,
    /// Each entry as written, with the domains that it expands to.
    pub domains: Vec<(DomainEntry, Vec<Domain>)>,
    pub allow: Vec<AllowEntry>,
    pub deny: Vec<Net>,
    /// Private or reserved ranges that count as internet.
    pub public: Vec<Net>,
    /// The fallback gateway for a NIC that has none in its config or its lease.
    pub gateway: Option<Ipv4Addr>,
    pub waive: Vec<Waiver>,
    pub secrets: Vec<PlannedSecret>,
    /// The secrets that the policy lists but that have not been set.
    pub missing_secrets: Vec<SecretName>,
    pub secret_clash: Option<SecretClash>,
    pub inbound: Vec<Inbound>,
    /// The entries that expire, including those that already have. They are not in the other lists.
    pub temporary: Vec<TemporaryGrant>,
    /// The allowed resolvers. `None` means that they are discovered automatically.
    pub dns: Option<Vec<Ipv4Addr>>,
    pub snapshots: SnapshotMode,
    pub snapshot_interval: SnapshotInterval,
    pub keep: usize,
    pub chain: Option<String>,
}

impl EffectivePolicy {
    /// Returns the names of all secrets that the policy lists, whether or not they have been set.
    pub fn listed_secrets(&self) -> Vec<SecretName> {
        self.secrets
            .iter()
            .map(|secret| &secret.name)
            .chain(&self.missing_secrets)
            .cloned()
            .collect()
    }

    /// Returns the time between snapshots of the running container, or `None` if none are taken.
    pub fn snapshot_interval_seconds(&self) -> Option<u32> {
        match (self.snapshots, self.snapshot_interval) {
            (SnapshotMode::Off, _) | (_, SnapshotInterval::Off) => None,
            (_, SnapshotInterval::Seconds(seconds)) => Some(seconds),
        }
    }

    pub fn all_domains(&self) -> Vec<Domain> {
        let sorted: BTreeSet<_> = self
            .domains
            .iter()
            .flat_map(|(_, domains)| domains)
            .collect();
        sorted.into_iter().cloned().collect()
    }

    /// Returns the first of `deny`, `inbound` and `dns` that is less restrictive here than in
    /// `other`.
    pub fn weaker_restriction(&self, other: &Self) -> Option<&'static str> {
        let is_denied = |net: &Net| self.deny.iter().any(|denied| denied.covers(*net));
        let was_open = |inbound: &Inbound| {
            other
                .inbound
                .iter()
                .any(|entry| entry.as_allow_entry().covers(inbound.as_allow_entry()))
        };
        let has_fewer_resolvers = |other_resolvers: &Vec<_>| {
            self.dns
                .as_ref()
                .is_some_and(|resolvers| resolvers.iter().all(|r| other_resolvers.contains(r)))
        };
        let tests = [
            ("deny", other.deny.iter().all(is_denied)),
            ("inbound", self.inbound.iter().all(was_open)),
            ("dns", other.dns.as_ref().is_none_or(has_fewer_resolvers)),
        ];
        tests
            .into_iter()
            .find(|(_, as_strict)| !as_strict)
            .map(|(key, _)| key)
    }

    /// Returns whether this policy allows any access that `other` does not, keeps fewer snapshots,
    /// or drops `other`'s chained hookscript.
    pub fn is_looser_than(&self, other: &Self) -> bool {
        fn has_more<T: PartialEq>(this: &[T], other: &[T]) -> bool {
            this.iter().any(|entry| !other.contains(entry))
        }
        self.egress > other.egress
            || self.snapshots > other.snapshots
            || (self.snapshots != SnapshotMode::Off && self.keep < other.keep)
            || (other.snapshots != SnapshotMode::Off
                && self.snapshot_interval > other.snapshot_interval)
            || (other.chain.is_some() && self.chain != other.chain)
            || self.weaker_restriction(other).is_some()
            || (other.gateway.is_some() && self.gateway != other.gateway)
            || (other.egress.is_allowlist()
                && self.domains != other.domains
                && has_more(&self.all_domains(), &other.all_domains()))
            || has_more(&self.listed_secrets(), &other.listed_secrets())
            || has_more(&self.allow, &other.allow)
            || has_more(&self.public, &other.public)
            || has_more(&self.waive, &other.waive)
    }
}

/// The settings that a truncation has removed from the policy file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LostSettings {
    pub settings: Vec<Setting>,
    /// The policy with those settings restored.
    pub before: Policy,
}

/// The parsed policy file, including any errors found in it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    /// The networks that admins connect from. Empty means that they are discovered automatically.
    pub admins: Vec<IpNetwork>,
    /// `lockout = "warn"`.
    pub lockout_only_warns: bool,
    /// The secret definitions, which are stored in a separate file.
    pub secrets: Secrets,
    /// The error from reading the secrets file. It blocks only the containers that list a secret.
    pub secrets_error: Option<String>,
    pub lost: Option<Box<LostSettings>>,
    pub(super) presets: Presets,
    pub(super) defaults: PolicySection,
    pub(super) profiles: BTreeMap<ProfileName, PolicySection>,
    pub(super) containers: BTreeMap<Vmid, PolicySection>,
}

impl Policy {
    /// Returns a policy that refuses every guarded container with this error.
    pub fn broken(error: Finding) -> Self {
        Self {
            defaults: PolicySection {
                errors: vec![error],
                ..PolicySection::default()
            },
            ..Self::default()
        }
    }

    /// Returns the policy with any settings lost to truncation restored.
    pub fn intact(&self) -> &Self {
        self.lost.as_ref().map_or(self, |lost| &lost.before)
    }

    /// Returns the errors outside any profile or `[container.N]` section.
    pub fn global_errors(&self) -> &[Finding] {
        &self.defaults.errors
    }

    /// Returns the sections that apply, lowest precedence first. `section` is the VMID of the
    /// container's own section, and `inherited` is the profile to use if that section names none.
    fn layers(
        &self,
        section: Option<Vmid>,
        inherited: Option<&ProfileName>,
    ) -> impl Iterator<Item = &PolicySection> {
        let container = section.and_then(|vmid| self.containers.get(&vmid));
        let name = container
            .and_then(|container| container.profile.as_ref())
            .or(inherited);
        [
            Some(&self.defaults),
            name.and_then(|name| self.profiles.get(name)),
            container,
        ]
        .into_iter()
        .flatten()
    }

    /// Returns the errors that prevent a container from starting, assuming that it inherits no
    /// profile.
    pub fn errors(&self, vmid: Vmid) -> Vec<Finding> {
        self.layers(Some(vmid), None)
            .flat_map(|layer| layer.errors.clone())
            .collect()
    }

    /// Returns whether any section sets a `snapshot_interval` other than "off".
    pub fn has_snapshot_interval(&self) -> bool {
        let named = self.profiles.values().chain(self.containers.values());
        named
            .chain([&self.defaults])
            .any(|section| section.snapshot_interval.unwrap_or_default() != SnapshotInterval::Off)
    }

    pub fn profile_names(&self) -> impl Iterator<Item = &ProfileName> {
        self.profiles.keys()
    }

    pub fn profile_has_secrets(&self, name: &ProfileName) -> bool {
        self.profiles
            .get(name)
            .is_some_and(|profile| profile.secrets.is_some())
    }

    /// Returns the profiles that grant no secret, waive no check and chain no script. Only these
    /// can be assigned through the Proxmox API.
    pub fn unprivileged_profiles(&self) -> impl Iterator<Item = &ProfileName> {
        let is_unprivileged = |profile: &PolicySection| {
            profile.secrets.as_ref().is_none_or(Vec::is_empty)
                && profile.waive.is_empty()
                && profile.chain.is_none()
                && profile.errors.is_empty()
        };
        let profiles = self.profiles.iter();
        profiles.filter_map(move |(name, profile)| is_unprivileged(profile).then_some(name))
    }

    /// Returns the errors in a profile, or `None` if there is no such profile.
    pub fn profile_errors(&self, name: &ProfileName) -> Option<&[Finding]> {
        Some(&self.profiles.get(name)?.errors)
    }

    /// Returns the errors that prevent a container from starting because it inherits this profile.
    pub fn inherited_errors(&self, vmid: Vmid, name: &ProfileName) -> Vec<Finding> {
        match self.profile_errors(name) {
            Some(errors) => errors.to_vec(),
            // If the file is not valid TOML, its profiles are unknown.
            None if self.profiles.is_empty() => Vec::new(),
            None => {
                let message = format!(
                    "the container has inherited the profile `{name}`, which the policy does not have"
                );
                let set = SectionPath::Container(vmid).set_command();
                let fix = Fix::run(
                    "to give it another profile",
                    set.clone().args(["--profile", "NAME"]),
                )
                .and(Fix::run(
                    "to give it the defaults",
                    set.args(["--delete", "profile"]),
                ));
                vec![
                    Finding::refuse(Id::Policy, message)
                        .key("profile")
                        .at(firewall_file(vmid), None)
                        .fix(fix),
                ]
            }
        }
    }

    /// Returns the lint warnings outside any profile or `[container.N]` section.
    pub fn global_warnings(&self) -> &[Finding] {
        &self.defaults.warnings
    }

    pub fn warnings(&self, section: Option<Vmid>, inherited: Option<&ProfileName>) -> Vec<Finding> {
        self.layers(section, inherited)
            .flat_map(|layer| layer.warnings.clone())
            .collect()
    }

    pub(super) fn errors_at(&self, place: &SectionPath) -> &[Finding] {
        match place {
            SectionPath::Container(vmid) => self
                .containers
                .get(vmid)
                .map_or(&[], |section| &section.errors),
            SectionPath::Profile(name) => self.profile_errors(name).unwrap_or_default(),
            _ => self.global_errors(),
        }
    }

    pub fn containers(&self) -> impl Iterator<Item = Vmid> {
        self.containers.keys().copied()
    }

    /// Returns the id of the container that `[container.VMID]` was written for, if a command wrote
    /// the section.
    pub fn section_id(&self, vmid: Vmid) -> Option<ContainerId> {
        self.containers.get(&vmid)?.id
    }

    pub fn section_hostname(&self, vmid: Vmid) -> Option<&str> {
        self.containers.get(&vmid)?.hostname.as_deref()
    }

    pub fn section_profile(&self, vmid: Vmid) -> Option<&ProfileName> {
        self.containers.get(&vmid)?.profile.as_ref()
    }

    pub fn has_section(&self, vmid: Vmid) -> bool {
        self.containers.contains_key(&vmid)
    }

    /// Returns the `chain` in the container's own section, which is the hookscript that the
    /// container had before it was guarded.
    pub fn own_chain(&self, vmid: Vmid) -> Option<&str> {
        self.containers.get(&vmid)?.chain.as_deref()
    }

    /// Returns a container's effective policy. Invalid entries are skipped, so check
    /// [`Self::errors`] before enforcing it.
    pub fn effective(&self, vmid: Vmid) -> EffectivePolicy {
        self.resolve(Some(vmid), None)
    }

    /// Returns the domains that an entry of `domains` expands to.
    pub fn expand(&self, entry: &DomainEntry) -> Vec<Domain> {
        self.presets.expand(entry)
    }

    /// Returns the effective policy of a container without a section.
    pub fn defaults(&self) -> EffectivePolicy {
        self.resolve(None, None)
    }

    /// Merges the applicable sections into an effective policy. `section` is the VMID of the
    /// container's own section, and `inherited` is the profile to use if that section names none.
    pub fn resolve(
        &self,
        section: Option<Vmid>,
        inherited: Option<&ProfileName>,
    ) -> EffectivePolicy {
        let layers = self.layers(section, inherited).cloned();
        let all = layers.fold(PolicySection::default(), |base, layer| {
            layer.merge_over(base)
        });
        let with_expansion = |entry: DomainEntry| (entry.clone(), self.presets.expand(&entry));
        let grant = |source: TemporaryEntry| TemporaryGrant {
            domains: match &source.entry {
                AccessEntry::Name(entry) => self.presets.expand(entry),
                _ => Vec::new(),
            },
            source,
        };
        // Secrets are granted only through the container's own section, never by a profile
        // inherited from a mark.
        let granted = self
            .layers(section, None)
            .filter_map(|layer| layer.secrets.clone())
            .last();
        let granted = union(granted.unwrap_or_default(), Vec::new());
        EffectivePolicy {
            secrets: granted
                .iter()
                .filter_map(|name| Some(self.secrets.get(name)?.planned(name)))
                .collect(),
            missing_secrets: granted
                .iter()
                .filter(|name| !self.secrets.contains_key(name))
                .cloned()
                .collect(),
            secret_clash: clash::find(&self.secrets, &granted),
            profile: all.profile.or(inherited.cloned()),
            egress: all.egress.unwrap_or_default(),
            rejects: all.rejects.unwrap_or_default(),
            domains: all.domains.into_iter().map(with_expansion).collect(),
            allow: all.allow,
            deny: all.deny,
            public: all.public,
            gateway: all.gateway,
            waive: all.waive,
            inbound: union(all.inbound.unwrap_or(vec![Inbound::SSH]), Vec::new()),
            temporary: all.temporary.into_iter().map(grant).collect(),
            dns: all.dns,
            snapshots: all.snapshots.unwrap_or_default(),
            snapshot_interval: all.snapshot_interval.unwrap_or_default(),
            keep: all.keep.unwrap_or(5),
            chain: all.chain,
        }
    }
}

fn union<T: PartialEq>(first: Vec<T>, second: Vec<T>) -> Vec<T> {
    let mut all = Vec::new();
    for item in first.into_iter().chain(second) {
        if !all.contains(&item) {
            all.push(item);
        }
    }
    all
}
