//! The block in a container's Notes. Only `enable` and `create` add it. Other commands keep it up where it is.

pub mod render;

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use agentguard_guard::gather;
use agentguard_guard::node::paths::RUN;
use agentguard_guard::node::proxmox::pct;
use agentguard_plan::judge::assess::Assessment;
use agentguard_plan::judge::facts::{Container, Node};
use agentguard_pve::id::Vmid;
use agentguard_sys::files::{Lock, private_dir};

use crate::change::lock::require_changeable;
use crate::change::steps::Steps;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Missing {
    Add,
    Leave,
}

pub fn has_block(container: &Container) -> bool {
    render::has_block(&String::from_utf8_lossy(&container.config.current.notes))
}

/// The Notes as they should be, if they are not.
fn wanted(node: &Node, container: &Container, missing: Missing) -> Result<Option<String>> {
    if missing == Missing::Leave && !has_block(container) {
        return Ok(None);
    }
    let assessment = Assessment::of_network(node, container, &container.config.current);
    let plan = if !container.is_guarded() {
        None
    } else if !assessment.is_spoiled() || container.is_quarantined {
        Some(&assessment.network)
    } else if let Some(rules) = &container.in_force {
        Some(&rules.plan)
    } else {
        return Ok(None);
    };
    let bytes = &container.config.current.notes;
    let new = render::notes(&String::from_utf8_lossy(bytes), plan);
    ensure!(
        new.is_none() || str::from_utf8(bytes).is_ok(),
        "they are not UTF-8, so pct would garble them"
    );
    Ok(new)
}

pub fn has_stale_block(node: &Node, container: &Container) -> bool {
    matches!(wanted(node, container, Missing::Leave), Ok(Some(_)))
        && require_changeable(container).is_ok()
}

/// This is not the container's own lock, because `pct` may wait for a start that waits for that one.
fn lock_notes() -> Result<Lock> {
    let lock = private_dir(RUN)?.join("notes.lock");
    Lock::take(&lock, Duration::from_secs(60))?.context("another agentguard is writing Notes")
}

pub fn remove_line_from_notes(vmid: Vmid, unwanted: &str) -> Result<()> {
    let _lock = lock_notes()?;
    let notes = String::from_utf8(gather::container(vmid)?.config.current.notes)?;
    let rest: String = notes
        .split_inclusive('\n')
        .filter(|line| line.trim() != unwanted)
        .collect();
    let rest = rest.trim_start_matches('\n');
    pct::set(
        vmid,
        &[(
            "description".into(),
            (!rest.is_empty()).then(|| rest.into()),
        )],
    )
}

fn write(vmid: Vmid, missing: Missing) -> Result<()> {
    let _lock = lock_notes()?;
    let container = gather::container(vmid)?;
    let Some(notes) = wanted(&gather::node()?, &container, missing)? else {
        return Ok(());
    };
    require_changeable(&container)?;
    pct::set(
        vmid,
        &[(
            "description".into(),
            Some(notes).filter(|notes| !notes.is_empty()),
        )],
    )
}

/// For the service.
pub fn refresh_notes(vmid: Vmid) -> Result<()> {
    write(vmid, Missing::Leave)
}

fn notes_step(steps: &mut Steps, vmid: Vmid, missing: Missing) {
    let is_needed = || {
        let container = gather::container(vmid)?;
        if missing == Missing::Leave && !has_block(&container) {
            return Ok(false);
        }
        let would_change = steps.dry_run && !steps.done.is_empty();
        anyhow::Ok(would_change || wanted(&gather::node()?, &container, missing)?.is_some())
    };
    if is_needed().unwrap_or(true) {
        let fix = format!("they only inform; `agentguard enable {vmid}` tries again");
        steps.try_run("update its Notes", &fix, || write(vmid, missing));
    }
}

/// The last step of a change. Never call it under the container's lock.
pub fn update_notes(steps: &mut Steps, vmid: Vmid) {
    notes_step(steps, vmid, Missing::Leave);
}

pub fn add_to_notes(steps: &mut Steps, vmid: Vmid) {
    notes_step(steps, vmid, Missing::Add);
}
