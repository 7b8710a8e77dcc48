//! Records of the rules loaded for each container, stored under `/run`.
//!
//! A record file exists for as long as its container must have rules. Even an unreadable record
//! means that the container must have rules.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use agentguard_plan::model::container_id::ContainerId;
use agentguard_plan::model::plan::NetworkPlan;
use agentguard_pve::id::Vmid;
use agentguard_sys::files::{self};

use crate::node::container::lxc::Init;
use crate::state::{Location, Lock, LockGuard};

/// The active rules of a container. Later versions may add fields, and must be able to read this
/// format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    /// `None` if version 0.1.0 wrote the record.
    pub id: Option<ContainerId>,
    pub plan: NetworkPlan,
    /// A digest of the container's rules in the kernel, taken just after the load.
    pub fingerprint: Option<u64>,
    /// A digest of the rendered script, which detects rules loaded by another release.
    #[serde(default)]
    pub text: u64,
    /// The init process, set after it has been checked.
    pub init: Option<Init>,
    /// The chained hookscript, kept so that the stop phases can run it even if the policy has
    /// become invalid.
    pub chain: Option<String>,
    /// The interface indexes of the container's veths at load time. A new veth needs its own chain.
    #[serde(default)]
    pub veths: Vec<u32>,
    /// The NICs that had a veth but no plan at the load, as in a quarantine. Their chains drop
    /// every frame.
    #[serde(default)]
    pub unplanned_nics: Vec<u8>,
}

impl Record {
    pub fn is_running(&self) -> bool {
        self.init.is_some_and(Init::is_alive)
    }
}

/// Error context which means that the rules were loaded, but their record could not be written.
#[derive(Debug, thiserror::Error)]
#[error("cannot record the rules")]
pub struct NotRecorded;

/// The lock that keeps the kernel's rules and their records consistent.
///
/// It is taken after a container's lock. While it is held, nothing that can hang is run, except
/// `nft`.
pub struct RulesetLock(#[expect(dead_code, reason = "held for its lock")] LockGuard);

impl RulesetLock {
    pub fn within(limit: Duration) -> Result<Self> {
        let lock = Lock::Ruleset.take(limit)?;
        lock.map(Self).context(
            "another agentguard process is still changing the rules; see `ps aux | grep nft`",
        )
    }

    pub fn take() -> Result<Self> {
        Self::within(Duration::from_secs(60))
    }

    /// Writes `value` as JSON. If `/run` is too full for a new file, the old file is overwritten in
    /// place. If that fails too, the file is truncated, because its old content would restore the
    /// old rules.
    pub fn write(&self, location: Location, value: &impl Serialize) -> Result<()> {
        let path = &location.path();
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
        self.write(Location::Record(record.plan.vmid), record)
    }

    pub fn remove_record(&self, vmid: Vmid) -> Result<()> {
        Location::Record(vmid).remove()
    }
}

/// Returns true if the container must have rules. Check this, not [`readable`], before allowing any
/// traffic.
pub fn exists(vmid: Vmid) -> bool {
    Location::Record(vmid).exists()
}

pub fn readable(vmid: Vmid) -> Option<Record> {
    Location::Record(vmid).read_or_report()
}

pub fn is_damaged(vmid: Vmid) -> bool {
    readable(vmid).is_none() && exists(vmid)
}

/// Returns the record of a container that was checked at its start and is still running.
pub fn running(vmid: Vmid) -> Option<Record> {
    readable(vmid).filter(Record::is_running)
}

/// Returns true if `pre-start` has just run, which means that output goes to a task log.
pub fn is_starting(vmid: Vmid) -> bool {
    readable(vmid).is_some_and(|record| record.init.is_none())
}

/// Returns the containers that have a record, readable or not.
pub fn recorded() -> BTreeSet<Vmid> {
    Location::RuntimeDir
        .entries()
        .filter_map(|name| Location::vmid_of_record(name.as_ref()))
        .collect()
}

/// Returns the interface indexes of the veths that were set down because their rules could not be
/// restored.
pub fn unplugged() -> Vec<u32> {
    Location::Unplugged.read_or_report().unwrap_or_default()
}

pub fn set_unplugged(veths: &[u32]) -> Result<()> {
    Location::Unplugged.write(&veths)
}
