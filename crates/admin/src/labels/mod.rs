//! Maintains agentguard's block in a container's Notes. Only `enable` and `create` add the block.
//! Other commands update it if it exists.

pub mod render;

use anyhow::{Result, ensure};

use agentguard_plan::judge::assess::Assessment;
use agentguard_plan::judge::facts::{Container, Node};
use agentguard_pve::id::Vmid;

use crate::change::lock::require_changeable;
use crate::change::steps::Steps;
use crate::platform::{LocalNode, Platform};

/// What to do if the Notes have no block.
#[derive(Clone, Copy, PartialEq, Eq)]
enum IfMissing {
    Add,
    Leave,
}

/// Returns whether the container's Notes contain agentguard's block.
pub fn has_block(container: &Container) -> bool {
    render::has_block(&String::from_utf8_lossy(&container.config.current.notes))
}

/// Returns the updated Notes, or `None` if no update is needed.
fn updated_notes(node: &Node, container: &Container, missing: IfMissing) -> Result<Option<String>> {
    if missing == IfMissing::Leave && !has_block(container) {
        return Ok(None);
    }
    let assessment = Assessment::of_network(node, container, &container.config.current);
    let plan = if !container.is_guarded() {
        None
    } else if !assessment.is_untrusted() || container.is_quarantined {
        Some(&assessment.network)
    } else if let Some(rules) = &container.active_rules {
        Some(&rules.plan)
    } else {
        return Ok(None);
    };
    let bytes = &container.config.current.notes;
    let new = render::notes(&String::from_utf8_lossy(bytes), plan);
    ensure!(
        new.is_none() || str::from_utf8(bytes).is_ok(),
        "the Notes are not UTF-8, so pct would garble them"
    );
    Ok(new)
}

/// Returns whether the block is out of date and can be updated now.
pub fn has_stale_block(node: &Node, container: &Container) -> bool {
    matches!(
        updated_notes(node, container, IfMissing::Leave),
        Ok(Some(_))
    ) && require_changeable(&LocalNode, container).is_ok()
}

pub fn remove_line_from_notes(platform: &impl Platform, vmid: Vmid, unwanted: &str) -> Result<()> {
    let _lock = platform.lock_notes()?;
    let notes = String::from_utf8(platform.container(vmid)?.config.current.notes)?;
    let rest: String = notes
        .split_inclusive('\n')
        .filter(|line| line.trim() != unwanted)
        .collect();
    let rest = rest.trim_start_matches('\n');
    platform.set_config(
        vmid,
        &[(
            "description".into(),
            (!rest.is_empty()).then(|| rest.into()),
        )],
    )
}

fn write(platform: &impl Platform, vmid: Vmid, missing: IfMissing) -> Result<()> {
    let _lock = platform.lock_notes()?;
    let container = platform.container(vmid)?;
    let Some(notes) = updated_notes(&platform.node()?, &container, missing)? else {
        return Ok(());
    };
    require_changeable(platform, &container)?;
    platform.set_config(
        vmid,
        &[(
            "description".into(),
            Some(notes).filter(|notes| !notes.is_empty()),
        )],
    )
}

/// Updates an existing block without reporting a step. Used by the service.
pub fn refresh_notes(vmid: Vmid) -> Result<()> {
    write(&LocalNode, vmid, IfMissing::Leave)
}

fn notes_step(steps: &mut Steps<impl Platform>, vmid: Vmid, missing: IfMissing) {
    let platform = steps.platform;
    let is_needed = || {
        let container = platform.container(vmid)?;
        if missing == IfMissing::Leave && !has_block(&container) {
            return Ok(false);
        }
        let would_change = steps.dry_run && !steps.done.is_empty();
        anyhow::Ok(would_change || updated_notes(&platform.node()?, &container, missing)?.is_some())
    };
    if is_needed().unwrap_or(true) {
        let fix =
            format!("the Notes are informational only; `agentguard enable {vmid}` tries again");
        steps.try_run("update the container's Notes", &fix, || {
            write(platform, vmid, missing)
        });
    }
}

/// Updates an existing block as the last step of a change. Must not be called while holding the
/// container's lock.
pub fn update_notes(steps: &mut Steps<impl Platform>, vmid: Vmid) {
    notes_step(steps, vmid, IfMissing::Leave);
}

/// Like [`update_notes`], but adds the block if it is missing.
pub fn add_to_notes(steps: &mut Steps<impl Platform>, vmid: Vmid) {
    notes_step(steps, vmid, IfMissing::Add);
}
