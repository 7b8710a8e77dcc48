//! The container config settings that attach the guard.

use std::net::Ipv4Addr;

use anyhow::{Result, bail};

use agentguard_guard::gather;
use agentguard_guard::held_lock::HeldLock;
use agentguard_guard::permit::Facts;
use agentguard_plan::judge::facts::Node;
use agentguard_plan::judge::health;
use agentguard_plan::judge::identity::Identity;
use agentguard_plan::judge::network::is_routed;
use agentguard_plan::model::facts::{POLICY_FILE, is_agentguard_hookscript};
use agentguard_plan::model::finding::{Finding, Id};
use agentguard_pve::container::ConfigSection;
use agentguard_pve::firewall::Backend;
use agentguard_pve::id::Vmid;

use super::section::{Edit, EditPurpose, edit_section};
use super::steps::Steps;
use crate::host_firewall::nat;
use crate::platform::Platform;

/// Config keys and their new values. `None` deletes the key.
pub type ConfigChanges = Vec<(String, Option<String>)>;

/// Returns whether `firewall=1` on a NIC on this bridge would break the node's NAT, and adds a note
/// if so.
pub fn breaks_nat(
    steps: &mut Steps<impl Platform>,
    node: &Node,
    bridge: &str,
    gateway: Option<Ipv4Addr>,
) -> bool {
    let platform = steps.platform;
    let breaks =
        is_routed(bridge, gateway, &node.environment) && platform.nat_needs_conntrack_zone();
    if breaks {
        let message =
            format!("firewall=1 stays off on {bridge}, where it would break the node's NAT");
        steps
            .findings
            .push(Finding::note(Id::Nat, message).fix(nat::zone_fix(None)));
    }
    breaks
}

/// Returns a finding for each NIC whose `firewall=1` breaks the node's NAT. `is_fragile` is slow,
/// so it is only called if a NIC could be affected.
pub fn broken_nat(
    node: &Node,
    vmid: Vmid,
    section: &ConfigSection,
    is_fragile: impl FnOnce() -> bool,
) -> Vec<Finding> {
    let mut nics = health::routed_nics(section, &node.environment);
    nics.retain(|(_, has_firewall)| *has_firewall);
    if nics.is_empty() || !is_fragile() {
        return Vec::new();
    }
    // The nftables backend does not insert a firewall bridge.
    if gather::firewall(node)
        .is_ok_and(|firewall| firewall.enabled() && firewall.backend() == Backend::Nftables)
    {
        return Vec::new();
    }
    let finding =
        |(nic, _)| health::broken_nat(vmid, nic, nat::tracks_bridges()).fix(nat::zone_fix(None));
    nics.into_iter().map(finding).collect()
}

/// Applies the changes with `pct set`, as one step.
pub fn set(steps: &mut Steps<impl Platform>, vmid: Vmid, changes: &ConfigChanges) -> Result<()> {
    let platform = steps.platform;
    let describe = |(key, value): &(String, Option<String>)| match value {
        Some(_) if key.starts_with("net") => format!("firewall=1 on {key}"),
        Some(value) => format!("{key} to {value}"),
        None => format!("{key} to none"),
    };
    if !changes.is_empty() {
        let what = changes.iter().map(describe).collect::<Vec<_>>().join(", ");
        steps.run(format!("set {what}"), || platform.set_config(vmid, changes))?;
    }
    Ok(())
}

/// Returns the administrator's hookscript in this section, if it must be saved as `chain` before
/// agentguard's hookscript replaces it.
pub fn hookscript_to_keep(section: &ConfigSection, identity: &Identity) -> Result<Option<String>> {
    let Some(script) = section
        .get("hookscript")
        .filter(|script| !is_agentguard_hookscript(script))
    else {
        return Ok(None);
    };
    match &identity.own_chain {
        None => Ok(Some(script.into())),
        Some(chain) if chain == script => Ok(None),
        Some(chain) => bail!(
            "CT {vmid} has the hookscript {script}, and {POLICY_FILE} chains {chain} to it; \
             to keep only {script}, first run: agentguard set {vmid} --delete chain",
            vmid = identity.id.vmid
        ),
    }
}

/// Saves `script` as `chain` in the container's policy section.
pub fn keep_hookscript(
    steps: &mut Steps<impl Platform>,
    facts: Facts<impl HeldLock>,
    script: &str,
) -> Result<()> {
    let edit: Edit = Box::new(|editor, _| editor.set("chain", script));
    edit_section(
        steps,
        facts,
        &format!("keep {script} as `chain`"),
        EditPurpose::Open,
        vec![edit],
    )
    .map(drop)
}
