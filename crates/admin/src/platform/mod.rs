//! The boundary between the logic of the commands and the node that they change.
//!
//! A command that is generic over [`Platform`] must reach the node only through it, so that tests
//! can run the command against a node in memory.

mod local;
mod lookup;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;

use agentguard_guard::gather;
use agentguard_guard::held_lock::HeldLock;
use agentguard_guard::node::container::lxc::Init;
use agentguard_guard::node::proxmox::pct::set_options;
use agentguard_plan::judge::facts::{Container, Node, StartFacts};
use agentguard_plan::judge::free_space::SpaceShortage;
use agentguard_plan::judge::identity::Identity;
use agentguard_plan::model::container_id::ContainerId;
use agentguard_plan::model::event::EventKind;
use agentguard_plan::model::facts::InitProcess;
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

use crate::explain::network_state::NetworkState;

pub use local::LocalNode;

/// Everything that a command can read or change on a node.
pub trait Platform:
    FactSource
    + Pct
    + Locks
    + PolicyStore
    + Journal
    + HaManager
    + Volumes
    + KernelState
    + Reachability
    + Containment
{
}

/// Reads the state of the node, its containers and the cluster.
pub trait FactSource {
    fn node(&self) -> Result<Node>;
    fn node_name(&self) -> Result<String>;
    fn storages(&self) -> Result<Storages>;
    /// Returns all guests in the cluster.
    fn guests(&self) -> Result<BTreeMap<Vmid, VmListEntry>>;
    /// Returns the configs of all containers in the cluster.
    fn all_configs(&self) -> Result<Vec<(Vmid, Config)>>;
    /// Returns the facts about a container on this node.
    fn container(&self, vmid: Vmid) -> Result<Container>;
    fn start_facts(&self, node: &Node, container: &Container) -> StartFacts;
    fn script_exists(&self, node: &Node, volume: &str) -> bool;
    /// Returns the stored secrets without their values.
    fn secrets(&self) -> Result<Secrets>;
    fn require_quorum(&self) -> Result<()>;
    fn is_running(&self, vmid: Vmid) -> bool;

    /// Like [`Self::container`], but fails if the container is not guarded.
    fn guarded_container(&self, vmid: Vmid) -> Result<Container> {
        let container = self.container(vmid)?;
        gather::require_guarded(&container)?;
        Ok(container)
    }
}

/// Changes containers with `pct`. Never call it while holding a container's lock.
pub trait Pct {
    /// Runs `pct COMMAND VMID ARGUMENT...`, and returns its stdout.
    fn pct(&self, command: &str, vmid: Vmid, arguments: &[&str]) -> Result<String>;

    /// Sets each key of the config, or deletes it if its value is `None`.
    fn set_config(&self, vmid: Vmid, changes: &[(String, Option<String>)]) -> Result<()> {
        let options = set_options(changes);
        let options: Vec<_> = options.iter().map(String::as_str).collect();
        self.pct("set", vmid, &options).map(drop)
    }
}

/// Takes the locks that serialize changes. Each is released when it is dropped.
pub trait Locks {
    type ContainerLock: HeldLock;
    type CommandLock;
    type NotesLock;

    /// Takes the lock under which a plan is evaluated and applied.
    fn lock_container(&self, vmid: Vmid) -> Result<Self::ContainerLock>;
    /// Takes the lock that a command holds across all of its `pct` calls.
    fn lock_command(&self, vmid: Vmid) -> Result<Self::CommandLock>;
    /// Takes the lock for writing Notes. The container's lock would risk a deadlock: `pct` may wait
    /// for a start that is waiting for that lock.
    fn lock_notes(&self) -> Result<Self::NotesLock>;
}

/// Reads and writes the policy file.
pub trait PolicyStore {
    /// Returns the parsed policy. An unreadable file yields a broken policy.
    fn policy(&self) -> Policy;
    /// Returns the file's content, or `None` if it does not exist.
    fn policy_file(&self) -> Result<Option<Vec<u8>>>;
    /// Returns the file with its history, for a command that may edit it.
    fn tracked_policy(&self) -> Result<TrackedPolicy>;
    /// Changes the policy under the cluster's lock.
    fn update_policy(&self, change: impl Fn(&TrackedPolicy) -> Result<TrackedPolicy>)
    -> Result<()>;
    /// Brings the history up to date with a hand edit.
    fn record_policy_history(&self) -> Result<()>;
}

