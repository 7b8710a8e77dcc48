//! Updates a guest's briefing when its container starts or its rules change.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::hash::{BuildHasher, RandomState};
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::Result;

use agentguard_guard::node::container::lxc::Init;
use agentguard_guard::node::filter::events::RecordWatcher;
use agentguard_guard::node::filter::records;
use agentguard_guard::node::host::systemd;
use agentguard_guestfs::briefing;
use agentguard_pve::id::Vmid;
use agentguard_sys::clock;
use agentguard_sys::poll::{PollFlags, ready};

use crate::rate_limited_log::RateLimitedLog;

/// The delay after each round. It bounds the work that frequent changes in the runtime directory
/// can cause.
const PAUSE: Duration = Duration::from_millis(100);
const RETRY: Duration = Duration::from_secs(1);

#[derive(Default)]
struct BriefingUpdater {
    /// The init process and the hash of the briefing with which each container was last handled.
    handled: BTreeMap<Vmid, (Init, u64)>,
    hasher: RandomState,
}

impl BriefingUpdater {
    /// Starts an update if one is needed. Returns false if it must be tried again later.
    fn update(&mut self, vmid: Vmid) -> Result<bool> {
        let running = records::running(vmid).filter(|record| !record.plan.quarantined);
        let Some((init, plan)) = running.and_then(|record| Some((record.init?, record.plan)))
        else {
            self.handled.remove(&vmid);
            return Ok(true);
        };
        let wanted = (
            init,
            self.hasher
                .hash_one(briefing::render(&plan.at(clock::now()))),
        );
        if self.handled.get(&vmid) != Some(&wanted) && briefing::exists(init) {
            let unit = format!("briefing-{vmid}");
            // An update that is still running may have read the previous plan.
            if systemd::is_active(&format!("agentguard-{unit}")) {
                return Ok(false);
            }
            // Run outside the service's sandbox, where a worker cannot create its user namespace.
            systemd::run_detached(&unit, &["internal", "briefing", &vmid.to_string()])?;
        }
        self.handled.insert(vmid, wanted);
        Ok(true)
    }
}

pub fn run() -> Result<Infallible> {
    let watcher = RecordWatcher::watch()?;
    let mut updater = BriefingUpdater::default();
    let mut error_log = RateLimitedLog::default();
    let mut pending: BTreeSet<Vmid> = records::recorded();
    loop {
        pending.retain(|&vmid| {
            let action = format!("update the briefing of CT {vmid}");
            error_log.log_err(&action, updater.update(vmid)) != Some(true)
        });
        std::thread::sleep(PAUSE);
        let limit = if pending.is_empty() {
            Duration::MAX
        } else {
            RETRY
        };
        ready(&[(watcher.as_fd(), PollFlags::POLLIN)], limit)?;
        pending.extend(watcher.changed()?);
    }
}
