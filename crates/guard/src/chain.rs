//! Runs the chained hookscript: the one that a container had before it was guarded.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use agentguard_plan::judge::identity::Identity;
use agentguard_pve::id::Vmid;
use agentguard_sys::{process, run};

use crate::gather;
use crate::node::filter::records;
use crate::node::proxmox::{pmxcfs, policy_store};

/// The environment variable passed to the chained script. Its value is `VMID PHASE PID START-TIME`
/// of the calling hook.
const CHAINED_ENV_VAR: &str = "AGENTGUARD_CHAINED";

/// Returns the phase of this container's hook if that hook is waiting for this process, which its
/// chained script started.
///
/// Every process that the script starts inherits the variable and may outlive the hook, so this
/// also checks that the hook is still running.
pub fn waiting_phase(vmid: Vmid) -> Option<String> {
    let value = std::env::var(CHAINED_ENV_VAR).ok()?;
    let [hook_vmid, phase, pid, started] = value.split(' ').collect::<Vec<_>>()[..] else {
        return None;
    };
    let is_waiting = hook_vmid == vmid.to_string()
        && process::start_time(pid.parse().ok()?)? == started.parse::<u64>().ok()?;
    is_waiting.then(|| phase.into())
}

/// Returns the chained script from the policy. Falls back to the last recorded one if the container
/// cannot be read, or if the policy is broken and names none.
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

/// Runs the container's chained hookscript, if it has one.
pub fn run(vmid: Vmid, phase: &str) -> Result<()> {
    let Some(chain) = script(vmid) else {
        return Ok(());
    };
    let path = pmxcfs::storages()?
        .snippet(&chain)
        .with_context(|| format!("the storage of {chain} does not exist"))?;
    let timeout = Duration::from_secs(if phase == "pre-stop" { 60 } else { 300 });
    let pid = std::process::id().try_into()?;
    let hook = format!(
        "{vmid} {phase} {pid} {}",
        process::start_time(pid).unwrap_or(0)
    );
    let status = run::pass_through(
        Command::new(path)
            .args([&vmid.to_string(), phase])
            .env(CHAINED_ENV_VAR, hook),
        timeout,
    )?;
    ensure!(
        status.success(),
        "the chained hookscript {chain} failed in {phase} ({status})"
    );
    Ok(())
}
