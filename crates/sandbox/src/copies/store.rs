//! The records of the containers that agentguard is making, and of its templates. They outlive a reboot.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;

use agentguard_guard::node::paths::LIB;
use agentguard_guard::node::proxmox::pct::pct_into;
use agentguard_pve::id::Vmid;
use agentguard_sys::files::{self, Lock, private_dir};
use agentguard_sys::transcript::Transcript;

use super::record::{CopyRecord, VERSION};

fn directory() -> PathBuf {
    format!("{LIB}/copies").into()
}

fn path(vmid: Vmid) -> PathBuf {
    directory().join(format!("{vmid}.json"))
}

/// The lock is not under `/run`, where removing the directory would make a live command look dead.
fn lock_path(vmid: Vmid) -> PathBuf {
    path(vmid).with_extension("lock")
}

pub fn exists(vmid: Vmid) -> bool {
    path(vmid).exists()
}

/// A record that cannot be read proves nothing.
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

/// The right to work on a copy. Each program that is started for the copy shares it, so it is free only when the
/// last of them has ended.
pub struct Claim {
    pub vmid: Vmid,
    lock: Lock,
}

impl Claim {
    /// None if someone held it all that time.
    pub fn within(vmid: Vmid, limit: Duration) -> Result<Option<Self>> {
        private_dir(directory())?;
        Ok(Lock::take(&lock_path(vmid), limit)?.map(|lock| Self { vmid, lock }))
    }

    pub fn save(&self, record: &CopyRecord) -> Result<()> {
        files::replace(path(self.vmid), &serde_json::to_vec(record)?)
    }

    /// From now on the container, if there is one, is the admin's.
    pub fn forget(&self) -> Result<()> {
        files::remove(path(self.vmid))?;
        // A record that came back after a crash would have the container destroyed.
        Ok(fs::File::open(directory())?.sync_all()?)
    }

    pub fn transcript(&self) -> Result<Transcript> {
        Transcript::at_end_of(&self.lock.0)
    }

    pub fn pct(&self, command: &str, arguments: &[&str]) -> Result<()> {
        pct_into(&self.transcript()?, command, self.vmid, arguments).map(drop)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if !exists(self.vmid) {
            let _ = files::remove(lock_path(self.vmid));
        }
    }
}

/// The tokens of the copies whose makers have ended without removing them.
pub fn abandoned() -> BTreeSet<String> {
    let is_free =
        |record: &CopyRecord| matches!(Claim::within(record.vmid, Duration::ZERO), Ok(Some(_)));
    let left = all()
        .into_iter()
        .filter(|record| record.is_unfinished() && is_free(record));
    left.map(|record| record.token).collect()
}
