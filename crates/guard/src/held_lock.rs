//! What can be read and changed while a container's lock is held.

use anyhow::Result;

use agentguard_plan::judge::facts::{Container, Node};

use crate::node::container::lxc::Init;
use crate::permit::{LockedContainer, Permit};
use crate::{apply, gather};

/// A container's lock, together with the node on which it is held.
///
/// The lock supplies the facts, and accepts only a permit that was derived from them. A permit
/// from another implementation has a different type, so it cannot be applied to the real node.
pub trait HeldLock: Sized {
    /// Returns the container's init process if it is running.
    fn init(&self) -> Option<Init>;
    fn gather_node(&self) -> Result<Node>;
    fn gather_container(&self) -> Result<Container>;
    /// See [`apply::enforce`].
    fn enforce(permit: &Permit<Self>) -> Result<()>;
    /// See [`apply::write_firewall`].
    fn write_firewall(permit: &Permit<Self>) -> Result<()>;
    /// See [`apply::remove_rules`].
    fn remove_rules(&self) -> Result<()>;
    /// See [`apply::remove_guard`].
    fn remove_guard(&self) -> Result<()>;
}

impl HeldLock for LockedContainer {
    fn init(&self) -> Option<Init> {
        self.init
    }

    fn gather_node(&self) -> Result<Node> {
        gather::node()
    }

    fn gather_container(&self) -> Result<Container> {
        gather::container(self.lock.vmid)
    }

    fn enforce(permit: &Permit) -> Result<()> {
        apply::enforce(permit)
    }

    fn write_firewall(permit: &Permit) -> Result<()> {
        apply::write_firewall(permit)
    }

    fn remove_rules(&self) -> Result<()> {
        apply::remove_rules(self)
    }

    fn remove_guard(&self) -> Result<()> {
        apply::remove_guard(self)
    }
}
