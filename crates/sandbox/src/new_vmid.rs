//! The VMID for a new container.

use anyhow::{Context, Result, bail};

use agentguard_guard::node::container::lock::CommandLock;
use agentguard_guard::node::proxmox::{cluster_lock, pmxcfs};
use agentguard_plan::judge::facts::Node;
use agentguard_pve::cluster::automatic_vmids;
use agentguard_pve::id::Vmid;
use agentguard_sys::files;

use crate::copies::store;

/// How often another node, or the web UI, may take the chosen VMID first.
pub const VMID_TRIES: usize = 5;

/// A free VMID, and the lock that keeps every other command on this node from taking it.
pub fn reserve_vmid(node: &Node, asked: Option<Vmid>) -> Result<(Vmid, CommandLock)> {
    cluster_lock::clear_all_abandoned();
    // The list is read under the lock: its last holder may just have made the container.
    let reserve = |vmid: Vmid| match CommandLock::if_free(vmid)? {
        Some(lock) if !pmxcfs::guests()?.contains_key(&vmid) && !store::exists(vmid) => {
            anyhow::Ok(Some((vmid, lock)))
        }
        _ => Ok(None),
    };
    if let Some(vmid) = asked {
        return reserve(vmid)?.with_context(|| {
            format!("the VMID {vmid} is in use; leave it out to get the next free one")
        });
    }
    let guests = pmxcfs::guests()?;
    let numbers = automatic_vmids(&files::read_text("/etc/pve/datacenter.cfg")?);
    for vmid in numbers.map_while(|number| Vmid::try_from(number).ok()) {
        // A section without an id would apply to it, and one with an id may be waiting for a restore.
        if !guests.contains_key(&vmid)
            && !node.policy.has_section(vmid)
            && let Some(reserved) = reserve(vmid)?
        {
            return Ok(reserved);
        }
    }
    bail!("no VMID is free; see `next-id` in /etc/pve/datacenter.cfg")
}

/// Whether `pct` failed because someone else took the VMID first.
pub fn was_taken(error: &anyhow::Error) -> bool {
    format!("{error:#}").contains("already exists")
}
