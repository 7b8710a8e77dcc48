//! The `status` command. Reports the current state of each guarded container, and changes nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde::Serialize;

use agentguard_guard::gather;
use agentguard_guard::node::container::lxc;
use agentguard_guard::node::filter::counters::{self, DropCounts};
use agentguard_guard::node::filter::inspect::{self, RulesCondition};
use agentguard_guard::node::filter::leases;
use agentguard_guard::node::filter::records::{self, Record};
use agentguard_guard::node::host::service;
use agentguard_guard::node::log::journal;
use agentguard_guard::node::netlink::nftables::Nftables;
use agentguard_guard::node::netlink::route::Rtnetlink;
use agentguard_guard::node::proxmox::{layer, pmxcfs, pools};
use agentguard_guard::node::proxy::{self, ProxyTotals};
use agentguard_plan::judge::assess::Assessment;
use agentguard_plan::judge::denials::table_full_message;
use agentguard_plan::judge::facts::{Container, Node};
use agentguard_plan::judge::free_space::{StorageUsages, snapshot_bytes};
use agentguard_plan::judge::guest_firewall::inactive_reasons;
use agentguard_plan::judge::identity::Identity;
use agentguard_plan::judge::process::escapes_filter;
use agentguard_plan::judge::snapshots::{SnapshotRole, is_complete, taken_at};
use agentguard_plan::model::container_id::ContainerId;
use agentguard_plan::model::entries::{AllowEntry, Inbound};
use agentguard_plan::model::event::Event;
use agentguard_plan::model::facts::ProxmoxRules;
use agentguard_plan::model::finding::Finding;
use agentguard_plan::model::name::Domain;
use agentguard_plan::model::plan::{Egress, NetworkPlan};
use agentguard_plan::model::profile::ProfileName;
use agentguard_plan::model::secret::SecretName;
use agentguard_plan::model::temporary::TemporaryGrant;
use agentguard_plan::policy::AccessEntry;
use agentguard_plan::render::nft::GuestSet;
use agentguard_pve::firewall::{GuestFirewall, NodeFirewall};
use agentguard_pve::id::Vmid;
use agentguard_pve::property::Nic;
use agentguard_sys::clock;

use crate::snapshot_interval;

const BOOT_PERIOD: Duration = Duration::from_secs(10);
const SETTLE_TIMEOUT: Duration = Duration::from_secs(2);

/// Whether a container is running.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ContainerState {
    Running,
    Stopped,
    /// The container is on another node.
    Unknown,
}

/// The state of a container's rules in this node's kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum RulesStatus {
    Confined,
    /// Confined, but the policy or the config has changed since the rules were loaded.
    Outdated,
    CutOff,
    Unconfined,
    /// The container is stopped.
    Idle,
    /// The container is on another node.
    Unknown,
}

/// A temporary entry that has not expired.
#[derive(Clone, Debug, Serialize)]
pub struct ExpiringEntry {
    /// The entry as `revoke` takes it, after `--inbound` if `inbound` is set.
    pub entry: String,
    pub inbound: bool,
    /// The deadline, in seconds since the epoch.
    pub expires: i64,
}

impl ExpiringEntry {
    /// Returns the entries that apply at `time`, the one that expires first at the front.
    pub fn all_at(grants: &[TemporaryGrant], time: i64) -> Vec<Self> {
        let remaining = grants.iter().filter(|grant| grant.applies_at(time));
        let mut entries: Vec<_> = remaining
            .map(|grant| Self {
                entry: grant.entry().entry(),
                inbound: matches!(grant.entry(), AccessEntry::Inbound(_)),
                expires: grant.until(),
            })
            .collect();
        entries.sort_by_key(|entry| entry.expires);
        entries
    }
}

