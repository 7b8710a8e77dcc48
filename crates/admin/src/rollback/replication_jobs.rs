//! A container's replication jobs, and the lock that they share with migration.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;

use agentguard_pve::id::Vmid;
use agentguard_pve::replication::{self, ReplicationJob};
use agentguard_sys::files::{self, FileLock};

pub fn jobs(vmid: Vmid) -> Result<Vec<ReplicationJob>> {
    Ok(replication::jobs(
        vmid,
        &files::read_text("/etc/pve/replication.cfg")?,
    ))
}

/// Waits for a running replication or migration to release its lock, and returns false on timeout.
/// `pct rollback` and `pct delsnapshot` need that lock, and wait only 10 s for it.
pub fn await_idle(vmid: Vmid, limit: Duration) -> Result<bool> {
    let lock = PathBuf::from(format!("/var/lock/pve-manager/pve-migrate-{vmid}"));
    Ok(!lock.exists() || FileLock::take(&lock, limit)?.is_some())
}
