//! Decides the next step of a run from its record and the state of its copy, and which records to
//! delete.

use super::record::{Delivery, KeepReason, Phase, RunRecord};

/// The maximum number of kept copies on a node.
pub const MAX_KEPT: usize = 10;
pub const MAX_HISTORY: usize = 100;
pub const MAX_HISTORY_BYTES: u64 = 1 << 30;
pub const MAX_AGE: i64 = 30 * 86_400;
/// The grace period after the deadline, in seconds, in which a `run` process terminates its command
/// itself.
const DEADLINE_GRACE: u64 = 25;

/// The relation between the calling process and the run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallerRole {
    /// The caller is the `run` process.
    Owner,
    /// Another process is the `run` process, and is still alive.
    Observer,
    /// The `run` process has died, and the caller has taken over.
    Successor,
}

/// The run state of a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PowerState {
    Running,
    Frozen,
    Stopped,
}

/// The state of the container with the run record's id. Another container with the same VMID does
/// not count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CopyState {
    pub power: PowerState,
    /// A reason why agentguard must not destroy the container, regardless of the run's options.
    pub hold: Option<KeepReason>,
}

/// The next step in the lifecycle of a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RunAction {
    Nothing,
    /// Make and start the copy, and copy the inputs into it.
    Prepare,
    Execute,
    /// Suspend all of the copy's processes. Unlike a stop, this preserves the files in its memory.
    Freeze,
    /// List the changes, and fetch the transcript.
    Inspect,
    /// Copy out the output with this index.
    Deliver(usize),
    Stop,
    /// Give the copy to the administrator.
    HandOver(KeepReason),
    Start,
    Destroy,
    /// Remove what is left of a copy that no longer exists, and finish the record.
    Close,
}

fn keep_reason(record: &RunRecord, copy: CopyState) -> Option<KeepReason> {
    if copy.hold.is_some() || matches!(record.phase, Phase::Preparing | Phase::Removing) {
        return copy.hold;
    }
    let has = |delivery| {
        record
            .outputs
            .iter()
            .any(|output| output.delivery == delivery)
    };
    if has(Delivery::Failed) {
        Some(KeepReason::DeliveryFailed)
    } else if has(Delivery::Pending) {
        Some(KeepReason::Interrupted)
    } else {
        record.keep.then_some(KeepReason::Requested)
    }
}

/// Returns the owner's next step towards delivering the work, or None when there is none left.
fn next_work(record: &RunRecord, copy: CopyState) -> Option<RunAction> {
    let pending = record
        .outputs
        .iter()
        .position(|output| output.delivery == Delivery::Pending);
    match record.phase {
        Phase::Running => Some(RunAction::Execute),
        Phase::Restarting => Some(RunAction::Start),
        // A snapshot or a backup thaws the copy, so this is checked before each step.
        Phase::Inspecting if copy.power == PowerState::Running => Some(RunAction::Freeze),
        Phase::Inspecting => Some(RunAction::Inspect),
        Phase::Delivering if copy.power == PowerState::Running => {
            pending.and(Some(RunAction::Freeze))
        }
        Phase::Delivering => pending.map(RunAction::Deliver),
        _ => None,
    }
}

/// Returns the next step of a run. `copy` is None if the copy does not exist. `uptime` is the
/// current time in seconds since boot.
pub fn next_action(
    record: &RunRecord,
    copy: Option<CopyState>,
    role: CallerRole,
    uptime: u64,
) -> RunAction {
    match (record.phase, role, copy) {
        // A snapshot or a backup has thawed the copy.
        (
            Phase::Kept,
            _,
            Some(CopyState {
                power: PowerState::Running,
                ..
            }),
        ) if record.stays_frozen => {
            return RunAction::Freeze;
        }
        (Phase::Finished, ..) | (Phase::Kept, _, Some(_)) => return RunAction::Nothing,
        (Phase::Kept, _, None) => return RunAction::Close,
        // The `run` process is suspended or hangs. It can still deliver the work if it resumes.
        (
            Phase::Running,
            CallerRole::Observer,
            Some(CopyState {
                power: PowerState::Running,
                ..
            }),
        ) if record
            .deadline
            .is_some_and(|deadline| uptime > deadline.uptime + DEADLINE_GRACE) =>
        {
            return RunAction::Freeze;
        }
        (_, CallerRole::Observer, _) => return RunAction::Nothing,
        (Phase::Preparing, CallerRole::Owner, _) => return RunAction::Prepare,
        _ => {}
    }
    let Some(copy) = copy else {
        return RunAction::Close;
    };
    // No files are copied out of a quarantined copy, and its frozen processes are evidence.
    if copy.hold == Some(KeepReason::Quarantined) {
        return RunAction::HandOver(KeepReason::Quarantined);
    }
    if role == CallerRole::Owner
        && let Some(action) = next_work(record, copy)
    {
        return action;
    }
    match keep_reason(record, copy) {
        // Unlike the steps that follow, a freeze needs no lock and no quorum.
        _ if copy.power == PowerState::Running && role == CallerRole::Successor => {
            RunAction::Freeze
        }
        None => RunAction::Destroy,
        Some(_) if copy.power != PowerState::Stopped => RunAction::Stop,
        Some(reason) => RunAction::HandOver(reason),
    }
}

/// Returns the kept copies and the active runs with `--keep`, if they have reached the limit and
/// this run might keep its copy too.
pub fn kept_at_limit(open: &[RunRecord], keep: bool, has_outputs: bool) -> Option<Vec<&RunRecord>> {
    let counts = |record: &&RunRecord| {
        record.phase == Phase::Kept || (keep && record.keep && record.is_active())
    };
    let kept: Vec<_> = open.iter().filter(counts).collect();
    ((keep || has_outputs) && kept.len() >= MAX_KEPT).then_some(kept)
}

/// Returns the numbers of the finished runs that are past a limit. Each record comes with its size
/// on disk.
pub fn expired(history: &[(RunRecord, u64)], now: i64) -> Vec<u64> {
    let mut finished: Vec<_> = history
        .iter()
        .filter(|(record, _)| record.phase == Phase::Finished)
        .collect();
    finished.sort_by_key(|(record, _)| std::cmp::Reverse((record.ended, record.number)));
    let mut bytes = 0;
    let mut expired = Vec::new();
    for (position, (record, size)) in finished.into_iter().enumerate() {
        bytes += size;
        let age = now - record.ended.unwrap_or(record.created);
        if position >= MAX_HISTORY || bytes > MAX_HISTORY_BYTES || age > MAX_AGE {
            expired.push(record.number);
        }
    }
    expired
}

#[cfg(test)]
mod tests;
