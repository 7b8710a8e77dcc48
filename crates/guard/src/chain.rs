//! The hookscript that a container had before the guard.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use agentguard_plan::judge::identity::Identity;
use agentguard_pve::id::Vmid;
use agentguard_sys::{process, run};

use crate::gather;
use crate::node::filter::records;
use crate::node::proxmox::{pmxcfs, policy_store};

/// For the chained script: `VMID PHASE PID START-TIME` of the hook that runs it.
const CHAINED: &str = "AGENTGUARD_CHAINED";

/// The phase in which a hook of this container is waiting for us, through its chained script.
///
/// Whatever that script starts inherits the variable, and may outlive the hook. So the hook must still run.
pub fn waiting_phase(vmid: Vmid) -> Option<String> {
    let value = std::env::var(CHAINED).ok()?;
    let [own, phase, pid, started] = value.split(' ').collect::<Vec<_>>()[..] else {
        return None;
    };
    let is_waiting = own == vmid.to_string()
        && process::start_time(pid.parse().ok()?)? == started.parse::<u64>().ok()?;
    is_waiting.then(|| phase.into())
}

fn script(vmid: Vmid) -> Option<String> {
    let last_good = || records::readable(vmid)?.chain;
    let Ok(container) = gather::container(vmid) else {
        return last_good();
    };
    let identity = Identity::of(&container, policy_store::policy().intact());
    if identity.errors.is_empty() {
        identity.policy.chain
    } else {
        identity.policy.chain.or_else(last_good)
    }
}

/// Runs the admin's earlier hookscript, if the container has one.
pub fn run(vmid: Vmid, phase: &str) -> Result<()> {
    let Some(chain) = script(vmid) else {
        return Ok(());
    };
    let path = pmxcfs::storages()?
        .snippet(&chain)
        .with_context(|| format!("the storage of {chain} does not exist"))?;
    let patience = Duration::from_secs(if phase == "pre-stop" { 60 } else { 300 });
    let pid = nix::unistd::getpid().as_raw();
    let hook = format!(
        "{vmid} {phase} {pid} {}",
        process::start_time(pid).unwrap_or(0)
    );
    let status = run::pass_through(
        Command::new(path)
            .args([&vmid.to_string(), phase])
            .env(CHAINED, hook),
        patience,
    )?;
    ensure!(
        status.success(),
        "the chained hookscript {chain} failed in {phase} ({status})"
    );
    Ok(())
}