/// The status of one guarded container.
#[derive(Clone, Debug, Serialize)]
pub struct Status {
    pub vmid: Vmid,
    /// `None` until the first guarded start or `enable`.
    pub id: Option<ContainerId>,
    pub name: String,
    pub node: String,
    pub state: ContainerState,
    /// The static addresses, plus the DHCP addresses if the container is running on this node.
    pub addresses: Vec<Ipv4Addr>,
    pub quarantined: bool,
    pub kernel: RulesStatus,
    /// Why Proxmox does not apply `VMID.fw`. Empty if it does.
    pub proxmox_layer_off: Vec<String>,
    pub profile: Option<ProfileName>,
    /// This field and the next four come from the loaded rules if the container is running on this
    /// node, and otherwise from the policy.
    pub egress: Egress,
    pub domains: Vec<Domain>,
    #[serde(rename = "doors")]
    pub allow: Vec<AllowEntry>,
    pub inbound: Vec<Inbound>,
    /// The temporary entries. The three lists above include them.
    pub expiring: Vec<ExpiringEntry>,
    pub secrets: Vec<SecretName>,
    /// The proxy's totals, or `None` if the container has no proxy on this node.
    pub proxy: Option<ProxyTotals>,
    /// The reason, if the container needs a proxy that is not running.
    pub proxy_down: Option<Finding>,
    pub waivers: Vec<String>,
    /// The packets dropped since the start, or `None` if the container is not running on this node.
    pub blocked: Option<DropCounts>,
    /// The effect of each connection table that was full in the last ten minutes.
    pub full: Vec<&'static str>,
    pub last_snapshot: Option<String>,
    pub last_snapshot_time: Option<i64>,
    /// The `snapshot_interval` in seconds, or `None` if no such snapshots are taken.
    pub snapshot_interval: Option<u32>,
    /// When the next such snapshot is due, if the container is running on this node.
    pub next_snapshot_time: Option<i64>,
    /// Why those snapshots are paused or failing.
    pub snapshot_problem: Option<String>,
    /// The space that only the container's snapshots use, or `None` if the storage does not report
    /// it.
    pub snapshot_bytes: Option<u64>,
    pub last_refusal: Option<Event>,
}

struct StatusCollector {
    node: Node,
    firewall: NodeFirewall,
    proxmox_rules: ProxmoxRules,
    nftables: Nftables,
    shared_is_intact: bool,
    running: BTreeSet<Vmid>,
    /// The containers with a veth that bypasses the filter.
    escaping: BTreeSet<Vmid>,
    drops: BTreeMap<Vmid, DropCounts>,
    usages: StorageUsages,
}

impl StatusCollector {
    fn are_rules_loaded(&mut self, record: &Record) -> Result<bool> {
        // If the cached ruleset disagrees, query the kernel again: the container may have started
        // since it was read.
        Ok((self.shared_is_intact
            && inspect::container_condition(&mut self.nftables, record)? == RulesCondition::Intact)
            || inspect::is_active(&mut Nftables::open()?, record)?)
    }

    fn kernel(&mut self, container: &Container) -> Result<(RulesStatus, Option<NetworkPlan>)> {
        let vmid = container.vmid;
        let Some(record) = records::running(vmid) else {
            let kernel = if !self.running.contains(&vmid) {
                RulesStatus::Idle
            } else if records::is_damaged(vmid)
                && inspect::is_mapped(&mut self.nftables, &vmid.veth(0))?
            {
                RulesStatus::Outdated
            } else {
                RulesStatus::Unconfined
            };
            return Ok((kernel, None));
        };
        let wanted = Assessment::of_network(&self.node, container, &container.config.current);
        let kernel = if self.escaping.contains(&vmid) || !self.are_rules_loaded(&record)? {
            RulesStatus::Unconfined
        } else if record.plan.nics.is_empty() {
            RulesStatus::CutOff
        } else if wanted.network.differs_at(&record.plan, clock::now()) || wanted.is_untrusted() {
            RulesStatus::Outdated
        } else {
            RulesStatus::Confined
        };
        Ok((kernel, Some(record.plan)))
    }

