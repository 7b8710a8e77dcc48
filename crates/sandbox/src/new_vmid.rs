//! Chooses and reserves the VMID for a new container.

use anyhow::{Context, Result, bail};

use agentguard_plan::judge::facts::Node;
use agentguard_pve::cluster::automatic_vmids;
use agentguard_pve::id::Vmid;

use crate::copies::platform::VmidPool;

/// The number of VMIDs to try. Another node or the web UI may take the chosen VMID first.
pub const VMID_TRIES: usize = 5;

/// Returns a free VMID, and a lock that prevents other commands on this node from taking it.
pub fn reserve_vmid<P: VmidPool>(
    platform: &P,
    node: &Node,
    requested: Option<Vmid>,
) -> Result<(Vmid, P::Reservation)> {
    platform.clear_abandoned_locks();
    // Read the guest list under the lock, because the previous holder may have just created the
    // container.
    let reserve = |vmid: Vmid| match platform.try_reserve(vmid)? {
        Some(lock)
            if !platform.guests()?.contains_key(&vmid) && !platform.has_copy_record(vmid) =>
        {
            anyhow::Ok(Some((vmid, lock)))
        }
        _ => Ok(None),
    };
    if let Some(vmid) = requested {
        return reserve(vmid)?.with_context(|| {
            format!("the VMID {vmid} is in use; leave it out to get the next free one")
        });
    }
    let guests = platform.guests()?;
    let numbers = automatic_vmids(&platform.datacenter_config()?);
    for vmid in numbers.map_while(|number| Vmid::try_from(number).ok()) {
        // Skip VMIDs that have a policy section. One without an id would apply to the new
        // container, and one with an id may be needed for a restore.
        if !guests.contains_key(&vmid)
            && !node.policy.has_section(vmid)
            && let Some(reserved) = reserve(vmid)?
        {
            return Ok(reserved);
        }
    }
    bail!("no VMID is free; see `next-id` in /etc/pve/datacenter.cfg")
}

/// Returns whether `pct` failed because the VMID was already taken. Proxmox reports this as "CT 101
/// already exists on node 'pve1'", or with "VM" for a virtual machine.
pub fn was_taken(error: &anyhow::Error) -> bool {
    let text = format!("{error:#}");
    let words: Vec<_> = text.split_whitespace().collect();
    words.windows(6).any(|words| { matches!(words, ["CT" | "VM", vmid, "already", "exists", "on", "node"] if vmid.parse::<Vmid>().is_ok()) })
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;

    #[test]
    fn only_a_taken_vmid_is_retried() {
        for text in [
            "CT 101 already exists on node 'pve1'",
            "unable to create CT 101 - VM 101 already exists on node 'pve2'",
        ] {
            assert!(
                was_taken(&anyhow!(text).context("cannot create it")),
                "{text}"
            );
        }
        for text in [
            "cannot create snapshot: dataset already exists",
            "volume group with name 'pve' already exists on node 'pve1'",
        ] {
            assert!(!was_taken(&anyhow!(text)), "{text}");
        }
    }
}
