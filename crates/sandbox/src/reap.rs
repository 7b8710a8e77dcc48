//! `agentguard internal reap`: finishes the work of commands that were killed. It runs outside the
//! service's sandbox.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use serde::Serialize;

use agentguard_admin::change::steps::Steps;
use agentguard_admin::change::summary::Summary;
use agentguard_guard::node::host::{service, systemd};

use crate::copies::remove::{reap_copies, remove_old_templates};
use crate::copies::{followers, store as copies};
use crate::run::driver::{needs_recovery, recover};
use crate::run::store as runs;

/// Returns a key for each piece of unfinished work whose process has ended.
pub fn unfinished() -> BTreeSet<String> {
    let mut open = runs::open();
    open.retain(|record| needs_recovery(record).unwrap_or(false));
    let runs = open
        .iter()
        .map(|record| format!("run {} {:?}", record.number, record.phase));
    copies::abandoned().into_iter().chain(runs).collect()
}

/// Starts `agentguard internal reap` in a detached systemd unit.
pub fn start() -> Result<()> {
    systemd::run_detached("reap", &["internal", "reap"])
}

/// Starts the cleanup if there is unfinished work and the service, which normally starts it, is not
/// running.
pub fn start_without_service() {
    if !service::is_running() && !unfinished().is_empty() {
        let _ = start();
    }
}

/// The result of `internal reap`.
#[derive(Serialize)]
pub struct ReapResult {}

impl Summary for ReapResult {
    fn summary(&self) -> String {
        "no unfinished work is left".into()
    }
}

/// Updates followers, recovers runs, removes abandoned copies and old templates, and prunes the run
/// history.
pub fn reap(steps: &mut Steps) -> Result<ReapResult> {
    let mut errors = followers::follow_all();
    errors.extend(
        runs::open()
            .iter()
            .filter_map(|record| recover(steps, record).err()),
    );
    errors.extend(reap_copies(steps).err());
    errors.extend(remove_old_templates(steps).err());
    errors.extend(runs::prune().err());
    ensure!(
        errors.is_empty(),
        errors
            .iter()
            .map(|error| format!("{error:#}"))
            .collect::<Vec<_>>()
            .join("; ")
    );
    Ok(ReapResult {})
}
