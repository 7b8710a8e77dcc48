//! Predicts what enabling the datacenter firewall would break on any node. This module is
//! read-only.

use std::net::IpAddr;

use anyhow::Result;
use ipnetwork::IpNetwork;

use agentguard_guard::admins::AdminAccess;
use agentguard_guard::gather;
use agentguard_guard::node::host::sessions::{ShellOrigin, TcpSockets};
use agentguard_guard::node::proxmox::{peers, pmxcfs};
use agentguard_plan::command;
use agentguard_plan::judge::facts::Node;
use agentguard_plan::judge::lockout;
use agentguard_plan::model::facts::firewall_file;
use agentguard_plan::model::finding::{Finding, Id};
use agentguard_plan::model::fix::Fix;
use agentguard_plan::model::mark::Mark;
use agentguard_pve::firewall::{
    GuestFirewall, Inputs, InterfaceAddress, InterfaceRoute, NodeFirewall, edit,
};
use agentguard_sys::files;

use super::impact;
use crate::host_firewall::nat;

/// Builds a peer's firewall inputs from its `host.fw`. Returns `None` unless this node shares a
/// subnet with the peer, because the peer's network is otherwise unknown.
fn peer_inputs(local: &Inputs, name: &str, address: IpAddr) -> Result<Option<Inputs>> {
    let Some(shared) = local
        .interfaces
        .iter()
        .find(|interface| interface.address.contains(address))
    else {
        return Ok(None);
    };
    let host_fw_path = format!("/etc/pve/nodes/{name}/host.fw");
    let network = IpNetwork::new(address, shared.address.prefix())?;
    Ok(Some(Inputs {
        host_fw: files::read(&host_fw_path)?,
        host_fw_path,
        hostname_addresses: vec![address],
        interfaces: vec![InterfaceAddress {
            name: shared.name.clone(),
            address: network,
        }],
        routes: vec![InterfaceRoute {
            network,
            interface: shared.name.clone(),
        }],
        ..local.clone()
    }))
}

/// Returns the problems that enabling the datacenter firewall would cause.
pub fn assess(node: &Node) -> Result<Vec<Finding>> {
    let mut inputs = gather::firewall_inputs(node)?;
    let old = inputs.cluster_fw.clone().unwrap_or_default();
    inputs.cluster_fw = Some(edit::set_enable(&old, Some(1))?.unwrap_or(old));
    let firewall = gather::firewall_from(node, inputs.clone())?;
    let admins = AdminAccess::discover(node, &[])?;
    let mut findings = node.policy.global_errors().to_vec();
    findings.extend(lockout::judge(
        &firewall,
        &admins.admins,
        &admins.ssh_ports,
        true,
    ));
    // The `admins` key may be out of date and omit the administrator who is running this command.
    if let Some(ShellOrigin::Direct(from)) = TcpSockets::read().shell_origin()
        && !node.environment.is_in_cluster(from.ip())
        && !admins
            .list()
            .iter()
            .any(|admin| admin.address.contains(from.ip()))
    {
        let caller = AdminAccess::discover(node, &[from.ip().into()])?;
        let mut caller_findings =
            lockout::judge(&firewall, &caller.admins, &caller.ssh_ports, false);
        caller_findings.retain(|finding| !findings.contains(finding));
        findings.extend(caller_findings);
    }

    let mut addresses = Vec::new();
    for (name, member) in peers::members()?
        .into_iter()
        .filter(|(name, _)| *name != node.name)
    {
        let address = member.ip.and_then(|ip| ip.parse().ok());
        addresses.extend(address);
        let peer = match address {
            Some(address) => peer_inputs(&inputs, &name, address)?,
            None => None,
        };
        let Some(peer) = peer else {
            let finding = Finding::warn(
                Id::LockoutUnknown,
                format!("cannot tell from here who could reach node {name}"),
            );
            findings.push(finding.fix(Fix::run(
                "run on that node",
                command!["agentguard", "datacenter", "check"],
            )));
            continue;
        };
        let mut peer_findings = lockout::judge(
            &NodeFirewall::read(&peer),
            &admins.for_other_node(),
            &admins.ssh_ports,
            true,
        );
        peer_findings.retain(|finding| !findings.contains(finding));
        for finding in peer_findings {
            findings.push(Finding {
                message: format!("on node {name}, {}", finding.message),
                ..finding
            });
        }
    }

    let is_waiting = |vmid: &_| {
        let file = files::read(firewall_file(*vmid))
            .ok()
            .flatten()
            .unwrap_or_default();
        Mark::find(&file) == Ok(None) && GuestFirewall::read(&file, &firewall).enabled()
    };
    findings.extend(impact::judge(&impact::FirewallEnableInput {
        firewall: &firewall,
        peers: &addresses,
        runs_ceph: files::read("/etc/pve/ceph.conf")?.is_some(),
        serves_nfs: TcpSockets::read().listens_on(2049)
            || files::read_text("/etc/exports")?
                .lines()
                .any(|line| line.trim_start().starts_with(['/', '"'])),
        mounts_nfs: node.storages.0.iter().any(|storage| storage.kind == "nfs"),
        affected_guests: &pmxcfs::guests()?
            .into_keys()
            .filter(is_waiting)
            .collect::<Vec<_>>(),
    }));
    if nat::needs_conntrack_zone() {
        let finding = Finding::warn(
            Id::Nat,
            "this node has hand-made NAT, which stops working for NICs with firewall=1",
        );
        findings.push(finding.fix(nat::zone_fix(None)));
    }
    Ok(findings)
}
