//! What the creation of copies needs from the node, in addition to [`SandboxPlatform`].

use std::time::Duration;

use anyhow::{Context, Result};

use agentguard_admin::platform::{FactSource, LocalNode};
use agentguard_guard::node::container::lock::CommandLock;
use agentguard_guard::node::proxmox::{cluster_lock, pct, pmxcfs};
use agentguard_guard::state::{Lock, LockGuard};
use agentguard_guestfs::client;
use agentguard_guestfs::job::NewIdentity;
use agentguard_guestfs::view::{NewCopy, View};
use agentguard_plan::judge::facts::Node;
use agentguard_plan::model::facts::firewall_file;
use agentguard_pve::container::{Config, ConfigSection};
use agentguard_pve::id::{Mac, Vmid};
use agentguard_sys::{files, run};

use super::free_space::{require_free_space_for_full, require_free_space_for_linked};
use super::store::{self, CopyLock};
use crate::agents;
use crate::platform::SandboxPlatform;

/// Finds and reserves free VMIDs.
pub trait VmidPool: FactSource {
    type Reservation;

    /// Returns the text of `datacenter.cfg`.
    fn datacenter_config(&self) -> Result<String>;
    /// Removes the cluster locks of processes that have exited.
    fn clear_abandoned_locks(&self);
    /// Returns `None` if another command on this node is using the VMID.
    fn try_reserve(&self, vmid: Vmid) -> Result<Option<Self::Reservation>>;
    /// Returns whether a copy's record exists, even if it is unreadable.
    fn has_copy_record(&self, vmid: Vmid) -> bool;
}

/// A platform that can copy containers.
pub trait CopyPlatform: SandboxPlatform + VmidPool {
    type SourceLock;
    type AddressLock;

    /// Takes the source's command lock, waiting long enough for another clone to finish.
    fn lock_source(&self, vmid: Vmid) -> Result<Self::SourceLock>;
    /// Takes the lock under which MAC and IP addresses are chosen.
    fn lock_addresses(&self) -> Result<Self::AddressLock>;
    fn machine_id(&self) -> Result<String>;
    fn config(&self, vmid: Vmid) -> Result<Config>;
    fn require_space_for_full(&self, node: &Node, config: &ConfigSection) -> Result<()>;
    fn require_space_for_linked(&self, node: &Node, config: &ConfigSection) -> Result<()>;
    /// Runs `pct clone`, and resets the identity in the copy's files. `interfaces` yields the name
    /// and the new MAC address of each NIC. Returns the paths of the logins that were removed.
    fn clone_container(
        &self,
        claim: &Self::Claim,
        copy: &NewCopy,
        state: &ConfigSection,
        interfaces: impl Iterator<Item = (String, Mac)>,
    ) -> Result<Vec<String>>;
    fn replace_firewall_file(&self, vmid: Vmid, content: Option<&[u8]>) -> Result<()>;
}

impl VmidPool for LocalNode {
    type Reservation = CommandLock;

    fn datacenter_config(&self) -> Result<String> {
        files::read_text("/etc/pve/datacenter.cfg")
    }

    fn clear_abandoned_locks(&self) {
        cluster_lock::clear_all_abandoned();
    }

    fn try_reserve(&self, vmid: Vmid) -> Result<Option<CommandLock>> {
        CommandLock::try_take(vmid)
    }

    fn has_copy_record(&self, vmid: Vmid) -> bool {
        store::exists(vmid)
    }
}

impl CopyPlatform for LocalNode {
    type SourceLock = CommandLock;
    type AddressLock = LockGuard;

    fn lock_source(&self, vmid: Vmid) -> Result<CommandLock> {
        CommandLock::within(vmid, pct::LONG_TIMEOUT)
    }

    fn lock_addresses(&self) -> Result<LockGuard> {
        let lock = Lock::Addresses.take(Duration::from_secs(300))?;
        lock.context("another agentguard is still choosing an address")
    }

    fn machine_id(&self) -> Result<String> {
        files::read_text("/etc/machine-id")
    }

    fn config(&self, vmid: Vmid) -> Result<Config> {
        pmxcfs::container(vmid)
    }

    fn require_space_for_full(&self, node: &Node, config: &ConfigSection) -> Result<()> {
        require_free_space_for_full(node, config)
    }

    fn require_space_for_linked(&self, node: &Node, config: &ConfigSection) -> Result<()> {
        require_free_space_for_linked(node, config)
    }

    fn clone_container(
        &self,
        claim: &CopyLock,
        copy: &NewCopy,
        state: &ConfigSection,
        interfaces: impl Iterator<Item = (String, Mac)>,
    ) -> Result<Vec<String>> {
        let vmid = copy.vmid;
        let logins = agents::paths_of_all(|agent| agent.logins)?;
        let host_keys = run::background(move || client::new_host_keys(vmid))?;
        let view = View::of_new_copy(copy, state, claim.transcript()?)?;
        let removed = client::reset_identity(
            &view.tree,
            &NewIdentity {
                host_keys: host_keys.recv()??,
                interfaces: interfaces.collect(),
                logins,
            },
        )?;
        view.close().map(|()| removed)
    }

    fn replace_firewall_file(&self, vmid: Vmid, content: Option<&[u8]>) -> Result<()> {
        pmxcfs::edit(&firewall_file(vmid), &format!("firewall-vm-{vmid}"), |_| {
            Ok(content.map(Vec::from))
        })?;
        Ok(())
    }
}
