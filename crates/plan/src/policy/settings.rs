//! What the policy file says, and what that comes to for one container.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use ipnetwork::IpNetwork;

use agentguard_pve::container::{Entry, ordinary_line, raw_line};
use agentguard_pve::id::Vmid;

use super::domains::{DomainEntry, Presets};
use super::place::Place;
use super::setting::Setting;
use crate::model::container_id::ContainerId;
use crate::model::entries::{AllowEntry, Inbound};
use crate::model::facts::firewall_file;
use crate::model::finding::{Finding, Id};
use crate::model::name::Domain;
use crate::model::net::Net;
use crate::model::plan::Egress;
use crate::model::profile::ProfileName;
use crate::model::secret::{PlannedSecret, SecretName, Secrets};

/// The most names that one `domains` list may come to, with its presets spelt out.
pub const MAX_DOMAINS: usize = 2048;
/// The most entries that one list may have.
pub const MAX_ENTRIES: usize = 512;

/// Ordered from the strongest protection to the weakest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Snapshots {
    #[default]
    Required,
    BestEffort,
    Off,
}

impl Snapshots {
    /// As in the policy file.
    pub fn word(self) -> &'static str {
        match self {
            Self::Required => "required",
            Self::BestEffort => "best-effort",
            Self::Off => "off",
        }
    }
}

/// One line of a container's config that the admin accepts.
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

    /// Whether the line sets a variable of the container. Such a waiver has to repeat the value, even a key.
    pub fn may_hold_credential(line: &str) -> bool {
        Self::parse(line)
            .is_ok_and(|waiver| waiver.key == "env" || waiver.key.starts_with("lxc.environment"))
    }

    pub fn matches(&self, entry: &Entry) -> bool {
        self.key == entry.key && self.value == entry.value
    }
}

/// `[defaults]`, one `[profile.NAME]` or one `[container.N]`, as written.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Section {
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
    pub dns: Option<Vec<Ipv4Addr>>,
    pub snapshots: Option<Snapshots>,
    pub keep: Option<usize>,
    pub chain: Option<String>,
    /// Mistakes in it, which refuse the containers that it applies to.
    pub errors: Vec<Finding>,
    /// Entries in it that cannot be meant.
    pub warnings: Vec<Finding>,
}

impl Section {
    /// Its own values replace those of `base`, and its lists add to them, but for `inbound`, `dns` and `secrets`.
    pub fn over(self, base: Self) -> Self {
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
            dns: self.dns.or(base.dns),
            snapshots: self.snapshots.or(base.snapshots),
            keep: self.keep.or(base.keep),
            chain: self.chain.or(base.chain),
            errors: [base.errors, self.errors].concat(),
            warnings: [base.warnings, self.warnings].concat(),
        }
    }
}

/// What applies to one container.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Effective {
    pub profile: Option<ProfileName>,
    pub egress: Egress,
    /// Whether a denied connection is refused at once.
    pub rejects: bool,
    /// Each entry as written, and what it stands for.
    pub domains: Vec<(DomainEntry, Vec<Domain>)>,
    pub allow: Vec<AllowEntry>,
    pub deny: Vec<Net>,
    /// Private or reserved space that counts as internet.
    pub public: Vec<Net>,
    /// For a NIC whose gateway neither its config nor its lease names.
    pub gateway: Option<Ipv4Addr>,
    pub waive: Vec<Waiver>,
    pub secrets: Vec<PlannedSecret>,
    /// Those that it lists, and that nobody has set.
    pub missing_secrets: Vec<SecretName>,
    pub inbound: Vec<Inbound>,
    /// None means discovered.
    pub dns: Option<Vec<Ipv4Addr>>,
    pub snapshots: Snapshots,
    pub keep: usize,
    pub chain: Option<String>,
}

impl Effective {
    /// Whether they are set or not.
    pub fn listed_secrets(&self) -> Vec<SecretName> {
        self.secrets
            .iter()
            .map(|secret| &secret.name)
            .chain(&self.missing_secrets)
            .cloned()
            .collect()
    }

