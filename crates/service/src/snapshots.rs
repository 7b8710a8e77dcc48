//! Starts the snapshots that `snapshot_interval` requires, and retries those that fail.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::Result;

use agentguard_admin::snapshot_interval;
use agentguard_guard::gather;
use agentguard_guard::node::filter::records;
use agentguard_guard::node::host::systemd;
use agentguard_guard::node::proxmox::{pmxcfs, policy_store};
use agentguard_pve::id::Vmid;
use agentguard_sys::clock;

use crate::rate_limited_log::RateLimitedLog;

const POLL: Duration = Duration::from_secs(60);
const MAX_BACKOFF: Duration = Duration::from_secs(15 * 60);
/// The delay for a container without any snapshot. `snapshots --clear` prepares a migration from
/// LVM-thin, which a new snapshot would block.
const FIRST_SNAPSHOT_DELAY: Duration = Duration::from_secs(3600);

/// The attempts to take one due snapshot.
struct Attempts {
    /// The snapshot's due time, which identifies it. `None` for a container's first snapshot.
    due_at: Option<i64>,
    next: Instant,
    backoff: Duration,
}

impl Attempts {
    fn new(due_at: Option<i64>, now: Instant) -> Self {
        Self {
            due_at,
            next: now + due_at.map_or(FIRST_SNAPSHOT_DELAY, |_| Duration::ZERO),
            backoff: POLL,
        }
    }

    /// Returns whether to make an attempt now. If so, schedules the next one.
    fn take(&mut self, now: Instant) -> bool {
        if now < self.next {
            return false;
        }
        self.next = now + self.backoff;
        self.backoff = (self.backoff * 2).min(MAX_BACKOFF);
        true
    }
}

/// Returns the running containers whose snapshot is due, each with its due time.
fn due_snapshots(error_log: &mut RateLimitedLog) -> BTreeMap<Vmid, Option<i64>> {
    let mut due = BTreeMap::new();
    let policy = policy_store::policy();
    if !policy.intact().has_snapshot_interval() {
        return due;
    }
    for vmid in records::recorded() {
        if records::running(vmid).is_none() {
            continue;
        }
        let schedule = gather::container(vmid)
            .and_then(|container| snapshot_interval::schedule(&container, &policy));
        let action = format!("check the snapshots of CT {vmid}");
        if let Some(schedule) = error_log.log_err(&action, schedule).flatten()
            && schedule.is_due(clock::now())
        {
            due.insert(vmid, schedule.due_at);
        }
    }
    due
}

fn round(attempts: &mut BTreeMap<Vmid, Attempts>, error_log: &mut RateLimitedLog) -> Result<()> {
    let due = due_snapshots(error_log);
    attempts.retain(|vmid, earlier| due.get(vmid) == Some(&earlier.due_at));
    if due.is_empty() || systemd::is_active("agentguard-snapshots") {
        return Ok(());
    }
    let now = Instant::now();
    let mut vmids = Vec::new();
    for (vmid, due_at) in due {
        let entry = attempts.entry(vmid).or_insert(Attempts::new(due_at, now));
        if entry.take(now) {
            vmids.push(vmid.to_string());
        }
    }
    if vmids.is_empty() {
        return Ok(());
    }
    let mut arguments = vec!["internal", "snapshots"];
    arguments.extend(vmids.iter().map(String::as_str));
    // Proxmox's storage code cannot work inside the service's sandbox.
    systemd::run_detached("snapshots", &arguments)
}

pub fn run() -> Result<Infallible> {
    let mut error_log = RateLimitedLog::default();
    let mut attempts = BTreeMap::new();
    loop {
        // The planner thread reports when pmxcfs is unavailable.
        if pmxcfs::has_quorum() {
            let outcome = round(&mut attempts, &mut error_log);
            error_log.log_err("start the scheduled snapshots", outcome);
        }
        std::thread::sleep(POLL);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the minutes in which an attempt is made, if all attempts fail.
    fn attempt_minutes(due_at: Option<i64>, until: u32) -> Vec<u32> {
        let start = Instant::now();
        let mut attempts = Attempts::new(due_at, start);
        (0..=until)
            .filter(|minute| attempts.take(start + POLL * *minute))
            .collect()
    }

    #[test]
    fn retries_slow_down_but_never_end() {
        assert_eq!(attempt_minutes(Some(0), 60), [0, 1, 3, 7, 15, 30, 45, 60]);
    }

    #[test]
    fn cleared_snapshots_leave_time_for_a_migration() {
        assert_eq!(attempt_minutes(None, 61), [60, 61]);
    }
}
