//! Stores each container's denied targets next to its log, so that `pending` need not read the log.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};

use agentguard_plan::model::container_id::ContainerId;
use agentguard_plan::model::pending::DenialLedger;

use crate::state::{Location, Lock, LockGuard};

const LOCK_TIMEOUT: Duration = Duration::from_secs(10);

/// Returns the container's ledger. That of an earlier container with the same VMID is ignored.
pub fn read(id: ContainerId) -> Option<DenialLedger> {
    Location::DenialLedger(id.vmid)
        .read_or_report()
        .filter(|ledger: &DenialLedger| ledger.id == id)
}

/// Changes the container's ledger.
pub fn update(id: ContainerId, change: impl FnOnce(&mut DenialLedger)) -> Result<()> {
    Location::LogDir.create_dir()?;
    let lock = Lock::Journal
        .take(LOCK_TIMEOUT)?
        .context("another agentguard process is still writing the log")?;
    update_locked(&lock, id, change)
}

/// Like [`update`], for a caller that holds the journal's lock.
pub(super) fn update_locked(
    _: &LockGuard,
    id: ContainerId,
    change: impl FnOnce(&mut DenialLedger),
) -> Result<()> {
    let old = read(id).unwrap_or_else(|| DenialLedger::new(id));
    let mut new = old.clone();
    change(&mut new);
    if new == old {
        return Ok(());
    }
    // Like the log, the file is not synced, because a guest decides how often it is written.
    let path = Location::DenialLedger(id.vmid).path();
    let temporary = path.with_extension("pending.tmp");
    fs::write(&temporary, serde_json::to_vec(&new)?)
        .and_then(|()| fs::rename(&temporary, &path))
        .with_context(|| format!("cannot write {}", path.display()))
}
