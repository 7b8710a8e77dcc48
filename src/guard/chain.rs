//! The hookscript that a container had before the guard.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::node::filter::records;
use crate::node::proxmox::pmxcfs;
use crate::pve::id::Vmid;
use crate::sys::run;

/// Holds the VMID for which a chained hookscript runs.
const CHAINED: &str = "AGENTGUARD_CHAINED";

/// Whether this container's own chained hookscript has called us, which would loop.
/// It may also start other containers, and their hooks inherit its environment.
pub fn is_caller(vmid: Vmid) -> bool {
    std::env::var(CHAINED).is_ok_and(|chained| chained == vmid.to_string())
}

/// Runs the admin's earlier hookscript, if the container has one.
pub fn run(vmid: Vmid, phase: &str) -> Result<()> {
    let policy = pmxcfs::policy();
    let last_good = || records::applied(vmid).filter(|_| !policy.errors(vmid).is_empty())?.chain;
    let Some(chain) = policy.effective(vmid).chain.or_else(last_good) else { return Ok(()) };
    let path = pmxcfs::storages()?
        .snippet(&chain)
        .with_context(|| format!("the storage of {chain} does not exist"))?;
    let patience = Duration::from_secs(if phase == "pre-stop" { 60 } else { 300 });
    let id = vmid.to_string();
    let status = run::pass_through(Command::new(path).args([&id, phase]).env(CHAINED, &id), patience)?;
    ensure!(status.success(), "the chained hookscript {chain} failed in {phase} ({status})");
    Ok(())
}
