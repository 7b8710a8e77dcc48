//! The two per-container locks.

use std::time::Duration;

use anyhow::{Context, Result};

use agentguard_pve::id::Vmid;

use crate::state::{Lock, LockGuard};

/// How long to wait for a lock. This is longer than a start can hold one, even with a slow
/// snapshot.
const LOCK_TIMEOUT: Duration = Duration::from_secs(150);

fn busy_message(vmid: Vmid) -> String {
    format!(
        "another agentguard process is still busy with CT {vmid}; try again when it has finished"
    )
}

/// The lock that is held from reading a container's facts until its plan is applied.
///
/// The hooks take this lock while Proxmox holds the container's config lock, so never call `pct`
/// while holding it.
pub struct ContainerLock {
    pub vmid: Vmid,
    _lock: LockGuard,
}

impl ContainerLock {
    /// Takes the lock, or returns `None` if it does not become free within `limit`.
    pub fn within(vmid: Vmid, limit: Duration) -> Result<Option<Self>> {
        Ok(Lock::Container(vmid)
            .take(limit)?
            .map(|lock| Self { vmid, _lock: lock }))
    }

    pub fn take(vmid: Vmid) -> Result<Self> {
        Self::within(vmid, LOCK_TIMEOUT)?.with_context(|| busy_message(vmid))
    }
}

/// The lock that a command holds across all of its `pct` calls, which serializes such commands.
///
/// It is taken before the [`ContainerLock`], and never by a hook or the service.
#[must_use]
pub struct CommandLock {
    _lock: LockGuard,
}

impl CommandLock {
    /// Takes the lock without waiting, or returns `None` if another command holds it.
    pub fn try_take(vmid: Vmid) -> Result<Option<Self>> {
        Ok(Lock::Command(vmid)
            .take(Duration::ZERO)?
            .map(|lock| Self { _lock: lock }))
    }

    pub fn take(vmid: Vmid) -> Result<Self> {
        Self::within(vmid, LOCK_TIMEOUT)
    }

    pub fn within(vmid: Vmid, limit: Duration) -> Result<Self> {
        Lock::Command(vmid)
            .take(limit)?
            .map(|lock| Self { _lock: lock })
            .with_context(|| busy_message(vmid))
    }
}
