//! The lock and the checks that a command needs before it calls `pct`.

use anyhow::{Result, bail};

use agentguard_guard::chain;
use agentguard_guard::node::container::lock::CommandLock;
use agentguard_plan::judge::facts::Container;
use agentguard_pve::id::Vmid;

use crate::platform::FactSource;

/// Takes the container's command lock, waiting until no other command holds it.
///
/// Returns `None` without waiting when called from a chained hookscript. That runs inside a start
/// or stop, which the lock's holder may be waiting for.
pub(crate) fn take_command_lock(vmid: Vmid) -> Result<Option<CommandLock>> {
    if chain::waiting_phase(vmid).is_some() {
        Ok(None)
    } else {
        CommandLock::take(vmid).map(Some)
    }
}

/// Fails if the container's config is locked or the cluster has no quorum.
pub fn require_changeable(platform: &impl FactSource, container: &Container) -> Result<()> {
    let vmid = container.vmid;
    if let Some(lock) = container.config.current.get("lock") {
        bail!(
            "CT {vmid} is locked ({lock}); wait for that task, or if none is running: pct unlock {vmid}"
        );
    }
    platform.require_quorum()
}
