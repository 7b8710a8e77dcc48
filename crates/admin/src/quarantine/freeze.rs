//! Freezes a quarantined container. Proxmox thaws it at the end of every snapshot.

use anyhow::Result;

use agentguard_guard::gather;
use agentguard_guard::node::container::lock::ContainerLock;
use agentguard_guard::node::container::lxc::{self, Init};
use agentguard_guard::node::log::journal;
use agentguard_plan::model::event::Kind;
use agentguard_pve::id::Vmid;

use super::freezer;

/// Under the lock, so that it never undoes a `release`.
pub fn freeze_if_quarantined(vmid: Vmid) -> Result<()> {
    if !gather::container(vmid)?.is_quarantined || !lxc::running().contains(&vmid) {
        return Ok(());
    }
    // This waits for a start that is under way, which a freeze would hold up for good.
    let Some(init) = Init::find(vmid)? else {
        return Ok(());
    };
    let _lock = ContainerLock::take(vmid)?;
    if init.is_alive() && gather::container(vmid)?.is_quarantined {
        freezer::freeze(vmid, init)?;
    }
    Ok(())
}

/// `agentguard internal freeze`: the service has seen it thawed.
pub fn freeze_again(vmid: Vmid) -> Result<()> {
    let _lock = ContainerLock::take(vmid)?;
    let mut kept = freezer::kept_frozen().into_iter();
    let Some((_, init)) = kept.find(|(own, init)| *own == vmid && init.is_alive()) else {
        return Ok(());
    };
    if !gather::container(vmid)?.is_quarantined {
        return freezer::forget(vmid, init);
    }
    if !freezer::is_frozen(vmid)? {
        freezer::freeze(vmid, init)?;
        journal::record(
            vmid,
            Kind::Quarantine,
            "frozen again, after something had thawed it",
        );
    }
    Ok(())
}