    fn addresses(
        &mut self,
        container: &Container,
        plan: Option<&NetworkPlan>,
    ) -> Result<Vec<Ipv4Addr>> {
        let nics = Nic::all_in(&container.config.current);
        let mut addresses: Vec<_> = nics
            .filter_map(|nic| nic.address)
            .map(|cidr| cidr.ip())
            .collect();
        for nic in plan
            .iter()
            .flat_map(|plan| &plan.nics)
            .filter(|nic| nic.address.is_none())
        {
            let accepted = counters::addresses(
                &mut self.nftables,
                container.vmid,
                GuestSet::Lease(nic.index),
            )?;
            // The rules also accept earlier leases, and offers that were not taken.
            let last = leases::of_nic(container.vmid, nic).filter(|reply| reply.is_acknowledgement);
            match last.filter(|reply| accepted.contains(&reply.address)) {
                Some(reply) => addresses.push(reply.address),
                None => addresses.extend(accepted),
            }
        }
        Ok(addresses)
    }

    fn status(&mut self, node: String, container: &Container) -> Result<Status> {
        let vmid = container.vmid;
        let section = &container.config.current;
        let is_here = node == self.node.name;
        let (kernel, plan) = if is_here {
            self.kernel(container)?
        } else {
            (RulesStatus::Unknown, None)
        };
        let state = match kernel {
            RulesStatus::Unknown => ContainerState::Unknown,
            RulesStatus::Idle => ContainerState::Stopped,
            _ => ContainerState::Running,
        };
        let addresses = self.addresses(container, plan.as_ref())?;
        let mut full = Vec::new();
        if plan.is_some() {
            full.extend(
                counters::set_overflows(&mut self.nftables, vmid)?
                    .into_keys()
                    .map(table_full_message),
            );
        }
        let is_checked = state == ContainerState::Running
            || (is_here && self.proxmox_rules == ProxmoxRules::Absent);
        let rules = if is_checked {
            &self.proxmox_rules
        } else {
            &ProxmoxRules::Unchecked
        };
        let mut off = inactive_reasons(vmid, section, &self.firewall, rules);
        if inactive_reasons(vmid, section, &self.firewall, &ProxmoxRules::Unchecked).is_empty()
            && !GuestFirewall::read(
                container.firewall.as_deref().unwrap_or_default(),
                &self.firewall,
            )
            .enabled()
        {
            off = vec![format!("{vmid}.fw is switched off")];
        }
        let identity = Identity::of(container, &self.node.policy);
        let now = clock::now();
        let grants = plan.as_ref().map(|plan| &plan.temporary);
        let expiring = ExpiringEntry::all_at(grants.unwrap_or(&identity.policy.temporary), now);
        let plan = plan.map(|plan| plan.at(now).into_owned());
        let policy = identity.policy.at(now);
        let snapshot_interval = policy.snapshot_interval_seconds();
        let schedule = match plan {
            Some(_) => snapshot_interval::schedule(container, &self.node.policy)?,
            None => None,
        };
        let (egress, domains, allow, inbound) = match plan {
            Some(plan) => (plan.egress, plan.domains, plan.allow, plan.inbound),
            None => (
                policy.egress,
                policy.all_domains(),
                policy.allow,
                policy.inbound,
            ),
        };
        let guard_snapshots =
            container.config.snapshots.iter().filter(|(name, s)| {
                SnapshotRole::of(name) != SnapshotRole::Other && is_complete(s)
            });
        let last = guard_snapshots
            .map(|(name, snapshot)| {
                (
                    taken_at(snapshot),
                    SnapshotRole::of(name) != SnapshotRole::Base,
                    name,
                )
            })
            .max();
        Ok(Status {
            vmid,
            id: identity.known_id(),
            name: section.get("hostname").unwrap_or_default().into(),
            node,
            state,
            addresses,
            quarantined: container.is_quarantined,
            kernel,
            proxmox_layer_off: off,
            secrets: policy
                .secrets
                .iter()
                .map(|secret| secret.name.clone())
                .collect(),
            proxy: proxy::totals(vmid),
            proxy_down: proxy::fault(vmid),
            profile: policy.profile,
            egress,
            domains,
            allow,
            inbound,
            expiring,
            waivers: policy
                .waive
                .iter()
                .map(|waiver| format!("{}: {}", waiver.key, waiver.value))
                .collect(),
            blocked: (state == ContainerState::Running)
                .then(|| self.drops.remove(&vmid).unwrap_or_default()),
            full,
            last_snapshot: last.map(|(.., name)| name.clone()),
            last_snapshot_time: last.and_then(|(time, ..)| time),
            snapshot_interval,
            next_snapshot_time: schedule.as_ref().and_then(|schedule| schedule.due_at),
            snapshot_problem: schedule
                .and_then(|schedule| snapshot_interval::problem(vmid, &schedule)),
            snapshot_bytes: if is_here {
                snapshot_bytes(section, &self.usages)
            } else {
                None
            },
            last_refusal: if is_here {
                journal::last_refusal(&identity)
            } else {
                None
            },
        })
    }
}

