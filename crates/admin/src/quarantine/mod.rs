//! The `quarantine` and `release` commands.
//!
//! A quarantine is recorded in the mark in `VMID.fw`, which moves with the container. Writing the
//! mark requires quorum, so a flag on this node is set immediately and records the quarantine until
//! the mark is written.

pub mod freeze;
pub mod freezer;

use anyhow::{Result, bail};
use serde::Serialize;
use time::OffsetDateTime;

use agentguard_guard::held_lock::HeldLock;
use agentguard_guard::node::filter::records::NotRecorded;
use agentguard_guard::permit::Facts;
use agentguard_plan::command;
use agentguard_plan::judge::assess::invalidates_plan;
use agentguard_plan::judge::facts::Container;
use agentguard_plan::judge::identity::known_ids;
use agentguard_plan::judge::snapshots::{QUARANTINE, unused_name};
use agentguard_plan::model::event::EventKind;
use agentguard_plan::model::fix::Fix;
use agentguard_pve::id::Vmid;

use crate::change::steps::Steps;
use crate::change::summary::Summary;
use crate::labels::update_notes;
use crate::platform::Platform;
use crate::snapshots;

fn set_flag(platform: &impl Platform, container: &Container) -> Result<()> {
    platform.set_quarantine_flag(container.vmid, known_ids(container).first().copied())
}

/// Treats `NotRecorded` as success, because loaded rules block the traffic even if their record
/// could not be saved.
fn ignore_not_recorded(outcome: Result<()>) -> Result<()> {
    outcome.or_else(|error| {
        if error.is::<NotRecorded>() {
            Ok(())
        } else {
            Err(error)
        }
    })
}

/// Blocks the container's traffic without waiting for its lock. Errors are ignored, because each
/// step is repeated under the lock.
pub fn block_immediately(platform: &impl Platform, container: &Container) {
    let vmid = container.vmid;
    let _ = set_flag(platform, container);
    let _ = platform.cut_off(vmid);
}

/// Blocks the container's traffic and records the quarantine. The inner result is that of writing
/// the mark.
fn block_and_record(platform: &impl Platform, container: &Container) -> Result<Result<()>> {
    let vmid = container.vmid;
    block_immediately(platform, container);

    let locked = platform.lock_container(vmid)?;
    let facts = Facts::gather(&locked)?.with_quarantine(true);
    let flagged_ids = [known_ids(container), known_ids(facts.container())].concat();
    if !facts.container().is_guarded() {
        platform.clear_quarantine_flag(vmid, &flagged_ids)?;
        locked.remove_rules()?;
        bail!("the guard of CT {vmid} was removed meanwhile; first run: agentguard enable {vmid}");
    }
    let flagged = set_flag(platform, facts.container());
    let (_, permit) = facts.judge_change(&[]);
    ignore_not_recorded(HeldLock::enforce(&permit))?;
    let marked = HeldLock::write_firewall(&permit);
    // The flag stays, under the id that the container has now. A later container with this VMID
    // would inherit a flag without an id.
    if marked.is_ok() && known_ids(container).is_empty() {
        let _ = platform.set_quarantine_flag(vmid, Some(permit.identity().id));
        platform.clear_quarantine_flag(vmid, &[])?;
    }
    platform.log(vmid, EventKind::Quarantine, "quarantined");
    // If neither the flag nor the mark was written, the next start would have network access, so
    // fail.
    if flagged.is_err() {
        marked.map(Ok)
    } else {
        Ok(marked)
    }
}

/// The result of `quarantine`.
#[derive(Serialize)]
pub struct QuarantineResult {
    #[serde(skip)]
    pub vmid: Vmid,
    pub snapshot: Option<String>,
}

impl Summary for QuarantineResult {
    fn summary(&self) -> String {
        let vmid = self.vmid;
        format!("CT {vmid} is quarantined until `agentguard release {vmid}`")
    }
}

/// Blocks all of the container's traffic, freezes it, and takes a snapshot for later analysis.
pub fn quarantine(steps: &mut Steps<impl Platform>, vmid: Vmid) -> Result<QuarantineResult> {
    let platform = steps.platform;
    let container = platform.guarded_container(vmid)?;
    let marked = steps.run("block all of the container's traffic", || {
        block_and_record(platform, &container)
    })?;
    let again = || {
        Fix::run(
            "the container's traffic is blocked regardless; to try again",
            command!["agentguard", "quarantine", vmid],
        )
    };
    if platform.is_running(vmid) {
        steps.try_run("freeze the container", again(), || {
            platform.freeze_if_quarantined(vmid)
        });
    }
    steps.try_run(
        "record the quarantine for the whole cluster",
        again(),
        || marked.unwrap_or(Ok(())),
    );
    let mut snapshot = None;
    if !container.is_template() {
        let name = unused_name(QUARANTINE, &container.config, OffsetDateTime::now_utc());
        let take = || snapshots::create(platform, vmid, &name, "quarantined for later study");
        let before = steps.done.len();
        steps.try_run(format!("take snapshot {name}"), again(), take);
        if steps.done.len() > before {
            snapshot = Some(name);
        }
    }
    update_notes(steps, vmid);
    Ok(QuarantineResult { vmid, snapshot })
}

/// Whether `release` ended a quarantine.
pub enum ReleaseOutcome {
    NotQuarantined,
    Refused,
    Released,
}

/// The result of `release`.
#[derive(Serialize)]
pub struct ReleaseResult {
    #[serde(skip)]
    pub vmid: Vmid,
    #[serde(skip)]
    pub outcome: ReleaseOutcome,
}

impl Summary for ReleaseResult {
    fn summary(&self) -> String {
        let vmid = self.vmid;
        match self.outcome {
            ReleaseOutcome::NotQuarantined => format!("CT {vmid} is not quarantined"),
            ReleaseOutcome::Refused => format!("CT {vmid} stays quarantined"),
            ReleaseOutcome::Released => {
                format!("CT {vmid} is released; the snapshot of its quarantine stays")
            }
        }
    }
}

/// Ends a quarantine: thaws the container and restores its network access.
pub fn release(steps: &mut Steps<impl Platform>, vmid: Vmid) -> Result<ReleaseResult> {
    let platform = steps.platform;
    platform.guarded_container(vmid)?;
    let locked = platform.lock_container(vmid)?;
    let facts = Facts::gather(&locked)?;
    if !facts.container().is_quarantined {
        return Ok(ReleaseResult {
            vmid,
            outcome: ReleaseOutcome::NotQuarantined,
        });
    }
    platform.require_quorum()?;
    let facts = facts.with_quarantine(false);
    let (findings, permit) = facts.judge_change(&[]);
    if steps.refused_by(findings.into_iter().filter(invalidates_plan)) {
        return Ok(ReleaseResult {
            vmid,
            outcome: ReleaseOutcome::Refused,
        });
    }
    // Thaw first, so that a failure leaves the container quarantined and the command can be
    // repeated.
    if let Some(init) = locked.init() {
        steps.run("thaw the container", || platform.thaw(vmid, init))?;
    }
    steps.run("restore the container's network access", || {
        HeldLock::write_firewall(&permit)?;
        platform.clear_quarantine_flag(vmid, &known_ids(facts.container()))?;
        platform.log(vmid, EventKind::Quarantine, "released");
        HeldLock::enforce(&permit)
    })?;
    drop(locked);
    update_notes(steps, vmid);
    Ok(ReleaseResult {
        vmid,
        outcome: ReleaseOutcome::Released,
    })
}
