//! Access to the network namespaces of other processes.

use std::os::fd::AsFd;

use anyhow::Result;
use nix::sched::{CloneFlags, setns};

/// Moves the calling thread into a network namespace. The other threads of the process stay where
/// they are.
pub fn enter_network(namespace: impl AsFd) -> Result<()> {
    Ok(setns(namespace, CloneFlags::CLONE_NEWNET)?)
}
