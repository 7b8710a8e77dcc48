//! Types that enforce the order of locking, evaluating and applying.
//!
//! [`Facts`] can only be gathered under a container's lock, and a [`Permit`] can only be obtained
//! by evaluating them. Both borrow the lock, so code that applies a refused plan, or a plan
//! computed before the lock was taken, does not compile.

use std::time::Duration;

use anyhow::Result;

use agentguard_plan::judge::approve::{self, Approved};
use agentguard_plan::judge::facts::{Container, Node};
use agentguard_plan::judge::identity::Identity;
use agentguard_plan::model::facts::InitProcess;
use agentguard_plan::model::finding::Finding;
use agentguard_plan::policy::AccessEntry;
use agentguard_pve::container::ConfigSection;
use agentguard_pve::id::Vmid;

use crate::gather;
use crate::held_lock::HeldLock;
use crate::node::container::lock::ContainerLock;
use crate::node::container::lxc::{self, Init};
use crate::node::filter::records;
use crate::node::proxmox::policy_store::PolicyFile;

/// A container's lock, and its init process if the container is running.
pub struct LockedContainer {
    pub lock: ContainerLock,
    pub init: Option<Init>,
}

impl LockedContainer {
    /// Takes the container's lock, and finds its init process.
    pub fn take(vmid: Vmid) -> Result<Self> {
        let found = unrecorded_init(vmid)?;
        Ok(Self::new(ContainerLock::take(vmid)?, found))
    }

    /// Like [`Self::take`], but returns `None` if the lock is still held after `limit`.
    pub fn take_with_timeout(vmid: Vmid, limit: Duration) -> Result<Option<Self>> {
        let found = unrecorded_init(vmid)?;
        Ok(ContainerLock::within(vmid, limit)?.map(|lock| Self::new(lock, found)))
    }

    /// Takes the lock from within a hook. Does not query LXC, which is waiting for the hook and
    /// would deadlock.
    pub fn take_in_hook(vmid: Vmid) -> Result<Self> {
        Ok(Self::new(ContainerLock::take(vmid)?, None))
    }

    fn new(lock: ContainerLock, found: Option<Init>) -> Self {
        let recorded = records::running(lock.vmid).and_then(|record| record.init);
        Self {
            lock,
            init: recorded.or(found.filter(|init| init.is_alive())),
        }
    }
}

/// Asks LXC for the init process of a running container that has no record.
///
/// Call this before taking the lock: the LXC monitor may be waiting for a hook that is waiting for
/// the lock.
fn unrecorded_init(vmid: Vmid) -> Result<Option<Init>> {
    if records::running(vmid).is_none() && lxc::running().contains(&vmid) {
        Init::find(vmid)
    } else {
        Ok(None)
    }
}

/// The facts about the node and a container, read while holding the container's lock.
pub struct Facts<'lock, L = LockedContainer> {
    locked: &'lock L,
    node: Node,
    container: Container,
}

/// An approved plan, and the lock under which it was evaluated. Required to apply the plan.
pub struct Permit<'lock, L = LockedContainer> {
    locked: &'lock L,
    approved: Approved,
    identity: Identity,
}

impl<'lock, L: HeldLock> Facts<'lock, L> {
    pub fn gather(locked: &'lock L) -> Result<Self> {
        let container = locked.gather_container()?;
        Ok(Self {
            locked,
            node: locked.gather_node()?,
            container,
        })
    }

    pub fn node(&self) -> &Node {
        &self.node
    }

    pub fn container(&self) -> &Container {
        &self.container
    }

    pub fn identity(&self) -> Identity {
        Identity::of(&self.container, &self.node.policy)
    }

    /// Returns the facts as they will be after `quarantine` or `release`.
    pub fn with_quarantine(mut self, is_quarantined: bool) -> Self {
        self.container.is_quarantined = is_quarantined;
        self
    }

    /// Returns the facts as they will be after `set --reset`.
    pub fn without_profile(mut self) -> Self {
        if let Ok(Some(mark)) = &mut self.container.mark {
            mark.profile = None;
            mark.is_inherited = false;
        }
        self
    }

    fn permit(&self, approved: Approved) -> Permit<'lock, L> {
        let mut identity = self.identity();
        identity.is_known = approved.id().is_some();
        Permit {
            locked: self.locked,
            approved,
            identity,
        }
    }

    /// Evaluates a start in `start-host`, including the actual process. Returns no permit if the
    /// start is refused.
    pub fn judge_boot(&self, process: &InitProcess) -> (Vec<Finding>, Option<Permit<'lock, L>>) {
        let (findings, approved) = approve::boot(&self.node, &self.container, process);
        (findings, approved.map(|approved| self.permit(approved)))
    }

    /// Evaluates guarding the container. `attached` is the config that `enable` is about to write.
    pub fn judge_enable(
        &self,
        attached: ConfigSection,
        process: Option<&InitProcess>,
    ) -> (Vec<Finding>, Option<Permit<'lock, L>>) {
        let mut container = self.container.clone();
        container.config.current = attached;
        let (findings, approved) = approve::enable(&self.node, &container, process);
        (findings, approved.map(|approved| self.permit(approved)))
    }

    /// Returns a permit for a command that is about to write the container's id into its policy
    /// section.
    pub fn judge_id_assignment(&self) -> Permit<'lock, L> {
        self.permit(approve::assign_id(&self.node, &self.container))
    }

    /// Returns a permit that only assigns an id to a copy, so its first start is still checked.
    pub fn judge_id_assignment_only(&self) -> Permit<'lock, L> {
        self.permit(approve::assign_id_only(&self.node, &self.container))
    }

    /// Evaluates a change between starts. Always returns a permit, which keeps the last good rules
    /// if the new plan is invalid.
    pub fn judge_change(&self, revoked: &[AccessEntry]) -> (Vec<Finding>, Permit<'lock, L>) {
        let (findings, approved) = approve::change(&self.node, &self.container, revoked);
        (findings, self.permit(approved))
    }
}

impl<'lock> Facts<'lock> {
    /// Like [`Self::gather`], but reuses the node's facts, which the service reads once for many
    /// containers. Returns `None` if the policy file has changed since then.
    pub fn gather_with_node(
        locked: &'lock LockedContainer,
        node: &Node,
        policy: &PolicyFile,
    ) -> Result<Option<Self>> {
        if PolicyFile::read() != *policy {
            return Ok(None);
        }
        Ok(Some(Self {
            locked,
            node: node.clone(),
            container: gather::container(locked.lock.vmid)?,
        }))
    }

    /// Evaluates a start in `pre-start`. Returns no permit if the start is refused.
    pub fn judge_start(&self) -> (Vec<Finding>, Option<Permit<'lock>>) {
        let start = gather::start_facts(&self.node, &self.container);
        let (findings, approved) = approve::start(&self.node, &self.container, &start);
        (findings, approved.map(|approved| self.permit(approved)))
    }
}

impl<L> Permit<'_, L> {
    pub fn locked(&self) -> &L {
        self.locked
    }

    pub fn approved(&self) -> &Approved {
        &self.approved
    }

    /// Returns the container's identity as it will be after `VMID.fw` has been written.
    pub fn identity(&self) -> &Identity {
        &self.identity
    }
}
