//! The node that these tests share: 192.168.10.5/24 on vmbr0, and 10.0.0.5/24 on vmbr1.
#![allow(clippy::unwrap_used, reason = "only tests use this module")]

use crate::firewall::{
    Backend, Inputs, InterfaceAddress, InterfaceRoute, NodeFirewall, Probe, ProbeProtocol,
    ReachState,
};
use ipnetwork::IpNetwork;

pub const BOTH: [Backend; 2] = [Backend::Iptables, Backend::Nftables];
pub const NEIGHBOUR: &str = "192.168.10.40";
pub const REMOTE: &str = "192.168.20.30";

pub fn net(text: &str) -> IpNetwork {
    text.parse().unwrap()
}

pub fn attach(inputs: &mut Inputs, name: &str, address: &str) {
    inputs.interfaces.push(InterfaceAddress {
        name: name.into(),
        address: net(address),
    });
    inputs.routes.push(InterfaceRoute {
        network: net(address),
        interface: name.into(),
    });
}

pub fn inputs(backend: Backend, cluster_fw: &str, host_fw: &str) -> Inputs {
    let choice = if backend == Backend::Nftables {
        "\n[OPTIONS]\nnftables: 1\n"
    } else {
        ""
    };
    let mut inputs = Inputs {
        cluster_fw: Some(cluster_fw.into()),
        host_fw: Some(format!("{host_fw}{choice}").into()),
        host_fw_path: "/etc/pve/nodes/pve/host.fw".into(),
        services: "ssh 22/tcp\nhttp 80/tcp www # web\nntp 123/udp\nhttps 443/tcp\n".into(),
        hostname_addresses: vec![net("192.168.10.5").ip()],
        nftables_installed: true,
        now: 1_800_000_000,
        ..Inputs::default()
    };
    attach(&mut inputs, "vmbr0", "192.168.10.5/24");
    attach(&mut inputs, "vmbr1", "10.0.0.5/24");
    inputs
}

pub fn firewall(backend: Backend, cluster_fw: &str) -> NodeFirewall {
    NodeFirewall::read(&inputs(backend, cluster_fw, ""))
}

pub fn probe(source: &str, port: u16) -> Probe {
    Probe {
        source: net(source),
        destination: None,
        interface: None,
        protocol: ProbeProtocol::Tcp,
        port,
    }
}

pub fn ssh(firewall: &NodeFirewall, source: &str) -> ReachState {
    firewall.reach(&probe(source, 22)).state
}
