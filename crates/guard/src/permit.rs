//! From a container's lock to the permission to apply a plan.
//!
//! [`Facts`] can only be gathered under the lock, and a [`Permit`] only comes from judging them. Both borrow the
//! lock. So code that applies a refused plan, or one from before the lock was taken, does not compile.

use std::time::Duration;

use anyhow::Result;

use agentguard_plan::judge::approve::{self, Approved};
use agentguard_plan::judge::facts::{Container, Node};
use agentguard_plan::judge::identity::Identity;
use agentguard_plan::model::facts::Process;
use agentguard_plan::model::finding::Finding;
use agentguard_plan::policy::Opening;
use agentguard_pve::container::Section;
use agentguard_pve::id::Vmid;

use crate::gather;
use crate::node::container::lock::ContainerLock;
use crate::node::container::lxc::{self, Init};
use crate::node::filter::records;
use crate::node::proxmox::policy_store::PolicyFile;

/// A container's lock, and its first process if it runs.
pub struct Locked {
    pub lock: ContainerLock,
    pub init: Option<Init>,
}

impl Locked {
    pub fn take(vmid: Vmid) -> Result<Self> {
        let found = unrecorded_init(vmid)?;
        Ok(Self::new(ContainerLock::take(vmid)?, found))
    }

    /// None if someone else held the lock all that time.
    pub fn within(vmid: Vmid, limit: Duration) -> Result<Option<Self>> {
        let found = unrecorded_init(vmid)?;
        Ok(ContainerLock::within(vmid, limit)?.map(|lock| Self::new(lock, found)))
    }

    /// It does not ask LXC, which would wait for the very hook that asks.
    pub fn in_hook(vmid: Vmid) -> Result<Self> {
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

/// Not under the lock: LXC's monitor may be waiting for a hook that is waiting for it.
fn unrecorded_init(vmid: Vmid) -> Result<Option<Init>> {
    if records::running(vmid).is_none() && lxc::running().contains(&vmid) {
        Init::find(vmid)
    } else {
        Ok(None)
    }
}

/// The node and the container, as they were read under the container's lock.
pub struct Facts<'lock> {
    locked: &'lock Locked,
    node: Node,
    container: Container,
}

/// An approved plan, and the lock under which it was judged.
pub struct Permit<'lock> {
    locked: &'lock Locked,
    approved: Approved,
    identity: Identity,
}

impl<'lock> Facts<'lock> {
    pub fn gather(locked: &'lock Locked) -> Result<Self> {
        let container = gather::container(locked.lock.vmid)?;
        Ok(Self {
            locked,
            node: gather::node()?,
            container,
        })
    }

    /// For the service, which reads the node once for many containers. None if the policy has changed since.
    pub fn gather_on(
        locked: &'lock Locked,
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

    pub fn node(&self) -> &Node {
        &self.node
    }

    pub fn container(&self) -> &Container {
        &self.container
    }

    pub fn identity(&self) -> Identity {
        Identity::of(&self.container, &self.node.policy)
    }

    /// As they will be once `quarantine` or `release` has done its work.
    pub fn with_quarantine(mut self, is_quarantined: bool) -> Self {
        self.container.is_quarantined = is_quarantined;
        self
    }

    /// As they will be once `set --reset` has done its work.
    pub fn without_profile(mut self) -> Self {
        if let Ok(Some(mark)) = &mut self.container.mark {
            mark.profile = None;
            mark.is_inherited = false;
        }
        self
    }

    fn permit(&self, approved: Approved) -> Permit<'lock> {
        let mut identity = self.identity();
        identity.is_known = approved.id().is_some();
        Permit {
            locked: self.locked,
            approved,
            identity,
        }
    }

    pub fn judge_start(&self) -> (Vec<Finding>, Option<Permit<'lock>>) {
        let start = gather::start_facts(&self.node, &self.container);
        let (findings, approved) = approve::start(&self.node, &self.container, &start);
        (findings, approved.map(|approved| self.permit(approved)))
    }

    pub fn judge_boot(&self, process: &Process) -> (Vec<Finding>, Option<Permit<'lock>>) {
        let (findings, approved) = approve::boot(&self.node, &self.container, process);
        (findings, approved.map(|approved| self.permit(approved)))
    }

    /// `attached` is the config as `enable` is about to make it.
    pub fn judge_enable(
        &self,
        attached: Section,
        process: Option<&Process>,
    ) -> (Vec<Finding>, Option<Permit<'lock>>) {
        let mut container = self.container.clone();
        container.config.current = attached;
        let (findings, approved) = approve::enable(&self.node, &container, process);
        (findings, approved.map(|approved| self.permit(approved)))
    }

    /// For a command that is about to write the container's id into its section.
    pub fn judge_naming(&self) -> Permit<'lock> {
        self.permit(approve::naming(&self.node, &self.container))
    }

    pub fn judge_only_naming(&self) -> Permit<'lock> {
        self.permit(approve::only_naming(&self.node, &self.container))
    }

    pub fn judge_change(&self, revoked: &[Opening]) -> (Vec<Finding>, Permit<'lock>) {
        let (findings, approved) = approve::change(&self.node, &self.container, revoked);
        (findings, self.permit(approved))
    }
}

impl Permit<'_> {
    pub fn locked(&self) -> &Locked {
        self.locked
    }

    pub fn approved(&self) -> &Approved {
        &self.approved
    }

    /// As it is once `VMID.fw` has been written.
    pub fn identity(&self) -> &Identity {
        &self.identity
    }
}
