//! Removes what a killed command has left: its locks, and the copy of a `run`. A reboot can leave such a copy too.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::complaints::Complaints;
use crate::node::copies;
use crate::node::host::systemd;
use crate::node::proxmox::{cluster_lock, pmxcfs};

const POLL: Duration = Duration::from_secs(2);
/// For a copy that cannot be removed yet, as during a backup.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

pub fn run() -> Result<Infallible> {
    let mut complaints = Complaints::default();
    let mut tried = BTreeSet::new();
    let mut last_try = Instant::now();
    let mut pause = POLL;
    loop {
        std::thread::sleep(POLL);
        if !pmxcfs::has_quorum() {
            continue;
        }
        cluster_lock::clear_all_abandoned();
        let abandoned = copies::abandoned();
        let is_retry = abandoned.is_subset(&tried);
        let is_due = !abandoned.is_empty() && (!is_retry || last_try.elapsed() >= pause);
        if is_due && !systemd::is_active("agentguard-reap") {
            // Outside the service's sandbox, in which `pct` cannot work.
            complaints.about("remove abandoned copies", systemd::run_detached("reap", &["internal", "reap"]));
            pause = if is_retry { (pause + POLL).min(LONGEST_PAUSE) } else { POLL };
            (tried, last_try) = (abandoned, Instant::now());
        }
    }
}
