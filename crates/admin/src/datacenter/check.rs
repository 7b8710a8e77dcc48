//! The `datacenter check` command.

use agentguard_guard::admins::AdminAccess;
use agentguard_guard::gather;
use agentguard_plan::judge::lockout::{self, AdminReport, admin_reach};
use agentguard_plan::model::finding::Finding;
use agentguard_pve::firewall::{Backend, NodeFirewall};
use anyhow::Result;
use ipnetwork::IpNetwork;
use serde::Serialize;

/// The result of `datacenter check`.
#[derive(Serialize)]
pub struct DatacenterCheck {
    pub enabled: bool,
    pub backend: Backend,
    pub local_network: Vec<IpNetwork>,
    pub ssh_ports: Vec<u16>,
    pub admins: Vec<AdminReport>,
    pub findings: Vec<Finding>,
}

/// Evaluates whether each admin can reach the node. Returns one report per admin, and the lockout
/// findings.
pub(super) fn judge(
    firewall: &NodeFirewall,
    admins: &AdminAccess,
) -> (Vec<AdminReport>, Vec<Finding>) {
    let reports = admins
        .list()
        .iter()
        .map(|admin| admin_reach(firewall, admin, &admins.ssh_ports))
        .collect();
    (
        reports,
        lockout::judge(firewall, &admins.admins, &admins.ssh_ports, true),
    )
}

/// Checks who could reach this node with the datacenter firewall enabled. If `from` is empty, the
/// administrators' addresses are checked.
pub fn check(from: &[IpNetwork]) -> Result<DatacenterCheck> {
    let node = &gather::node()?;
    let firewall = gather::firewall(node)?;
    let admins = AdminAccess::discover(node, from)?;
    let (reports, mut findings) = judge(&firewall, &admins);
    // Report errors in the policy file, because its `admins` key may have been ignored as a result.
    if from.is_empty() {
        findings.extend_from_slice(node.policy.global_errors());
    }
    Ok(DatacenterCheck {
        enabled: firewall.enabled(),
        backend: firewall.backend(),
        local_network: firewall.local_network().to_vec(),
        ssh_ports: admins.ssh_ports,
        admins: reports,
        findings,
    })
}
