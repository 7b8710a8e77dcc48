//! Gives its own id to a copy that Proxmox made and nobody starts, such as a template.
//!
//! Else its mark would keep its source's id, and hand that on to a clone which gets the source's old VMID.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;

use agentguard_guard::node::proxmox::pmxcfs;
use agentguard_guard::permit::{Facts, Locked};
use agentguard_guard::{apply, gather};
use agentguard_plan::judge::facts::Container;
use agentguard_pve::id::Vmid;

use crate::rate_limited_log::Complaints;

const POLL: Duration = Duration::from_secs(2);

/// Not while Proxmox is still making or moving it. And not if its mark names this very VMID as the source,
/// since only the foreign id then shows that it is a copy.
fn needs_id(container: &Container) -> bool {
    let id = container
        .readable_mark()
        .filter(|mark| mark.vmid != container.vmid)
        .and_then(|mark| mark.id);
    id.is_some_and(|id| id.vmid != container.vmid) && container.config.current.get("lock").is_none()
}

fn give_id(vmid: Vmid) -> Result<()> {
    // A config that cannot be read now is being made or destroyed.
    if !gather::container(vmid).is_ok_and(|container| needs_id(&container)) {
        return Ok(());
    }
    let locked = Locked::take(vmid)?;
    let facts = Facts::gather(&locked)?;
    if needs_id(facts.container()) {
        apply::write_firewall(&facts.judge_only_naming())?;
    }
    Ok(())
}

/// Looks at each container whose config has been written since the last time. `seen` has those versions.
fn look(seen: &mut BTreeMap<Vmid, u64>, complaints: &mut Complaints) -> Result<()> {
    let node = pmxcfs::node_name()?;
    let mut guests = pmxcfs::guests()?;
    guests.retain(|_, guest| guest.kind == "lxc" && guest.node == node);
    seen.retain(|vmid, _| guests.contains_key(vmid));
    for (vmid, guest) in guests {
        if seen.get(&vmid) != Some(&guest.version) {
            let outcome = give_id(vmid);
            if outcome.is_ok() {
                seen.insert(vmid, guest.version);
            }
            complaints.about(&format!("give CT {vmid} an id of its own"), outcome);
        }
    }
    Ok(())
}

pub fn run() -> Result<Infallible> {
    let mut complaints = Complaints::default();
    let mut seen = BTreeMap::new();
    loop {
        // The planner tells when pmxcfs is away.
        if pmxcfs::has_quorum() {
            let _ = look(&mut seen, &mut complaints);
        }
        std::thread::sleep(POLL);
    }
}
