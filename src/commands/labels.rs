//! Keeps the block in a container's Notes up to date.

use std::time::Duration;

use anyhow::{Context, Result};

use super::{Steps, require_changeable};
use crate::guard::assess::Assessment;
use crate::guard::gather::{Container, Node};
use crate::guard::reconcile::spoils_plan;
use crate::node::filter::records;
use crate::node::proxmox::pct;
use crate::pve::id::Vmid;
use crate::render::labels;
use crate::sys::files::{Lock, private_dir};

/// The Notes as they should be, if they are not.
fn wanted(node: &Node, container: &Container) -> Result<Option<String>> {
    let assessment = Assessment::of_network(node, container, &container.config.current)?;
    if container.is_guarded() && assessment.findings.iter().any(spoils_plan) {
        return Ok(None);
    }
    let bytes = &container.config.current.notes;
    let new =
        labels::notes(&String::from_utf8_lossy(bytes), container.is_guarded().then_some(&assessment.network));
    anyhow::ensure!(
        new.is_none() || str::from_utf8(bytes).is_ok(),
        "they are not UTF-8, so pct would garble them"
    );
    Ok(new)
}

/// Notes without our block are left alone until a command adds it.
pub fn has_stale_block(node: &Node, container: &Container) -> bool {
    labels::has_block(&String::from_utf8_lossy(&container.config.current.notes))
        && require_changeable(container).is_ok()
        && matches!(wanted(node, container), Ok(Some(_)))
}

pub fn refresh_notes(vmid: Vmid) -> Result<()> {
    // Not the container's own lock: `pct` may wait for a start that waits for that one.
    let lock = private_dir(records::RUN)?.join("notes.lock");
    let _lock = Lock::take(&lock, Duration::from_secs(60))?.context("another agentguard is at it")?;
    let container = Container::gather(vmid)?;
    let Some(notes) = wanted(&Node::gather()?, &container)? else { return Ok(()) };
    require_changeable(&container)?;
    pct::set(vmid, &[("description".into(), Some(notes).filter(|notes| !notes.is_empty()))])
}

/// The last step of a change.
pub fn update_notes(steps: &mut Steps, vmid: Vmid) -> Result<()> {
    let is_stale = !matches!(wanted(&Node::gather()?, &Container::gather(vmid)?), Ok(None));
    if is_stale || (steps.dry_run && !steps.done.is_empty()) {
        let fix = format!("they only inform; `agentguard enable {vmid}` tries again");
        steps.try_run("update its Notes", &fix, || refresh_notes(vmid));
    }
    Ok(())
}