    pub fn all_domains(&self) -> Vec<Domain> {
        let sorted: BTreeSet<_> = self
            .domains
            .iter()
            .flat_map(|(_, domains)| domains)
            .collect();
        sorted.into_iter().cloned().collect()
    }

    /// Returns the first of `deny`, `inbound` and `dns` that restricts less here than in `other`.
    pub fn weaker_restriction(&self, other: &Self) -> Option<&'static str> {
        let is_denied = |net: &Net| self.deny.iter().any(|own| own.covers(*net));
        let was_open = |own: &Inbound| {
            other
                .inbound
                .iter()
                .any(|entry| entry.as_allow_entry().covers(own.as_allow_entry()))
        };
        let has_fewer_resolvers = |theirs: &Vec<_>| {
            self.dns
                .as_ref()
                .is_some_and(|own| own.iter().all(|r| theirs.contains(r)))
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

    /// Whether this gives a container any access that `other` does not, fewer snapshots, or not its hookscript.
    pub fn is_looser_than(&self, other: &Self) -> bool {
        fn has_more<T: PartialEq>(own: &[T], other: &[T]) -> bool {
            own.iter().any(|entry| !other.contains(entry))
        }
        self.egress > other.egress
            || self.snapshots > other.snapshots
            || (self.snapshots != Snapshots::Off && self.keep < other.keep)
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

/// What a truncation has removed from the policy file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LostSettings {
    pub settings: Vec<Setting>,
    /// The policy with those settings put back.
    pub before: Policy,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    /// Empty means discovered.
    pub admins: Vec<IpNetwork>,
    /// `lockout = "warn"`.
    pub lockout_only_warns: bool,
    /// From a file of their own.
    pub secrets: Secrets,
    /// Why that file cannot be read. It refuses only the containers that list a secret.
    pub secrets_error: Option<String>,
    pub lost: Option<Box<LostSettings>>,
    pub(super) presets: Presets,
    pub(super) defaults: Section,
    pub(super) profiles: BTreeMap<ProfileName, Section>,
    pub(super) containers: BTreeMap<Vmid, Section>,
}

impl Policy {
    /// A policy that refuses every guarded container for this reason.
    pub fn broken(error: Finding) -> Self {
        Self {
            defaults: Section {
                errors: vec![error],
                ..Section::default()
            },
            ..Self::default()
        }
    }

    /// Returns the policy with the settings that a truncation has removed put back.
    pub fn intact(&self) -> &Self {
        self.lost.as_ref().map_or(self, |lost| &lost.before)
    }

    /// Mistakes outside any profile and any `[container.N]`.
    pub fn global_errors(&self) -> &[Finding] {
        &self.defaults.errors
    }

    /// The sections that apply, the weakest first. `section` is the VMID of the container's own, and
    /// `inherited` is the profile to use if that names none.
    fn layers(
        &self,
        section: Option<Vmid>,
        inherited: Option<&ProfileName>,
    ) -> impl Iterator<Item = &Section> {
        let own = section.and_then(|vmid| self.containers.get(&vmid));
        let name = own.and_then(|own| own.profile.as_ref()).or(inherited);
        [
            Some(&self.defaults),
            name.and_then(|name| self.profiles.get(name)),
            own,
        ]
        .into_iter()
        .flatten()
    }

    /// The mistakes that refuse a container that inherits no profile.
    pub fn errors(&self, vmid: Vmid) -> Vec<Finding> {
        self.layers(Some(vmid), None)
            .flat_map(|layer| layer.errors.clone())
            .collect()
    }

    pub fn profile_names(&self) -> impl Iterator<Item = &ProfileName> {
        self.profiles.keys()
    }

    pub fn profile_has_secrets(&self, name: &ProfileName) -> bool {
        self.profiles
            .get(name)
            .is_some_and(|profile| profile.secrets.is_some())
    }

    /// None if there is no such profile.
    pub fn profile_errors(&self, name: &ProfileName) -> Option<&[Finding]> {
        Some(&self.profiles.get(name)?.errors)
    }

    /// The mistakes that refuse a container because it inherits this profile.
    pub fn inherited_errors(&self, vmid: Vmid, name: &ProfileName) -> Vec<Finding> {
        match self.profile_errors(name) {
            Some(errors) => errors.to_vec(),
            // While the file is not TOML, nothing is known of its profiles.
            None if self.profiles.is_empty() => Vec::new(),
            None => {
                let message = format!(
                    "it has inherited the profile `{name}`, which the policy does not have"
                );
                let fix = format!(
                    "to give it another: agentguard set {vmid} --profile NAME\n\
                     to give it the defaults: agentguard set {vmid} --delete profile"
                );
                vec![
                    Finding::refuse(Id::Policy, message)
                        .key("profile")
                        .at(firewall_file(vmid), None)
                        .fix(fix),
                ]
            }
        }
    }

    /// Entries outside any `[container.N]` that cannot be meant.
    pub fn global_warnings(&self) -> &[Finding] {
        &self.defaults.warnings
    }

    pub fn warnings(&self, section: Option<Vmid>, inherited: Option<&ProfileName>) -> Vec<Finding> {
        self.layers(section, inherited)
            .flat_map(|layer| layer.warnings.clone())
            .collect()
    }

    pub(super) fn errors_at(&self, place: &Place) -> &[Finding] {
        match place {
            Place::Container(vmid) => self
                .containers
                .get(vmid)
                .map_or(&[], |section| &section.errors),
            Place::Profile(name) => self.profile_errors(name).unwrap_or_default(),
            _ => self.global_errors(),
        }
    }

    pub fn containers(&self) -> impl Iterator<Item = Vmid> {
        self.containers.keys().copied()
    }

    /// The container that `[container.VMID]` was written for, if a command wrote it.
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

    /// The `chain` in the container's own section, which is the hookscript that it had before the guard.
    pub fn own_chain(&self, vmid: Vmid) -> Option<&str> {
        self.containers.get(&vmid)?.chain.as_deref()
    }

    /// Built from the entries that could be read, so check [`Self::errors`] before enforcing it.
    pub fn effective(&self, vmid: Vmid) -> Effective {
        self.resolve(Some(vmid), None)
    }

    /// The names that an entry of `domains` stands for.
    pub fn expand(&self, entry: &DomainEntry) -> Vec<Domain> {
        self.presets.expand(entry)
    }

    /// What applies to a container without a section.
    pub fn defaults(&self) -> Effective {
        self.resolve(None, None)
    }

    /// `section` is the VMID of the container's own, and `inherited` is the profile to use if that names none.
    pub fn resolve(&self, section: Option<Vmid>, inherited: Option<&ProfileName>) -> Effective {
        let layers = self.layers(section, inherited).cloned();
        let all = layers.fold(Section::default(), |base, layer| layer.over(base));
        let spelt_out = |entry: DomainEntry| (entry.clone(), self.presets.expand(&entry));
        // Only its own section grants a secret, never a mark.
        let granted = self
            .layers(section, None)
            .filter_map(|layer| layer.secrets.clone())
            .last();
        let granted = union(granted.unwrap_or_default(), Vec::new());
        Effective {
            secrets: granted
                .iter()
                .filter_map(|name| Some(self.secrets.get(name)?.planned(name)))
                .collect(),
            missing_secrets: granted
                .iter()
                .filter(|name| !self.secrets.contains_key(name))
                .cloned()
                .collect(),
            profile: all.profile.or(inherited.cloned()),
            egress: all.egress.unwrap_or_default(),
            rejects: all.rejects.unwrap_or_default(),
            domains: all.domains.into_iter().map(spelt_out).collect(),
            allow: all.allow,
            deny: all.deny,
            public: all.public,
            gateway: all.gateway,
            waive: all.waive,
            inbound: union(all.inbound.unwrap_or(vec![Inbound::SSH]), Vec::new()),
            dns: all.dns,
            snapshots: all.snapshots.unwrap_or_default(),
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
