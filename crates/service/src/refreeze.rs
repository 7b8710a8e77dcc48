//! Refreezes quarantined containers. Proxmox thaws a container at the end of each snapshot, and
//! therefore during each backup.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;

use agentguard_admin::quarantine::freezer;
use agentguard_guard::node::container::lxc::Init;
use agentguard_guard::node::host::systemd;
use agentguard_pve::id::Vmid;

use crate::rate_limited_log::RateLimitedLog;

const POLL: Duration = Duration::from_secs(1);
/// The delay before refreezing. Proxmox waits until it observes the thaw, and must not miss it.
const GRACE: Duration = Duration::from_millis(200);

fn refreeze_if_thawed(vmid: Vmid, init: Init) -> Result<()> {
    if !init.is_alive() {
        return freezer::clear_flag(vmid, init);
    }
    if freezer::is_frozen(vmid)? {
        return Ok(());
    }
    std::thread::sleep(GRACE);
    // Run outside the service's sandbox, where cgroups are read-only.
    systemd::run_detached(
        &format!("freeze-{vmid}"),
        &["internal", "freeze", &vmid.to_string()],
    )
}

pub fn run() -> Result<Infallible> {
    let mut error_log = RateLimitedLog::default();

    loop {
        for (vmid, init) in freezer::kept_frozen() {
            error_log.log_err(
                &format!("keep CT {vmid} frozen"),
                refreeze_if_thawed(vmid, init),
            );
        }
        std::thread::sleep(POLL);
    }
}
