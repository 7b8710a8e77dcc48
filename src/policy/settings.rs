//! What the policy file says, and what that comes to for one container.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use ipnetwork::IpNetwork;

use super::domains::{DomainEntry, Presets};
use super::place::Place;
use crate::model::container_id::ContainerId;
use crate::model::entries::{AllowEntry, Inbound};
use crate::model::finding::Finding;
use crate::model::name::Domain;
use crate::model::net::Net;
use crate::model::plan::Egress;
use crate::pve::container::{Entry, ordinary_line, raw_line};
use crate::pve::id::Vmid;

/// The most names that one `domains` list may come to, with its presets spelt out.
pub const MAX_DOMAINS: usize = 2048;
/// The most entries that one list may have.
pub const MAX_ENTRIES: usize = 512;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Snapshots {
    #[default]
    Required,
    BestEffort,
    Off,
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
            .ok_or(format!("`{line}` is not a whole config line such as `dev0: /dev/dri/renderD128`"))?;
        Ok(Self { key: key.into(), value: value.into() })
    }

    pub fn matches(&self, entry: &Entry) -> bool {
        self.key == entry.key && self.value == entry.value
    }
}

/// `[defaults]` or one `[container.N]`, as written.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Section {
    pub id: Option<ContainerId>,
    pub hostname: Option<String>,
    pub egress: Option<Egress>,
    pub domains: Vec<DomainEntry>,
    pub allow: Vec<AllowEntry>,
    pub deny: Vec<Net>,
    pub public: Vec<Net>,
    pub gateway: Option<Ipv4Addr>,
    pub waive: Vec<Waiver>,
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

/// What applies to one container.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Effective {
    pub egress: Egress,
    /// Each entry as written, and what it stands for.
    pub domains: Vec<(DomainEntry, Vec<Domain>)>,
    pub allow: Vec<AllowEntry>,
    pub deny: Vec<Net>,
    /// Private or reserved space that counts as internet.
    pub public: Vec<Net>,
    /// For a NIC whose gateway neither its config nor its lease names.
    pub gateway: Option<Ipv4Addr>,
    pub waive: Vec<Waiver>,
    pub inbound: Vec<Inbound>,
    /// None means discovered.
    pub dns: Option<Vec<Ipv4Addr>>,
    pub snapshots: Snapshots,
    pub keep: usize,
    pub chain: Option<String>,
}

impl Effective {
    pub fn all_domains(&self) -> Vec<Domain> {
        let sorted: BTreeSet<_> = self.domains.iter().flat_map(|(_, domains)| domains).collect();
        sorted.into_iter().cloned().collect()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    /// Empty means discovered.
    pub admins: Vec<IpNetwork>,
    /// `lockout = "warn"`.
    pub lockout_only_warns: bool,
    pub(super) presets: Presets,
    pub(super) defaults: Section,
    pub(super) containers: BTreeMap<Vmid, Section>,
}

impl Policy {
    /// A policy that refuses every guarded container for this reason.
    pub fn broken(error: Finding) -> Self {
        Self { defaults: Section { errors: vec![error], ..Section::default() }, ..Self::default() }
    }

    /// Mistakes outside any `[container.N]`.
    pub fn global_errors(&self) -> &[Finding] {
        &self.defaults.errors
    }

    /// The mistakes that refuse this container.
    pub fn errors(&self, vmid: Vmid) -> Vec<Finding> {
        let own = self.containers.get(&vmid).into_iter().flat_map(|section| &section.errors);
        self.defaults.errors.iter().chain(own).cloned().collect()
    }

    /// Entries outside any `[container.N]` that cannot be meant.
    pub fn global_warnings(&self) -> &[Finding] {
        &self.defaults.warnings
    }

    pub fn warnings(&self, vmid: Vmid) -> Vec<Finding> {
        let own = self.containers.get(&vmid).into_iter().flat_map(|section| &section.warnings);
        self.defaults.warnings.iter().chain(own).cloned().collect()
    }

    pub(super) fn errors_at(&self, place: Place) -> &[Finding] {
        match place {
            Place::Container(vmid) => self.containers.get(&vmid).map_or(&[], |section| &section.errors),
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

    pub fn has_section(&self, vmid: Vmid) -> bool {
        self.containers.contains_key(&vmid)
    }

    /// The `chain` in the container's own section, which is the hookscript that it had before the guard.
    pub fn own_chain(&self, vmid: Vmid) -> Option<&str> {
        self.containers.get(&vmid)?.chain.as_deref()
    }

    /// Built from the entries that could be read, so check [`Self::errors`] before enforcing it.
    pub fn effective(&self, vmid: Vmid) -> Effective {
        self.with_defaults(self.containers.get(&vmid).cloned().unwrap_or_default())
    }

    /// The names that an entry of `domains` stands for.
    pub fn expand(&self, entry: &DomainEntry) -> Vec<Domain> {
        self.presets.expand(entry)
    }

    /// What applies to a container without a section.
    pub fn defaults(&self) -> Effective {
        self.with_defaults(Section::default())
    }

    fn with_defaults(&self, own: Section) -> Effective {
        let base = self.defaults.clone();
        let spelt_out = |entry: DomainEntry| (entry.clone(), self.presets.expand(&entry));
        Effective {
            egress: own.egress.or(base.egress).unwrap_or_default(),
            domains: union(base.domains, own.domains).into_iter().map(spelt_out).collect(),
            allow: union(base.allow, own.allow),
            deny: union(base.deny, own.deny),
            public: union(base.public, own.public),
            gateway: own.gateway.or(base.gateway),
            waive: union(base.waive, own.waive),
            inbound: union(own.inbound.or(base.inbound).unwrap_or(vec![Inbound::SSH]), Vec::new()),
            dns: own.dns.or(base.dns),
            snapshots: own.snapshots.or(base.snapshots).unwrap_or_default(),
            keep: own.keep.or(base.keep).unwrap_or(5),
            chain: own.chain.or(base.chain),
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
