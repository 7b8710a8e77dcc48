//! The locks of the node in memory, and the changes that are made under them.

use anyhow::Result;

use agentguard_guard::held_lock::HeldLock;
use agentguard_guard::node::container::lxc::Init;
use agentguard_guard::permit::Permit;
use agentguard_plan::judge::facts::{Container, Node};
use agentguard_plan::render::firewall::{with_guard, without_guard};
use agentguard_pve::id::Vmid;

use super::FakeNode;
use crate::platform::{FactSource, Locks};

/// A container's lock on a [`FakeNode`].
pub struct FakeLock {
    node: FakeNode,
    vmid: Vmid,
}

impl Locks for FakeNode {
    type ContainerLock = FakeLock;
    type CommandLock = FakeNode;
    type NotesLock = FakeNode;

    fn lock_container(&self, vmid: Vmid) -> Result<FakeLock> {
        let mut state = self.state();
        if let Some(change) = state.before_lock.take() {
            change(&mut state);
        }
        assert!(state.locked.insert(vmid), "the lock is already held");
        Ok(FakeLock {
            node: self.clone(),
            vmid,
        })
    }

    fn lock_command(&self, vmid: Vmid) -> Result<Self> {
        assert!(
            !self.state().locked.contains(&vmid),
            "the command lock must be taken first"
        );
        Ok(self.clone())
    }

    fn lock_notes(&self) -> Result<Self> {
        Ok(self.clone())
    }
}

impl Drop for FakeLock {
    fn drop(&mut self) {
        self.node.state().locked.remove(&self.vmid);
    }
}

impl HeldLock for FakeLock {
    fn init(&self) -> Option<Init> {
        self.node.is_running(self.vmid).then_some(Init {
            pid: i32::MAX,
            started: 0,
        })
    }

    fn gather_node(&self) -> Result<Node> {
        self.node.node()
    }

    fn gather_container(&self) -> Result<Container> {
        self.node.container(self.vmid)
    }

    fn enforce(permit: &Permit<Self>) -> Result<()> {
        let lock = permit.locked();
        if lock.init().is_none() {
            return Ok(());
        }
        let is_quarantined = permit.approved().network().quarantined;
        lock.node.call(if is_quarantined {
            "enforce quarantine"
        } else {
            "enforce plan"
        })
    }

    fn write_firewall(permit: &Permit<Self>) -> Result<()> {
        let Some(mark) = permit.approved().mark() else {
            return Ok(());
        };
        let Self { node, vmid } = permit.locked();
        node.call("write firewall")?;
        let mut state = node.state();
        let old = state.firewalls.remove(vmid);
        let new = with_guard(old.as_deref(), permit.approved().network(), mark);
        state.firewalls.insert(*vmid, new);
        Ok(())
    }

    fn remove_rules(&self) -> Result<()> {
        self.node.call("remove rules")
    }

    fn remove_guard(&self) -> Result<()> {
        self.node.call("remove guard")?;
        let mut state = self.node.state();
        if let Some(rest) = state
            .firewalls
            .remove(&self.vmid)
            .as_deref()
            .and_then(without_guard)
        {
            state.firewalls.insert(self.vmid, rest);
        }
        Ok(())
    }
}
