//! What agentguard remembers about a container on this node.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::model::plan::NetworkPlan;
use crate::node::container::lxc::Init;
use crate::pve::id::Vmid;
use crate::sys::files::{self, Lock, private_dir};

/// Gone after a reboot, like the rules that it describes.
pub const RUN: &str = "/run/agentguard";
pub const LIB: &str = "/var/lib/agentguard";
const RECORD: &str = "json";
/// Longer than a start can hold it, a slow snapshot aside.
const LOCK_PATIENCE: Duration = Duration::from_secs(90);

/// The rules that are in force for a container. A later version may add fields, and must read this one's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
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
}

impl Record {
    pub fn runs(&self) -> bool {
        self.init.is_some_and(Init::is_alive)
    }
}

pub fn path(vmid: Vmid, extension: &str) -> PathBuf {
    PathBuf::from(format!("{RUN}/{vmid}.{extension}"))
}

/// Proof of holding the lock on the kernel's rules and on the records of them, so that the two agree.
///
/// It is taken after a container's own lock, and nothing that can hang is done under it but `nft`.
pub struct RulesetLock(#[expect(dead_code, reason = "held for its lock")] Lock);

impl RulesetLock {
    pub fn within(limit: Duration) -> Result<Self> {
        let lock = Lock::take(&private_dir(RUN)?.join("tables.lock"), limit)?;
        lock.map(Self).context("another agentguard is still changing the rules; see `ps aux | grep nft`")
    }

    pub fn take() -> Result<Self> {
        Self::within(Duration::from_secs(60))
    }

    /// If it cannot be written the old one goes, or a repair would bring back the old rules.
    pub fn save(&self, applied: &Record) -> Result<()> {
        let path = path(applied.plan.vmid, RECORD);
        files::replace(&path, &serde_json::to_vec(applied)?).inspect_err(|_| drop(fs::remove_file(&path)))
    }

    pub fn forget(&self, vmid: Vmid) -> Result<()> {
        files::remove(path(vmid, RECORD))
    }
}

/// Proof of holding a container's lock.
pub struct ContainerLock {
    pub vmid: Vmid,
    _lock: Lock,
}

impl ContainerLock {
    pub fn within(vmid: Vmid, limit: Duration) -> Result<Option<Self>> {
        private_dir(RUN)?;
        Ok(Lock::take(&path(vmid, "lock"), limit)?.map(|lock| Self { vmid, _lock: lock }))
    }

    pub fn take(vmid: Vmid) -> Result<Self> {
        Self::within(vmid, LOCK_PATIENCE)?.with_context(|| {
            format!("another agentguard is still busy with CT {vmid}; try again when it has finished")
        })
    }

    /// Adds to the record of the rules what they do not say themselves.
    pub fn annotate(&self, init: Option<Init>, chain: Option<String>) -> Result<()> {
        let ruleset = RulesetLock::take()?;
        let old = applied(self.vmid).with_context(|| format!("its record in {RUN} is gone"))?;
        let new = Record { init, chain, ..old.clone() };
        if new == old { Ok(()) } else { ruleset.save(&new) }
    }
}

pub fn read<T: DeserializeOwned>(path: impl AsRef<Path>) -> Option<T> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

pub fn applied(vmid: Vmid) -> Option<Record> {
    read(path(vmid, RECORD))
}

/// The record of a container that was checked at its start and still runs.
pub fn running(vmid: Vmid) -> Option<Record> {
    applied(vmid).filter(Record::runs)
}

/// Whether `pre-start` has just run, so that a task log is listening.
pub fn is_starting(vmid: Vmid) -> bool {
    applied(vmid).is_some_and(|applied| applied.init.is_none())
}

/// Whose record a file in [`RUN`] is.
pub fn record_of(file: &OsStr) -> Option<Vmid> {
    file.to_str()?.strip_suffix(RECORD)?.strip_suffix('.')?.parse().ok()
}

/// The containers that have a record.
pub fn recorded() -> BTreeSet<Vmid> {
    fs::read_dir(RUN)
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|file| record_of(&file.file_name()))
        .collect()
}

/// The task id of the last rollback after which the container has already run.
pub fn spent_rollback(vmid: Vmid) -> Option<String> {
    fs::read_to_string(format!("{LIB}/{vmid}.rollback")).ok()
}

pub fn spend_rollback(vmid: Vmid, task: &str) -> Result<()> {
    files::replace(private_dir(LIB)?.join(format!("{vmid}.rollback")), task.as_bytes())
}

/// The first holds even with the disk full, and the second after a reboot.
fn quarantine_flags(vmid: Vmid) -> [(&'static str, String); 2] {
    [RUN, LIB].map(|directory| (directory, format!("{directory}/{vmid}.quarantine")))
}

pub fn is_flagged_for_quarantine(vmid: Vmid) -> bool {
    quarantine_flags(vmid).iter().any(|(_, flag)| Path::new(flag).exists())
}

pub fn flag_quarantine(vmid: Vmid, on: bool) -> Result<()> {
    let set = |(directory, flag)| {
        if on { private_dir(directory).and_then(|_| files::replace(flag, b"")) } else { files::remove(flag) }
    };
    quarantine_flags(vmid).map(set).into_iter().collect()
}

/// The interface indexes of veths that were taken down because their rules could not be put back.
pub fn unplugged() -> Vec<u32> {
    read(format!("{RUN}/unplugged")).unwrap_or_default()
}

pub fn set_unplugged(veths: &[u32]) -> Result<()> {
    files::replace(format!("{RUN}/unplugged"), &serde_json::to_vec(veths)?)
}
