//! Persistent records of the containers that agentguard is creating, and of its templates.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use anyhow::Result;

use agentguard_guard::node::proxmox::pct::pct_into;
use agentguard_guard::state::{Location, Lock, LockGuard};
use agentguard_pve::id::Vmid;
use agentguard_sys::files::{self};
use agentguard_sys::transcript::Transcript;

use super::record::{CopyRecord, VERSION};

pub fn exists(vmid: Vmid) -> bool {
    Location::CopyRecord(vmid).exists()
}

/// Returns the record, or `None` if it is unreadable, has a newer version, or names another VMID.
pub fn read(vmid: Vmid) -> Option<CopyRecord> {
    let record: CopyRecord = Location::CopyRecord(vmid).read_or_report()?;
    (record.version <= VERSION && record.vmid == vmid).then_some(record)
}

pub fn all() -> Vec<CopyRecord> {
    Location::CopiesDir
        .entries()
        .filter_map(|name| Location::vmid_of_record(name.as_ref()))
        .filter_map(read)
        .collect()
}

/// What the holder of a copy's lock can do.
pub trait CopyClaim {
    fn vmid(&self) -> Vmid;
    fn save(&self, record: &CopyRecord) -> Result<()>;
    /// Deletes the record, which hands the container, if it exists, over to the admin.
    fn delete_record(&self) -> Result<()>;
    /// Runs `pct` on the copy. The command runs to completion even if agentguard is killed.
    fn pct(&self, command: &str, arguments: &[&str]) -> Result<()>;
}

/// An exclusive lock on a copy. Every process started for the copy inherits the lock, so it is
/// released only when the last of them exits.
pub struct CopyLock {
    pub vmid: Vmid,
    lock: LockGuard,
}

impl CopyLock {
    /// Takes the lock, or returns `None` if it does not become free within `limit`.
    pub fn within(vmid: Vmid, limit: Duration) -> Result<Option<Self>> {
        Ok(Lock::Copy(vmid)
            .take(limit)?
            .map(|lock| Self { vmid, lock }))
    }

    pub fn transcript(&self) -> Result<Transcript> {
        Transcript::at_end_of(self.lock.file())
    }
}

impl CopyClaim for CopyLock {
    fn vmid(&self) -> Vmid {
        self.vmid
    }

    fn save(&self, record: &CopyRecord) -> Result<()> {
        Location::CopyRecord(self.vmid).write(record)
    }

    fn delete_record(&self) -> Result<()> {
        Location::CopyRecord(self.vmid).remove()?;
        // Sync the deletion, because a record that reappeared after a crash would get the container
        // destroyed.
        Ok(fs::File::open(Location::CopiesDir.path())?.sync_all()?)
    }

    fn pct(&self, command: &str, arguments: &[&str]) -> Result<()> {
        pct_into(&self.transcript()?, command, self.vmid, arguments).map(drop)
    }
}

impl Drop for CopyLock {
    fn drop(&mut self) {
        if !exists(self.vmid) {
            let _ = files::remove(Lock::Copy(self.vmid).path());
        }
    }
}

/// Returns the tokens of unfinished copies whose creating process exited without removing them.
pub fn abandoned() -> BTreeSet<String> {
    let is_free =
        |record: &CopyRecord| matches!(CopyLock::within(record.vmid, Duration::ZERO), Ok(Some(_)));
    let left = all()
        .into_iter()
        .filter(|record| record.is_unfinished() && is_free(record));
    left.map(|record| record.token).collect()
}
