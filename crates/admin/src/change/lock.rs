//! What a command needs before it calls `pct`.

use anyhow::{Result, bail};

use agentguard_guard::chain;
use agentguard_guard::node::container::lock::CommandLock;
use agentguard_guard::node::proxmox::pmxcfs::require_quorum;
use agentguard_plan::judge::facts::Container;
use agentguard_pve::id::Vmid;

/// Waits until no other command is at work on the container.
///
/// A chained hookscript does not wait: it runs inside a start or a stop, which that command may be waiting for.
pub fn take_turn(vmid: Vmid) -> Result<Option<CommandLock>> {
    if chain::waiting_phase(vmid).is_some() {
        Ok(None)
    } else {
        CommandLock::take(vmid).map(Some)
    }
}

pub fn require_changeable(container: &Container) -> Result<()> {
    let vmid = container.vmid;
    if let Some(lock) = container.config.current.get("lock") {
        bail!(
            "CT {vmid} is locked ({lock}); wait for that task, or if none is running: pct unlock {vmid}"
        );
    }
    require_quorum()
}
