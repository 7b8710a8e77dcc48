//! Passes the reasons for a refused start from the hook to the command that ran `pct`. The error
//! from `pct` itself gives only the hook's exit status.

use std::time::SystemTime;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use agentguard_plan::model::finding::{Finding, refusal_summary};
use agentguard_pve::id::Vmid;
use agentguard_sys::files;

use crate::node::paths::{RUN, run_file};

const EXTENSION: &str = "refusal";

#[derive(Serialize, Deserialize)]
struct StoredRefusal {
    time: SystemTime,
    summary: String,
}

/// Stores the refusals among these findings, replacing those of an earlier start.
pub fn store(vmid: Vmid, findings: &[Finding]) -> Result<()> {
    let refusal = StoredRefusal {
        time: SystemTime::now(),
        summary: refusal_summary(findings),
    };
    files::private_dir(RUN)?;
    files::replace(run_file(vmid, EXTENSION), &serde_json::to_vec(&refusal)?)
}

/// Removes the stored refusal, if there is one.
pub fn clear(vmid: Vmid) -> Result<()> {
    files::remove(run_file(vmid, EXTENSION))
}

/// Removes the stored refusal, and returns its summary unless it was stored before `start`.
pub fn take_since(vmid: Vmid, start: SystemTime) -> Option<String> {
    let bytes = files::read(run_file(vmid, EXTENSION)).ok()??;
    // A file that stays behind is harmless, because it predates every later start.
    let _ = clear(vmid);
    let refusal: StoredRefusal = serde_json::from_slice(&bytes).ok()?;
    (refusal.time >= start).then_some(refusal.summary)
}
