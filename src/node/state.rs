//! What agentguard remembers about a container on this node.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::files::{self, Lock, private_dir};
use super::lxc::Init;
use crate::model::plan::NetworkPlan;
use crate::pve::id::Vmid;

/// Gone after a reboot, like the rules that it describes.
pub const RUN: &str = "/run/agentguard";
pub const LIB: &str = "/var/lib/agentguard";
/// Longer than a start can hold it, a slow snapshot aside.
const LOCK_PATIENCE: Duration = Duration::from_secs(90);

/// The rules that are in force for a container. A later version may add fields, and must read this one's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Applied {
    pub plan: NetworkPlan,
    /// The kernel's state just after the load.
    pub fingerprint: Option<u64>,
    /// Set once the real process has been checked.
    pub init: Option<Init>,
    /// The chained hookscript, for the stop phases of a policy that has broken since.
    pub chain: Option<String>,
    /// The interface indexes of its veths at the load. A new veth needs a chain of its own.
    #[serde(default)]
    pub veths: Vec<u32>,
}

fn path(vmid: Vmid, extension: &str) -> PathBuf {
    PathBuf::from(format!("{RUN}/{vmid}.{extension}"))
}

/// Proof of holding a container's lock.
pub struct Held {
    pub vmid: Vmid,
    _lock: Lock,
}

impl Held {
    pub fn within(vmid: Vmid, limit: Duration) -> Result<Option<Self>> {
        private_dir(RUN)?;
        Ok(Lock::take(&path(vmid, "lock"), false, limit)?.map(|lock| Self { vmid, _lock: lock }))
    }

    pub fn take(vmid: Vmid) -> Result<Self> {
        Self::within(vmid, LOCK_PATIENCE)?.with_context(|| {
            format!("another agentguard is still busy with CT {vmid}; try again when it has finished")
        })
    }

    pub fn save(&self, applied: &Applied) -> Result<()> {
        files::replace(path(self.vmid, "json"), &serde_json::to_vec(applied)?)
    }

    pub fn forget(&self) -> Result<()> {
        files::remove(path(self.vmid, "json"))
    }
}

pub fn applied(vmid: Vmid) -> Option<Applied> {
    serde_json::from_slice(&fs::read(path(vmid, "json")).ok()?).ok()
}

/// The task id of the last rollback after which the container has already run.
pub fn spent_rollback(vmid: Vmid) -> Option<String> {
    fs::read_to_string(format!("{LIB}/{vmid}.rollback")).ok()
}

pub fn spend_rollback(vmid: Vmid, task: &str) -> Result<()> {
    files::replace(private_dir(LIB)?.join(format!("{vmid}.rollback")), task.as_bytes())
}

fn quarantine_flag(vmid: Vmid) -> PathBuf {
    PathBuf::from(format!("{LIB}/{vmid}.quarantine"))
}

pub fn is_flagged_for_quarantine(vmid: Vmid) -> bool {
    quarantine_flag(vmid).exists()
}

pub fn flag_quarantine(vmid: Vmid, on: bool) -> Result<()> {
    if on {
        private_dir(LIB).and_then(|_| files::replace(quarantine_flag(vmid), b""))
    } else {
        files::remove(quarantine_flag(vmid))
    }
}