/// Writes to a container's log. Errors are ignored.
pub trait Journal {
    /// Makes the container the owner of its VMID's log.
    fn claim_log(&self, identity: &Identity);
    fn log(&self, vmid: Vmid, kind: EventKind, text: &str);
}

/// Stops and starts containers through HA.
pub trait HaManager {
    /// Returns the container's HA resource, or `None` if HA does not manage it.
    fn ha_resource(&self, vmid: Vmid) -> Result<Option<HaResource>>;
    /// Stops the container, and waits for the result.
    fn ha_stop(&self, vmid: Vmid) -> Result<HaResource>;
    /// Starts the container, and waits for the result.
    fn ha_start(&self, vmid: Vmid) -> Result<HaResource>;
    /// Requests a start without waiting for it.
    fn ha_request_start(&self, vmid: Vmid) -> Result<()>;
}

/// Inspects the storage and the replication of a container's volumes.
pub trait Volumes {
    /// Returns the snapshot names of each of the section's ZFS volumes, oldest first.
    fn zfs_snapshots(
        &self,
        section: &ConfigSection,
        storages: &Storages,
    ) -> Result<Vec<Vec<String>>>;
    fn replication_jobs(&self, vmid: Vmid) -> Result<Vec<ReplicationJob>>;
    /// Waits for a running replication or migration, and returns false on timeout.
    fn await_replication(&self, vmid: Vmid, limit: Duration) -> Result<bool>;
    /// Passes expendable snapshots to `delete` until there is enough free space for a new one.
    /// Returns the remaining shortage, if any.
    fn reclaim_space(
        &self,
        config: &Config,
        delete: impl FnMut(&str) -> Result<bool>,
    ) -> Result<Option<SpaceShortage>>;
}

/// Inspects the kernel rules and the processes of running containers.
pub trait KernelState {
    /// Returns whether the node has a record of kernel rules for the container.
    fn has_rules(&self, vmid: Vmid) -> bool;
    fn is_plan_loaded(&self, plan: &NetworkPlan) -> Result<bool>;
    fn inspect_init(&self, vmid: Vmid, init: Init) -> Result<InitProcess>;
    fn listening_ports(&self, init: Init) -> BTreeSet<(Protocol, u16)>;
    /// Waits for the container's DHCP leases, and returns false on timeout.
    fn await_leases(&self, plan: &NetworkPlan, init: Init, limit: Duration) -> Result<bool>;
    /// Returns whether a firewall bridge would break the node's NAT.
    fn nat_needs_conntrack_zone(&self) -> bool;
}

/// Gathers what a container can reach, so that a command can check the result of its change.
pub trait Reachability {
    /// Returns the state of every firewall layer. In a dry run, `proposed` supplies the entries.
    fn network_state(&self, vmid: Vmid, proposed: Option<&EffectivePolicy>)
    -> Result<NetworkState>;
    /// Resolves the exact names among `entries`, so that a name that points to the LAN is not
    /// reported as allowed.
    fn resolve_exact_names(&self, vmid: Vmid, entries: &[AccessEntry]) -> Vec<LearnedAddress>;
}

/// The effects of a quarantine that need no approved plan.
pub trait Containment {
    fn set_quarantine_flag(&self, vmid: Vmid, id: Option<ContainerId>) -> Result<()>;
    fn clear_quarantine_flag(&self, vmid: Vmid, ids: &[ContainerId]) -> Result<()>;
    /// Drops all traffic of the container if it is running, without waiting for its lock.
    fn cut_off(&self, vmid: Vmid) -> Result<()>;
    /// Freezes the container if it is running and quarantined.
    fn freeze_if_quarantined(&self, vmid: Vmid) -> Result<()>;
    fn thaw(&self, vmid: Vmid, init: Init) -> Result<()>;
}
