//! The platform of the Proxmox node on which agentguard runs.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result};

use agentguard_guard::node::container::lock::CommandLock;
use agentguard_guard::node::container::lxc::{self, Init};
use agentguard_guard::node::container::quarantine_flag;
use agentguard_guard::node::filter::{inspect, records};
use agentguard_guard::node::log::journal;
use agentguard_guard::node::netlink::nftables::Nftables;
use agentguard_guard::node::proxmox::{ha, pct, pmxcfs, policy_store};
use agentguard_guard::permit::LockedContainer;
use agentguard_guard::state::{Lock, LockGuard};
use agentguard_guard::{apply, free_space, gather, warm_up};
use agentguard_plan::judge::facts::{Container, Node, StartFacts};
use agentguard_plan::judge::free_space::SpaceShortage;
use agentguard_plan::judge::identity::Identity;
use agentguard_plan::model::container_id::ContainerId;
use agentguard_plan::model::event::EventKind;
use agentguard_plan::model::facts::{InitProcess, POLICY_FILE};
use agentguard_plan::model::learned::LearnedAddress;
use agentguard_plan::model::net::Protocol;
use agentguard_plan::model::plan::NetworkPlan;
use agentguard_plan::model::secret::Secrets;
use agentguard_plan::policy::{AccessEntry, EffectivePolicy, Policy, TrackedPolicy};
use agentguard_pve::cluster::VmListEntry;
use agentguard_pve::container::{Config, ConfigSection};
use agentguard_pve::ha::HaResource;
use agentguard_pve::id::Vmid;
use agentguard_pve::replication::ReplicationJob;
use agentguard_pve::storage::Storages;
use agentguard_sys::files;

use super::{
    Containment, FactSource, HaManager, Journal, KernelState, Locks, Pct, Platform, PolicyStore,
    Reachability, Volumes, lookup,
};
use crate::change::lock::take_command_lock;
use crate::explain::network_state::NetworkState;
use crate::explain::situation_of;
use crate::guest_network::gather as guest;
use crate::host_firewall::nat;
use crate::quarantine::{freeze, freezer};
use crate::rollback::{replication_jobs, zfs};

/// The Proxmox node on which this process runs.
pub struct LocalNode;

impl Platform for LocalNode {}

impl FactSource for LocalNode {
    fn node(&self) -> Result<Node> {
        gather::node()
    }

    fn node_name(&self) -> Result<String> {
        pmxcfs::node_name()
    }

    fn storages(&self) -> Result<Storages> {
        pmxcfs::storages()
    }

    fn guests(&self) -> Result<BTreeMap<Vmid, VmListEntry>> {
        pmxcfs::guests()
    }

    fn all_configs(&self) -> Result<Vec<(Vmid, Config)>> {
        gather::all_configs()
    }

    fn container(&self, vmid: Vmid) -> Result<Container> {
        gather::container(vmid)
    }

    fn start_facts(&self, node: &Node, container: &Container) -> StartFacts {
        gather::start_facts(node, container)
    }

    fn script_exists(&self, node: &Node, volume: &str) -> bool {
        gather::script_exists(node, volume)
    }

    fn secrets(&self) -> Result<Secrets> {
        Ok(pmxcfs::secrets()?.without_values())
    }

    fn require_quorum(&self) -> Result<()> {
        pmxcfs::require_quorum()
    }

    fn is_running(&self, vmid: Vmid) -> bool {
        lxc::running().contains(&vmid)
    }
}

impl Pct for LocalNode {
    fn pct(&self, command: &str, vmid: Vmid, arguments: &[&str]) -> Result<String> {
        pct::pct(command, vmid, arguments)
    }
}

impl Locks for LocalNode {
    type ContainerLock = LockedContainer;
    type CommandLock = Option<CommandLock>;
    type NotesLock = LockGuard;

    fn lock_container(&self, vmid: Vmid) -> Result<Self::ContainerLock> {
        LockedContainer::take(vmid)
    }

    fn lock_command(&self, vmid: Vmid) -> Result<Self::CommandLock> {
        take_command_lock(vmid)
    }

    fn lock_notes(&self) -> Result<Self::NotesLock> {
        Lock::Notes
            .take(Duration::from_secs(60))?
            .context("another agentguard is writing Notes")
    }
}

impl PolicyStore for LocalNode {
    fn policy(&self) -> Policy {
        policy_store::policy()
    }