/// Returns whether the status only reflects a start that is under way: the hook has yet to load the
/// rules, or the service has yet to add the first DHCP lease to them.
fn is_transient(status: &Status) -> bool {
    match status.kernel {
        RulesStatus::Unconfined => records::is_starting(status.vmid),
        RulesStatus::Outdated => records::running(status.vmid)
            .and_then(|record| record.init)
            .is_some_and(|init| init.age() < BOOT_PERIOD),
        _ => false,
    }
}

/// Returns the status of one container, or of every guarded container in the cluster. Waits briefly
/// for a container that is starting.
pub fn status(only: Option<Vmid>) -> Result<Vec<Status>> {
    let started = Instant::now();
    loop {
        let statuses = collect(only)?;
        if !statuses.iter().any(is_transient) || started.elapsed() >= SETTLE_TIMEOUT {
            return Ok(statuses);
        }
        std::thread::sleep(Duration::from_millis(200));
    }
}

fn collect(only: Option<Vmid>) -> Result<Vec<Status>> {
    let node = gather::node()?;
    let is_elsewhere = |vmid| {
        anyhow::Ok(
            pmxcfs::guests()?
                .get(&vmid)
                .is_some_and(|g| g.kind == "lxc" && g.node != node.name),
        )
    };
    let mut containers = match only {
        Some(vmid) if !is_elsewhere(vmid)? => {
            vec![(node.name.clone(), gather::guarded_container(vmid)?)]
        }
        _ => gather::guarded_in_cluster(|_| true)?,
    };
    containers.retain(|(_, container)| only.is_none_or(|vmid| vmid == container.vmid));
    if let Some(vmid) = only {
        containers
            .first()
            .with_context(|| format!("CT {vmid} is on another node, and not guarded"))?;
    }
    let mut nftables = inspect::open_cached()?;
    let links = Rtnetlink::open()?.links()?;
    let firewall = gather::firewall(&node)?;
    let here = containers
        .iter()
        .filter(|(its_node, _)| *its_node == node.name);
    let mut observer = StatusCollector {
        usages: pools::snapshot_usage_of_sections(
            here.map(|(_, container)| &container.config.current),
            &node.storages,
        ),
        proxmox_rules: layer::loaded(&firewall),
        firewall,
        node,
        running: lxc::running(),
        escaping: links
            .iter()
            .filter(|link| escapes_filter(link))
            .filter_map(|link| Vmid::of_veth(&link.name))
            .collect(),
        drops: counters::drops(&mut nftables)?,
        shared_is_intact: inspect::shared_condition(&mut nftables)? == RulesCondition::Intact,
        nftables,
    };
    containers
        .into_iter()
        .map(|(node, container)| observer.status(node, &container))
        .collect()
}

/// The result of `status`.
#[derive(Serialize)]
pub struct StatusReport {
    pub containers: Vec<Status>,
    #[serde(rename = "service")]
    pub service_is_up: bool,
}

impl StatusReport {
    /// Collects the status of the service, and of one container or of all guarded containers.
    pub fn gather(only: Option<Vmid>) -> Result<Self> {
        Ok(Self {
            containers: status(only)?,
            service_is_up: service::is_running(),
        })
    }

    /// Returns whether every running container has its rules.
    pub fn passed(&self) -> bool {
        self.containers
            .iter()
            .all(|status| status.kernel != RulesStatus::Unconfined)
    }
}
