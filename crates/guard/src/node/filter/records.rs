//! The record, under `/run`, of the rules that each container was given.
//!
//! A record's file exists for as long as its container must have rules. One that cannot be read still says that.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fmt;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use agentguard_plan::model::container_id::ContainerId;
use agentguard_plan::model::plan::NetworkPlan;
use agentguard_pve::id::Vmid;
use agentguard_sys::files::{self, Lock, private_dir};

use crate::node::container::lxc::Init;
use crate::node::paths::{RUN, run_file};

const RECORD: &str = "json";

/// The rules that are in force for a container. A later version may add fields, and must read this one's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    /// None if 0.1.0 wrote it.
    pub id: Option<ContainerId>,
    pub plan: NetworkPlan,
    /// Its own part of the kernel's rules just after the load.
    pub fingerprint: Option<u64>,
    /// A digest of the rules' text, which tells those of another release.
    #[serde(default)]
    pub text: u64,
    /// Set once the real process has been checked.
    pub init: Option<Init>,
    /// The chained hookscript, for the stop phases of a policy that has broken since.
    pub chain: Option<String>,
    /// The interface indexes of its veths at the load. A new veth needs a chain of its own.
    #[serde(default)]
    pub veths: Vec<u32>,
    /// The NICs that had a veth but no plan at the load, as in a quarantine. Their chains drop every frame.
    #[serde(default)]
    pub unplanned_nics: Vec<u8>,
}

impl Record {
    pub fn runs(&self) -> bool {
        self.init.is_some_and(Init::is_alive)
    }
}

/// Marks an error after which the kernel has the rules all the same.
#[derive(Debug)]
pub struct NotRecorded;

impl fmt::Display for NotRecorded {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("cannot record the rules")
    }
}

/// The lock on the kernel's rules and on the records of them, so that the two agree.
///
/// It is taken after a container's own lock, and nothing that can hang is done under it but `nft`.
pub struct RulesetLock(#[expect(dead_code, reason = "held for its lock")] Lock);

impl RulesetLock {
    pub fn within(limit: Duration) -> Result<Self> {
        let lock = Lock::take(&private_dir(RUN)?.join("tables.lock"), limit)?;
        lock.map(Self)
            .context("another agentguard is still changing the rules; see `ps aux | grep nft`")
    }

    pub fn take() -> Result<Self> {
        Self::within(Duration::from_secs(60))
    }

    /// With `/run` full there is no room for a new file, but the old file's room can be used again.
    /// If even that fails the file is left empty, since its old content would bring back the old rules.
    pub fn write(&self, path: &Path, value: &impl Serialize) -> Result<()> {
        let mut content = serde_json::to_vec(value)?;
        let Err(error) = files::replace(path, &content) else {
            return Ok(());
        };
        let mut overwrite = || {
            let file = File::options()
                .write(true)
                .create(true)
                .truncate(false)
                .open(path)?;
            content.resize(content.len().max(file.metadata()?.len() as usize), b' ');
            file.write_all_at(&content, 0)
                .inspect_err(|_| drop(file.set_len(0)))
        };
        overwrite().map_err(|_| error.context(NotRecorded))
    }

    pub fn save(&self, record: &Record) -> Result<()> {
        self.write(&run_file(record.plan.vmid, RECORD), record)
    }

    pub fn forget(&self, vmid: Vmid) -> Result<()> {
        files::remove(run_file(vmid, RECORD))
    }
}

pub fn read<T: DeserializeOwned>(path: impl AsRef<Path>) -> Option<T> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

/// Whether the container must have rules. Ask this, not [`readable`], before anything is opened.
pub fn exists(vmid: Vmid) -> bool {
    run_file(vmid, RECORD).exists()
}

pub fn readable(vmid: Vmid) -> Option<Record> {
    read(run_file(vmid, RECORD))
}

pub fn is_damaged(vmid: Vmid) -> bool {
    readable(vmid).is_none() && exists(vmid)
}

/// The record of a container that was checked at its start and still runs.
pub fn running(vmid: Vmid) -> Option<Record> {
    readable(vmid).filter(Record::runs)
}

/// Whether `pre-start` has just run, so that a task log is listening.
pub fn is_starting(vmid: Vmid) -> bool {
    readable(vmid).is_some_and(|record| record.init.is_none())
}

/// Whose record a file in [`RUN`] is.
pub fn record_of(file: &OsStr) -> Option<Vmid> {
    file.to_str()?
        .strip_suffix(RECORD)?
        .strip_suffix('.')?
        .parse()
        .ok()
}

/// The containers that have a record, readable or not.
pub fn recorded() -> BTreeSet<Vmid> {
    let files = fs::read_dir(RUN).into_iter().flatten().flatten();
    files
        .filter_map(|file| record_of(&file.file_name()))
        .collect()
}

/// The interface indexes of veths that were taken down because their rules could not be put back.
pub fn unplugged() -> Vec<u32> {
    read(format!("{RUN}/unplugged")).unwrap_or_default()
}

pub fn set_unplugged(veths: &[u32]) -> Result<()> {
    files::replace(format!("{RUN}/unplugged"), &serde_json::to_vec(veths)?)
}
