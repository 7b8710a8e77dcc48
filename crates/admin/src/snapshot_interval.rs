//! `agentguard internal snapshots`: takes the snapshots that `snapshot_interval` requires. The
//! service starts it outside its sandbox.
//!
//! It uses the snapshot helper instead of `pct`, because the helper clears the `lock:` that a failed
//! snapshot or deletion leaves behind. Nobody is present to run `pct unlock`.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use serde::{Deserialize, Serialize};
use time::OffsetDateTime;

use agentguard_guard::free_space::reclaim_space;
use agentguard_guard::gather;
use agentguard_guard::node::container::lock::{CommandLock, ContainerLock};
use agentguard_guard::node::container::lxc::Init;
use agentguard_guard::node::filter::records;
use agentguard_guard::node::log::{journal, mail, syslog};
use agentguard_guard::node::proxmox::{pmxcfs, policy_store, snapshots};
use agentguard_guard::state::Location;
use agentguard_plan::judge::facts::Container;
use agentguard_plan::judge::snapshot_interval::{IntervalInput, IntervalSchedule};
use agentguard_plan::judge::snapshots::{description, plan_interval, unsupported_mount};
use agentguard_plan::model::event::EventKind;
use agentguard_plan::model::finding::Severity;
use agentguard_plan::model::text::join;
use agentguard_plan::policy::Policy;
use agentguard_pve::id::Vmid;
use agentguard_sys::clock;

use crate::change::lock::require_changeable;
use crate::platform::LocalNode;
use crate::quarantine::freeze::freeze_if_quarantined;
use crate::quarantine::freezer;

/// Longer than at a start, because Proxmox first syncs a running container's file systems.
const SNAPSHOT_TIMEOUT: Duration = Duration::from_secs(600);
/// How long a backup or another task may delay a snapshot before that is reported, in seconds.
const BUSY_GRACE: i64 = 6 * 3600;
/// The minimum time between two reports while the attempts keep failing, in seconds.
const REPORT_INTERVAL: i64 = 24 * 3600;

/// The record of the failed attempts since a container's snapshot became due.
#[derive(Serialize, Deserialize)]
struct FailedAttempts {
    first_at: i64,
    reason: String,
    reported_at: Option<i64>,
}

impl FailedAttempts {
    /// Reads the record, unless a snapshot or a rollback has ended those failures since.
    fn read(vmid: Vmid, schedule: &IntervalSchedule) -> Option<Self> {
        let record: Self = Location::SnapshotFailure(vmid).read_or_report()?;
        let is_current = schedule.due_at.is_none_or(|due| due <= record.first_at);
        is_current.then_some(record)
    }

    /// `is_busy` is whether the last attempt only found the container in use.
    fn needs_report(&self, is_busy: bool, now: i64) -> bool {
        let is_overdue = !is_busy || now - self.first_at >= BUSY_GRACE;
        let is_recent = |time| (0..REPORT_INTERVAL).contains(&(now - time));
        is_overdue && !self.reported_at.is_some_and(is_recent)
    }
}

/// Returns the schedule of a running container on this node, or `None` if it has no interval.
pub fn schedule(container: &Container, policy: &Policy) -> Result<Option<IntervalSchedule>> {
    if !container.is_guarded() || !policy.intact().has_snapshot_interval() {
        return Ok(None);
    }
    Ok(IntervalSchedule::of(&IntervalInput {
        container,
        policy,
        node: &pmxcfs::node_name()?,
        storages: &pmxcfs::storages()?,
        restored_at: snapshots::restored_at(container.vmid),
        now: clock::now(),
    }))
}

/// Returns why the container's scheduled snapshots are paused or failing.
pub(crate) fn problem(vmid: Vmid, schedule: &IntervalSchedule) -> Option<String> {
    let failure = || Some(FailedAttempts::read(vmid, schedule)?.reason);
    schedule.paused.clone().or_else(failure)
}

fn record_failure(vmid: Vmid, schedule: &IntervalSchedule, error: &anyhow::Error, is_busy: bool) {
    let now = clock::now();
    let earlier = FailedAttempts::read(vmid, schedule);
    let mut record = FailedAttempts {
        first_at: earlier.as_ref().map_or(now, |earlier| earlier.first_at),
        reason: format!("{error:#}"),
        reported_at: earlier.and_then(|earlier| earlier.reported_at),
    };
    if record.needs_report(is_busy, now) {
        record.reported_at = Some(now);
        let text = format!(
            "the scheduled snapshot was not taken, and will be retried: {}",
            record.reason
        );
        alert(vmid, &text);
    }
    // If this fails, the only effect is that the next attempt is reported too.
    let _ = Location::SnapshotFailure(vmid).write(&record);
}

fn alert(vmid: Vmid, text: &str) {
    let topic = format!("ct{vmid}-storage");
    mail::alert(&topic, &[vmid], EventKind::Snapshot, text);
}

