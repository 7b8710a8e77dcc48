//! Persistent records of the containers that agentguard is creating, and of its templates.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;

use agentguard_guard::node::paths::LIB;
use agentguard_guard::node::proxmox::pct::pct_into;
use agentguard_pve::id::Vmid;
use agentguard_sys::files::{self, FileLock, private_dir};
use agentguard_sys::transcript::Transcript;

use super::record::{CopyRecord, VERSION};

fn directory() -> PathBuf {
    format!("{LIB}/copies").into()
}

fn path(vmid: Vmid) -> PathBuf {
    directory().join(format!("{vmid}.json"))
}

/// Returns the path of the copy's lock file. It is not under `/run`, where deleting the directory
/// would make a running command look dead.
fn lock_path(vmid: Vmid) -> PathBuf {
    path(vmid).with_extension("lock")
}

pub fn exists(vmid: Vmid) -> bool {
    path(vmid).exists()
}

/// Returns the record, or `None` if it is unreadable, has a newer version, or names another VMID.
pub fn read(vmid: Vmid) -> Option<CopyRecord> {
    let record: CopyRecord = serde_json::from_slice(&fs::read(path(vmid)).ok()?).ok()?;
    (record.version <= VERSION && record.vmid == vmid).then_some(record)
}

pub fn all() -> Vec<CopyRecord> {
    let vmid_of = |file: fs::DirEntry| {
        file.file_name()
            .to_str()?
            .strip_suffix(".json")?
            .parse()
            .ok()
    };
    fs::read_dir(directory())
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(vmid_of)
        .filter_map(read)
        .collect()
}

/// An exclusive lock on a copy. Every process started for the copy inherits the lock, so it is
/// released only when the last of them exits.
pub struct CopyLock {
    pub vmid: Vmid,
    lock: FileLock,
}

impl CopyLock {
    /// Takes the lock, or returns `None` if it does not become free within `limit`.
    pub fn within(vmid: Vmid, limit: Duration) -> Result<Option<Self>> {
        private_dir(directory())?;
        Ok(FileLock::take(&lock_path(vmid), limit)?.map(|lock| Self { vmid, lock }))
    }

    pub fn save(&self, record: &CopyRecord) -> Result<()> {
        files::replace(path(self.vmid), &serde_json::to_vec(record)?)
    }

    /// Deletes the record, which hands the container, if it exists, over to the admin.
    pub fn delete_record(&self) -> Result<()> {
        files::remove(path(self.vmid))?;
        // Sync the deletion, because a record that reappeared after a crash would get the container
        // destroyed.
        Ok(fs::File::open(directory())?.sync_all()?)
    }

    pub fn transcript(&self) -> Result<Transcript> {
        Transcript::at_end_of(&self.lock.0)
    }

    pub fn pct(&self, command: &str, arguments: &[&str]) -> Result<()> {
        pct_into(&self.transcript()?, command, self.vmid, arguments).map(drop)
    }
}

impl Drop for CopyLock {
    fn drop(&mut self) {
        if !exists(self.vmid) {
            let _ = files::remove(lock_path(self.vmid));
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
