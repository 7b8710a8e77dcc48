//! Takes and deletes snapshots through the Perl helper, which is the only way to bypass Proxmox's
//! config lock.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use agentguard_plan::judge::snapshots::is_complete;
use agentguard_plan::model::text::join;
use agentguard_pve::id::Vmid;
use agentguard_pve::logs;
use agentguard_sys::files::{self};
use agentguard_sys::run;

use super::pmxcfs;
use crate::state::Location;

const HELPER: &str = "/usr/share/agentguard/snapshot-helper";
const HELPER_TIMEOUT: Duration = Duration::from_secs(60);
/// The helper's exit status for a temporary failure (`EX_TEMPFAIL`).
const EX_TEMPFAIL: i32 = 75;
/// The helper's `take` action prints one line for each expired snapshot: `pruned NAME` if it was
/// deleted, or `kept NAME: ERROR` if not. These prefixes are a protocol that is shared with
/// `hooks/snapshot-helper`, and are not messages.
const PRUNED_PREFIX: &str = "pruned ";
const KEPT_PREFIX: &str = "kept ";

/// The reason why a snapshot was not taken.
pub struct SnapshotFailure {
    pub reason: String,
    pub is_temporary: bool,
}

/// The result of taking a snapshot and pruning old ones.
#[derive(Default)]
pub struct SnapshotOutcome {
    pub failure: Option<SnapshotFailure>,
    pub pruned: Vec<String>,
    /// The errors for snapshots that could not be deleted.
    pub prune_errors: Vec<String>,
}

fn helper(arguments: &[&str], timeout: Duration) -> Result<run::CommandOutput> {
    run::capture(run::system(HELPER).args(arguments), "", timeout)
}

/// Runs a helper action that locks the container.
fn change(
    action: &str,
    vmid: Vmid,
    arguments: &[&str],
    timeout: Duration,
) -> Result<run::CommandOutput> {
    let id = vmid.to_string();
    let output = helper(&[&[action, &id], arguments].concat(), timeout);
    if !output
        .as_ref()
        .is_ok_and(|output| output.status.code().is_some())
    {
        // The helper was killed, so it could not remove the `lock:` that it may have set.
        let _ = helper(&["recover", &id], HELPER_TIMEOUT);
    }
    output
}

/// Returns a storage's total size and free space, in bytes.
pub fn space(storage: &str) -> Result<(u64, u64)> {
    let stdout = run::check_output(
        run::system(HELPER).args(["space", storage]),
        "",
        HELPER_TIMEOUT,
    )?;
    let last = stdout.lines().next_back().unwrap_or_default();
    let (total, free) = last
        .split_once(' ')
        .context("the snapshot helper did not report the storage's size")?;
    Ok((total.parse()?, free.parse()?))
}

pub fn delete(vmid: Vmid, name: &str) -> Result<()> {
    let output = change("delete", vmid, &[name], HELPER_TIMEOUT)?;
    if !output.status.success() {
        bail!("{}", output.error_summary());
    }
    Ok(())
}

/// Takes the snapshot, and then deletes the `expired` ones.
pub fn take(vmid: Vmid, name: &str, description: &str, expired: &[String]) -> SnapshotOutcome {
    take_within(vmid, name, description, expired, HELPER_TIMEOUT)
}

/// Like [`take`], with a different timeout.
pub fn take_within(
    vmid: Vmid,
    name: &str,
    description: &str,
    expired: &[String],
    timeout: Duration,
) -> SnapshotOutcome {
    let mut arguments = vec![name, description];
    arguments.extend(expired.iter().map(String::as_str));
    let output = change("take", vmid, &arguments, timeout);
    // The helper prunes after taking the snapshot, and a failure at that stage must not block the
    // start.
    let missed = |reason, is_temporary| match pmxcfs::container(vmid) {
        Ok(config) if config.snapshots.get(name).is_some_and(is_complete) => {
            let left: Vec<_> = expired
                .iter()
                .filter(|old| config.snapshots.contains_key(*old))
                .collect();
            let mut outcome = SnapshotOutcome::default();
            if !left.is_empty() {
                outcome
                    .prune_errors
                    .push(format!("{}: {reason}", join(&left)));
            }
            outcome
        }
        _ => SnapshotOutcome {
            failure: Some(SnapshotFailure {
                reason,
                is_temporary,
            }),
            ..SnapshotOutcome::default()
        },
    };
    match output {
        Err(error) => missed(format!("{error:#}"), false),
        Ok(output) if !output.status.success() => missed(
            format!("the snapshot helper failed: {}", output.error_summary()),
            output.status.code() == Some(EX_TEMPFAIL),
        ),
        Ok(output) => {
            let lines_with_prefix = |prefix: &str| {
                output
                    .stdout
                    .lines()
                    .filter_map(|line| line.strip_prefix(prefix))
                    .map(String::from)
                    .collect()
            };
            SnapshotOutcome {
                failure: None,
                pruned: lines_with_prefix(PRUNED_PREFIX),
                prune_errors: lines_with_prefix(KEPT_PREFIX),
            }
        }
    }
}

/// Returns the task id of the last rollback, if the container has not run since.
pub fn fresh_rollback(vmid: Vmid) -> Option<String> {
    let tasks = ["active", "index"]
        .map(|list| files::tail(&format!("/var/log/pve/tasks/{list}"), 64 << 10))
        .join("\n");
    let spent = fs::read_to_string(Location::SeenRollback(vmid).path()).ok();
    logs::last_was_rollback(&tasks, vmid).filter(|task| spent.as_ref() != Some(task))
}

/// Returns when the container first ran after its last rollback, in seconds since the epoch.
pub fn restored_at(vmid: Vmid) -> Option<i64> {
    let metadata = fs::metadata(Location::SeenRollback(vmid).path()).ok()?;
    Some(metadata.mtime())
}

/// Records that the container has run since the given rollback.
pub fn clear_fresh_rollback(vmid: Vmid, task: &str) -> Result<()> {
    Location::PersistentDir.create_dir()?;
    files::replace(Location::SeenRollback(vmid).path(), task.as_bytes())
}
