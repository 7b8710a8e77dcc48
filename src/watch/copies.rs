//! Removes what a killed command has left: its locks, and the copy of a `run`. A reboot can leave such a copy too.

use std::convert::Infallible;
use std::time::Duration;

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
    let mut pause = POLL;
    loop {
        let has_quorum = pmxcfs::has_quorum();
        if has_quorum {
            cluster_lock::clear_all_abandoned();
        }
        if !has_quorum || !copies::any_is_abandoned() {
            pause = POLL;
        } else if !systemd::is_active("agentguard-reap") {
            // Outside the service's sandbox, in which `pct` cannot work.
            complaints.about("remove abandoned copies", systemd::run_detached("reap", &["internal", "reap"]));
            pause = (pause + POLL).min(LONGEST_PAUSE);
        }
        std::thread::sleep(pause);
    }
}
