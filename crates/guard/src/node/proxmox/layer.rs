//! Detects which rules the Proxmox firewall has loaded. Its `enable` options show only what its
//! daemon has been asked to load.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;

use agentguard_plan::model::facts::ProxmoxRules;
use agentguard_pve::firewall::{Backend, NodeFirewall};
use agentguard_sys::run;

use crate::node::netlink::nftables::{Nftables, TableFamily};
use crate::state::Location;

/// Returns the chain's rules, one per line.
fn iptables(chain: &str) -> Result<String> {
    let mut command = run::system("iptables");
    // Use a private lock file. Reading needs no lock, and holding the real one could make Proxmox's
    // own update fail.
    Location::RuntimeDir.create_dir()?;
    command.env("XTABLES_LOCKFILE", Location::XtablesLock.path());
    run::check_output(
        command.args(["-w", "-S", chain]),
        "",
        Duration::from_secs(5),
    )
}

fn iptables_veths() -> Result<BTreeSet<String>> {
    let rules = iptables("PVEFW-FWBR-OUT")?;
    let targets = rules
        .lines()
        .filter_map(|rule| rule.rsplit_once(" -j ")?.1.strip_suffix("-OUT"));
    Ok(targets.map(String::from).collect())
}

fn nftables_veths() -> Result<BTreeSet<String>> {
    let elements =
        Nftables::open_table("proxmox-firewall-guests")?.dump(TableFamily::Bridge, "vm-map-out")?;
    Ok(elements
        .iter()
        .map(|element| element.key.interface_name())
        .collect())
}

fn has_rules(backend: Backend) -> Result<bool> {
    if backend == Backend::Iptables {
        return Ok(iptables("FORWARD")?
            .lines()
            .any(|rule| rule == "-A FORWARD -j PVEFW-FORWARD"));
    }
    // Each table is absent while it has nothing to filter. A skeleton with empty chains is loaded
    // before the rules.
    let for_node =
        Nftables::open_table("proxmox-firewall")?.rules(TableFamily::Inet, "cluster-in")?;
    Ok(!for_node.is_empty() || !nftables_veths()?.is_empty())
}

/// Returns true if the Proxmox firewall has loaded any rules. This is used at a start, before the
/// container's own rules exist. Unreadable rules count as absent.
pub fn is_loaded(firewall: &NodeFirewall) -> bool {
    firewall.enabled() && has_rules(firewall.backend()).unwrap_or(false)
}

/// Returns the veths for which Proxmox has loaded rules. The result covers every container on the
/// node, so call this once.
pub fn loaded(firewall: &NodeFirewall) -> ProxmoxRules {
    if !is_loaded(firewall) {
        return ProxmoxRules::Absent;
    }
    let veths = match firewall.backend() {
        Backend::Iptables => iptables_veths(),
        Backend::Nftables => nftables_veths(),
    };
    ProxmoxRules::For(veths.unwrap_or_default())
}
