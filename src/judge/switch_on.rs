//! What else the datacenter firewall would break, besides the admin's way in.

use std::net::IpAddr;

use crate::model::finding::Finding;
use crate::model::text::join;
use crate::pve::firewall::{CLUSTER_FW, NodeFirewall, Probe, Protocol, State};
use crate::pve::id::Vmid;

pub struct Input<'a> {
    pub firewall: &'a NodeFirewall,
    /// The other nodes.
    pub peers: &'a [IpAddr],
    pub runs_ceph: bool,
    pub serves_nfs: bool,
    pub mounts_nfs: bool,
    /// Unguarded guests whose own firewall is switched on.
    pub waiting_guests: &'a [Vmid],
}

pub fn judge(input: &Input) -> Vec<Finding> {
    let is_open = |peer: &IpAddr, port| {
        let probe = Probe {
            source: (*peer).into(),
            destination: None,
            interface: None,
            protocol: Protocol::Tcp,
            port,
        };
        input.firewall.reach(&probe).state == State::Open
    };
    let rule = |macro_name: &str, who: &str| {
        format!("add 'IN {macro_name} -source {who}' under [RULES] in {CLUSTER_FW}")
    };
    let mut findings = Vec::new();
    let ceph_passes = !input.peers.is_empty()
        && input.peers.iter().all(|peer| [3300, 6789, 6800].into_iter().all(|port| is_open(peer, port)));
    if input.runs_ceph && !ceph_passes {
        let finding = Finding::warn("ceph", "Ceph runs here, and Proxmox opens none of its ports by itself");
        findings.push(finding.fix(rule("Ceph(ACCEPT)", "CEPH-NETWORK")));
    }
    if input.serves_nfs {
        let finding = Finding::warn("nfs", "this node serves NFS, and its clients need a rule");
        findings.push(finding.fix(rule("ACCEPT -p tcp -dport 111,2049", "CLIENTS")));
    } else if input.mounts_nfs {
        let finding =
            Finding::warn("nfs", "this node mounts NFS, whose server calls back for locks and delegations");
        findings.push(finding.fix(format!("use NFS 4.1 or later, or {}", rule("ACCEPT", "SERVER"))));
    }
    if !input.waiting_guests.is_empty() {
        let message =
            format!("the firewall rules of these guests begin to apply: {}", join(input.waiting_guests));
        findings
            .push(Finding::warn("guest-rules", message).fix("look them over under Firewall in the web UI"));
    }
    findings
}
