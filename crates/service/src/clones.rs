//! Assigns a new id to clones that Proxmox created but that are never started, such as templates.
//!
//! Otherwise the clone's mark would keep the source's id, and pass it on to a later clone that
//! reuses the source's VMID.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;

use agentguard_guard::node::proxmox::pmxcfs;
use agentguard_guard::permit::{Facts, LockedContainer};
use agentguard_guard::{apply, gather};
use agentguard_plan::judge::facts::Container;
use agentguard_pve::id::Vmid;

use crate::rate_limited_log::RateLimitedLog;

const POLL: Duration = Duration::from_secs(2);

/// Returns whether the container needs a new id.
///
/// Returns false while Proxmox is still creating or moving the container. Also returns false if the
/// mark already names this VMID, because the foreign id is then the only evidence that the
/// container is a copy.
fn needs_id(container: &Container) -> bool {
    let id = container
        .readable_mark()
        .filter(|mark| mark.vmid != container.vmid)
        .and_then(|mark| mark.id);
    id.is_some_and(|id| id.vmid != container.vmid) && container.config.current.get("lock").is_none()
}

fn assign_id(vmid: Vmid) -> Result<()> {
    // An unreadable config means that the container is being created or destroyed.
    if !gather::container(vmid).is_ok_and(|container| needs_id(&container)) {
        return Ok(());
    }
    let locked = LockedContainer::take(vmid)?;
    let facts = Facts::gather(&locked)?;
    if needs_id(facts.container()) {
        apply::write_firewall(&facts.judge_id_assignment_only())?;
    }
    Ok(())
}

/// Checks each container whose config has changed since the last scan. `seen` holds the config
/// versions already checked.
fn scan(seen: &mut BTreeMap<Vmid, u64>, error_log: &mut RateLimitedLog) -> Result<()> {
    let node = pmxcfs::node_name()?;
    let mut guests = pmxcfs::guests()?;
    guests.retain(|_, guest| guest.kind == "lxc" && guest.node == node);
    seen.retain(|vmid, _| guests.contains_key(vmid));
    for (vmid, guest) in guests {
        if seen.get(&vmid) != Some(&guest.version) {
            let outcome = assign_id(vmid);
            if outcome.is_ok() {
                seen.insert(vmid, guest.version);
            }
            error_log.log_err(&format!("assign a new id to CT {vmid}"), outcome);
        }
    }
    Ok(())
}

pub fn run() -> Result<Infallible> {
    let mut error_log = RateLimitedLog::default();
    let mut seen = BTreeMap::new();
    loop {
        // The planner thread reports when pmxcfs is unavailable.
        if pmxcfs::has_quorum() {
            let _ = scan(&mut seen, &mut error_log);
        }
        std::thread::sleep(POLL);
    }
}
