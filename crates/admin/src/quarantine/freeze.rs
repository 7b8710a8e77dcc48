//! Freezes a quarantined container. Proxmox thaws it at the end of every snapshot.

use anyhow::Result;

use agentguard_guard::gather;
use agentguard_guard::node::container::lock::ContainerLock;
use agentguard_guard::node::container::lxc::{self, Init};
use agentguard_guard::node::log::journal;
use agentguard_plan::model::event::EventKind;
use agentguard_pve::id::Vmid;

use super::freezer;

/// Freezes the container if it is running and quarantined. Checks again under the container's lock,
/// so that it never undoes a `release`.
pub fn freeze_if_quarantined(vmid: Vmid) -> Result<()> {
    if !gather::container(vmid)?.is_quarantined || !lxc::running().contains(&vmid) {
        return Ok(());
    }
    // Wait for any start in progress, because a freeze would block that start forever.
    let Some(init) = Init::find(vmid)? else {
        return Ok(());
    };
    let _lock = ContainerLock::take(vmid)?;
    if init.is_alive() && gather::container(vmid)?.is_quarantined {
        freezer::freeze(vmid, init)?;
    }
    Ok(())
}

/// Implements `agentguard internal freeze`, which the service runs when it finds a quarantined
/// container thawed.
pub fn freeze_again(vmid: Vmid) -> Result<()> {
    let _lock = ContainerLock::take(vmid)?;
    let mut kept = freezer::kept_frozen().into_iter();
    let Some((_, init)) = kept.find(|(frozen_vmid, init)| *frozen_vmid == vmid && init.is_alive())
    else {
        return Ok(());
    };
    if !gather::container(vmid)?.is_quarantined {
        return freezer::clear_flag(vmid, init);
    }
    if !freezer::is_frozen(vmid)? {
        freezer::freeze(vmid, init)?;
        journal::record(
            vmid,
            EventKind::Quarantine,
            "frozen again, after something had thawed it",
        );
    }
    Ok(())
}
