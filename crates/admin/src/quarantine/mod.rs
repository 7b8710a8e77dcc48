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

use agentguard_guard::node::container::{lxc, quarantine_flag};
use agentguard_guard::node::filter::records::{self, NotRecorded};
use agentguard_guard::node::log::journal;
use agentguard_guard::node::proxmox::pmxcfs::require_quorum;
use agentguard_guard::permit::{Facts, LockedContainer};
use agentguard_guard::{apply, gather};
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
use crate::snapshots;
use freeze::freeze_if_quarantined;

fn set_flag(container: &Container) -> Result<()> {
    quarantine_flag::set(container.vmid, known_ids(container).first().copied())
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
pub fn block_immediately(container: &Container) {
    let vmid = container.vmid;
    let _ = set_flag(container);
    if records::running(vmid).is_some() || records::is_damaged(vmid) {
        let _ = apply::cut_off(vmid, true);
    }
}

/// Blocks the container's traffic and records the quarantine. The inner result is that of writing
/// the mark.
fn block_and_record(container: &Container) -> Result<Result<()>> {
    let vmid = container.vmid;
    block_immediately(container);

    let locked = LockedContainer::take(vmid)?;
    let facts = Facts::gather(&locked)?.with_quarantine(true);
    let flagged_ids = [known_ids(container), known_ids(facts.container())].concat();
    if !facts.container().is_guarded() {
        quarantine_flag::clear(vmid, &flagged_ids)?;
        apply::remove_rules(&locked)?;
        bail!("the guard of CT {vmid} was removed meanwhile; first run: agentguard enable {vmid}");
    }
    let flagged = set_flag(facts.container());
    let (_, permit) = facts.judge_change(&[]);
    ignore_not_recorded(apply::enforce(&permit))?;
    let marked =
        apply::write_firewall(&permit).and_then(|()| quarantine_flag::clear(vmid, &flagged_ids));
    journal::record(vmid, EventKind::Quarantine, "quarantined");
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
pub fn quarantine(steps: &mut Steps, vmid: Vmid) -> Result<QuarantineResult> {
    let container = gather::guarded_container(vmid)?;
    let marked = steps.run("cut all its traffic", || block_and_record(&container))?;
    let again = || {
        Fix::run(
            "its traffic is blocked regardless; to try again",
            command!["agentguard", "quarantine", vmid],
        )
    };
    if lxc::running().contains(&vmid) {
        steps.try_run("freeze it", again(), || freeze_if_quarantined(vmid));
    }
    steps.try_run(
        "record the quarantine for the whole cluster",
        again(),
        || marked.unwrap_or(Ok(())),
    );
    let mut snapshot = None;
    if !container.is_template() {
        let name = unused_name(QUARANTINE, &container.config, OffsetDateTime::now_utc());
        let take = || snapshots::create(vmid, &name, "quarantined for later study");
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
pub fn release(steps: &mut Steps, vmid: Vmid) -> Result<ReleaseResult> {
    gather::guarded_container(vmid)?;
    let locked = LockedContainer::take(vmid)?;
    let facts = Facts::gather(&locked)?;
    if !facts.container().is_quarantined {
        return Ok(ReleaseResult {
            vmid,
            outcome: ReleaseOutcome::NotQuarantined,
        });
    }
    require_quorum()?;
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
    if let Some(init) = locked.init {
        steps.run("thaw it", || freezer::thaw(vmid, init))?;
    }
    steps.run("restore its network access", || {
        apply::write_firewall(&permit)?;
        quarantine_flag::clear(vmid, &known_ids(facts.container()))?;
        journal::record(vmid, EventKind::Quarantine, "released");
        apply::enforce(&permit)
    })?;
    drop(locked);
    update_notes(steps, vmid);
    Ok(ReleaseResult {
        vmid,
        outcome: ReleaseOutcome::Released,
    })
}
