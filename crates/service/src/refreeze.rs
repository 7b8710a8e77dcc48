//! Refreezes quarantined containers. Proxmox thaws a container at the end of each snapshot, and
//! therefore during each backup.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;

use agentguard_admin::quarantine::freezer;
use agentguard_guard::node::container::lxc::Init;
use agentguard_guard::node::filter::records;
use agentguard_guard::node::host::systemd;
use agentguard_pve::id::Vmid;

use crate::rate_limited_log::RateLimitedLog;

const POLL: Duration = Duration::from_secs(1);
/// The delay before refreezing. Proxmox waits until it observes the thaw, and must not miss it.
const GRACE: Duration = Duration::from_millis(200);

/// Flags the containers that were frozen by version 0.1.0, which wrote no flag.
fn adopt_frozen() -> Result<()> {
    for record in records::recorded().into_iter().filter_map(records::running) {
        if let Some(init) = record.init
            && record.plan.quarantined
            && freezer::is_frozen(record.plan.vmid)?
        {
            freezer::keep_frozen(record.plan.vmid, init)?;
        }
    }
    Ok(())
}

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
    error_log.log_err("find the frozen containers", adopt_frozen());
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