/// Fails if Proxmox cannot snapshot the container now, or if the snapshot would thaw it.
fn require_idle(container: &Container) -> Result<()> {
    require_changeable(&LocalNode, container)?;
    if freezer::is_frozen(container.vmid).unwrap_or(false) {
        bail!("the container is frozen, and a snapshot would thaw it");
    }
    Ok(())
}

/// Thaws the container if a snapshot helper that was killed has left it frozen.
fn thaw_after_failure(vmid: Vmid, init: Init) -> Result<()> {
    let _lock = ContainerLock::take(vmid)?;
    let container = gather::container(vmid)?;
    // A `lock:` means that another task, such as a backup, has frozen it.
    let is_wanted = container.is_quarantined || container.config.current.get("lock").is_some();
    if init.is_alive() && !is_wanted && freezer::is_frozen(vmid)? {
        freezer::thaw(vmid, init)?;
    }
    Ok(())
}

/// Takes the snapshot and deletes the expired ones, under the same rules as a start.
fn take(container: &Container, init: Init, schedule: &IntervalSchedule) -> Result<()> {
    let Container { vmid, config, .. } = container;
    let vmid = *vmid;
    let identity = &schedule.identity;
    let storages = pmxcfs::storages()?;
    if let Some((_, reason, fix)) =
        unsupported_mount(vmid, &config.current, &pmxcfs::node_name()?, &storages)
    {
        bail!("{reason}; {fix}");
    }
    let plan = plan_interval(config, identity.policy.keep, OffsetDateTime::now_utc());
    let name = plan.take.context("no snapshot was planned")?;

    let mut deleted = Vec::new();
    let shortage = reclaim_space(config, &storages, &plan.prune, |old| {
        let is_deleted = snapshots::delete(vmid, old).is_ok();
        if is_deleted {
            let message = format!("deleted {old} to free space on the storage");
            journal::record(vmid, EventKind::Snapshot, &message);
            deleted.push(old.to_owned());
        }
        Ok(is_deleted)
    })?;
    if let Some(shortage) = shortage {
        bail!("{}; {}", shortage.reason(), shortage.fix(vmid));
    }
    // Measuring the free space takes time, and `quarantine` does not wait for this command.
    if gather::container(vmid)?.is_quarantined {
        return Ok(());
    }

    let mut expired = plan.prune;
    expired.retain(|old| !deleted.contains(old));
    let text = description("while running", identity.known_id());
    let outcome = snapshots::take_within(vmid, &name, &text, &expired, SNAPSHOT_TIMEOUT);
    if let Some(failure) = outcome.failure {
        return Err(match thaw_after_failure(vmid, init) {
            Ok(()) => anyhow!(failure.reason),
            Err(error) => anyhow!("{}; cannot thaw the container: {error:#}", failure.reason),
        });
    }
    let mut message = format!("took snapshot {name}");
    if !outcome.pruned.is_empty() {
        message += &format!(", and deleted {}", join(&outcome.pruned));
    }
    journal::record(vmid, EventKind::Snapshot, &message);
    for error in &outcome.prune_errors {
        let message = format!("could not delete {error}; this is retried with the next snapshot");
        journal::record(vmid, EventKind::Snapshot, &message);
    }
    Ok(())
}

/// Takes one container's snapshot if it is still due, and records any failure of the snapshot.
fn take_if_due(vmid: Vmid) -> Result<()> {
    // The service tries again after the other command.
    let Some(_lock) = CommandLock::try_take(vmid)? else {
        return Ok(());
    };
    let Some(init) = records::running(vmid).and_then(|record| record.init) else {
        return Ok(());
    };
    let container = gather::container(vmid)?;
    let schedule = schedule(&container, &policy_store::policy())?;
    let Some(schedule) = schedule.filter(|schedule| schedule.is_due(clock::now())) else {
        return Ok(());
    };
    if let Err(error) = require_idle(&container) {
        record_failure(vmid, &schedule, &error, true);
        return Ok(());
    }
    let outcome = take(&container, init, &schedule);
    if let Err(error) = &outcome {
        record_failure(vmid, &schedule, error, false);
    }
    // Proxmox thaws the container after a snapshot, even if a quarantine has begun meanwhile.
    freeze_if_quarantined(vmid)
}

/// Takes the due snapshots one after another, so that each sees the free space that the previous
/// one has left.
pub fn take_due(vmids: &[Vmid]) {
    for &vmid in vmids {
        if let Err(error) = take_if_due(vmid) {
            let message = format!("cannot take the scheduled snapshot of CT {vmid}: {error:#}");
            syslog::write(Severity::Warn, [message]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_is_reported_daily_and_a_busy_container_only_after_a_delay() {
        let mut record = FailedAttempts {
            first_at: 0,
            reason: String::new(),
            reported_at: None,
        };
        assert!(record.needs_report(false, 0));
        assert!(!record.needs_report(true, BUSY_GRACE - 1));
        assert!(record.needs_report(true, BUSY_GRACE));
        record.reported_at = Some(0);
        assert!(!record.needs_report(false, REPORT_INTERVAL - 1));
        assert!(record.needs_report(false, REPORT_INTERVAL));
    }
}