    fn policy_file(&self) -> Result<Option<Vec<u8>>> {
        files::read(POLICY_FILE)
    }

    fn tracked_policy(&self) -> Result<TrackedPolicy> {
        policy_store::read()
    }

    fn update_policy(
        &self,
        change: impl Fn(&TrackedPolicy) -> Result<TrackedPolicy>,
    ) -> Result<()> {
        policy_store::update(change)
    }

    fn record_policy_history(&self) -> Result<()> {
        policy_store::record_history()
    }
}

impl Journal for LocalNode {
    fn claim_log(&self, identity: &Identity) {
        journal::claim(identity);
    }

    fn log(&self, vmid: Vmid, kind: EventKind, text: &str) {
        journal::record(vmid, kind, text);
    }
}

impl HaManager for LocalNode {
    fn ha_resource(&self, vmid: Vmid) -> Result<Option<HaResource>> {
        ha::resource(vmid)
    }

    fn ha_stop(&self, vmid: Vmid) -> Result<HaResource> {
        ha::stop(vmid)
    }

    fn ha_start(&self, vmid: Vmid) -> Result<HaResource> {
        ha::start(vmid)
    }

    fn ha_request_start(&self, vmid: Vmid) -> Result<()> {
        ha::request_start(vmid)
    }
}

impl Volumes for LocalNode {
    fn zfs_snapshots(
        &self,
        section: &ConfigSection,
        storages: &Storages,
    ) -> Result<Vec<Vec<String>>> {
        zfs::snapshots(section, storages)
    }

    fn replication_jobs(&self, vmid: Vmid) -> Result<Vec<ReplicationJob>> {
        replication_jobs::jobs(vmid)
    }

    fn await_replication(&self, vmid: Vmid, limit: Duration) -> Result<bool> {
        replication_jobs::await_idle(vmid, limit)
    }

    fn reclaim_space(
        &self,
        config: &Config,
        delete: impl FnMut(&str) -> Result<bool>,
    ) -> Result<Option<SpaceShortage>> {
        free_space::reclaim_space(config, &pmxcfs::storages()?, &[], delete)
    }
}

impl KernelState for LocalNode {
    fn has_rules(&self, vmid: Vmid) -> bool {
        records::exists(vmid)
    }

    fn is_plan_loaded(&self, plan: &NetworkPlan) -> Result<bool> {
        match records::running(plan.vmid) {
            Some(record) if !record.plan.differs_at(plan, i64::MIN) => {
                inspect::is_active(&mut Nftables::open()?, &record)
            }
            _ => Ok(false),
        }
    }

    fn inspect_init(&self, vmid: Vmid, init: Init) -> Result<InitProcess> {
        init.inspect(vmid)
    }

    fn listening_ports(&self, init: Init) -> BTreeSet<(Protocol, u16)> {
        guest::listening_ports(init)
    }

    fn await_leases(&self, plan: &NetworkPlan, init: Init, limit: Duration) -> Result<bool> {
        warm_up::await_leases(plan, init, limit)
    }

    fn nat_needs_conntrack_zone(&self) -> bool {
        nat::needs_conntrack_zone()
    }
}

impl Reachability for LocalNode {
    fn network_state(
        &self,
        vmid: Vmid,
        proposed: Option<&EffectivePolicy>,
    ) -> Result<NetworkState> {
        situation_of(vmid, proposed)
    }

    fn resolve_exact_names(&self, vmid: Vmid, entries: &[AccessEntry]) -> Vec<LearnedAddress> {
        lookup::resolve_exact_names(vmid, entries)
    }
}

impl Containment for LocalNode {
    fn set_quarantine_flag(&self, vmid: Vmid, id: Option<ContainerId>) -> Result<()> {
        quarantine_flag::set(vmid, id)
    }

    fn clear_quarantine_flag(&self, vmid: Vmid, ids: &[ContainerId]) -> Result<()> {
        quarantine_flag::clear(vmid, ids)
    }

    fn cut_off(&self, vmid: Vmid) -> Result<()> {
        if records::running(vmid).is_none() && !records::is_damaged(vmid) {
            return Ok(());
        }
        apply::cut_off(vmid, true)
    }

    fn freeze_if_quarantined(&self, vmid: Vmid) -> Result<()> {
        freeze::freeze_if_quarantined(vmid)
    }

    fn thaw(&self, vmid: Vmid, init: Init) -> Result<()> {
        freezer::thaw(vmid, init)
    }
}
