//! Freezes a quarantined container. Proxmox thaws it at the end of every snapshot.

use anyhow::Result;

use crate::guard::gather;
use crate::node::container::lock::ContainerLock;
use crate::node::container::lxc::{self, Init};
use crate::pve::id::Vmid;

/// Under the lock, so that it never undoes a `release`.
pub fn freeze_if_quarantined(vmid: Vmid) -> Result<()> {
    if !gather::container(vmid)?.is_quarantined || !lxc::running().contains(&vmid) {
        return Ok(());
    }
    // This waits for a start that is under way, which a freeze would hold up for good.
    let Some(init) = Init::find(vmid)? else { return Ok(()) };
    let _lock = ContainerLock::take(vmid)?;
    if init.is_alive() && gather::container(vmid)?.is_quarantined {
        lxc::freeze(vmid, true)?;
    }
    Ok(())
}
