//! The facts about the node and a container that the checks evaluate.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};

use ipnetwork::IpNetwork;

use agentguard_pve::id::{Mac, Vmid};
use agentguard_pve::property::IdRange;
use agentguard_pve::storage::split_snippet;

use super::cluster::ClusterNetworks;

pub const BINARY: &str = "/usr/sbin/agentguard";
/// The program to which the hookscript snippet links.
pub const HOOK_BINARY: &str = "/usr/lib/agentguard/agentguard-hook";
pub const SERVICE: &str = "agentguard.service";
pub const HOOKSCRIPT: &str = "local:snippets/agentguard";
pub const POLICY_FILE: &str = "/etc/pve/agentguard.toml";

pub fn config_file(vmid: Vmid) -> String {
    format!("/etc/pve/lxc/{vmid}.conf")
}

pub fn firewall_file(vmid: Vmid) -> String {
    format!("/etc/pve/firewall/{vmid}.fw")
}

/// Returns whether a `hookscript` value refers to agentguard, on any storage.
pub fn is_agentguard_hookscript(volume: &str) -> bool {
    split_snippet(volume).is_some_and(|(_, name)| name == "agentguard")
}

/// An IP address on one of the node's interfaces.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeAddress {
    pub interface: String,
    pub network: IpNetwork,
}

/// A route in one of the node's routing tables.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeRoute {
    pub interface: String,
    pub to: IpNetwork,
    pub via: Option<IpAddr>,
    /// Whether the route is in the `main` table.
    pub main: bool,
}

/// The node's network configuration, and the hosts that the node depends on.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeNetwork {
    pub addresses: Vec<NodeAddress>,
    pub routes: Vec<NodeRoute>,
    pub resolvers: Vec<IpAddr>,
    /// The addresses at which the cluster's nodes reach each other.
    pub peers: Vec<IpAddr>,
    pub cluster: ClusterNetworks,
    pub storage_servers: Vec<IpAddr>,
    /// Peers and storage servers whose names did not resolve.
    pub unresolved: Vec<String>,
}

impl NodeNetwork {
    pub fn is_node_address(&self, address: IpAddr) -> bool {
        self.addresses
            .iter()
            .any(|local| local.network.ip() == address)
    }

    /// Returns whether the address belongs to this node or another cluster node.
    pub fn is_in_cluster(&self, address: IpAddr) -> bool {
        address.is_loopback() || self.is_node_address(address) || self.peers.contains(&address)
    }

    /// Returns the node's IPv4 addresses, excluding loopback.
    pub fn local_ipv4_addresses(&self) -> impl Iterator<Item = Ipv4Addr> {
        self.addresses
            .iter()
            .filter_map(|address| ipv4(address.network.ip()))
            .filter(|address| !address.is_loopback())
    }

    /// Returns every IPv4 address on which Proxmox may listen, on this node or another.
    pub fn node_addresses(&self) -> impl Iterator<Item = Ipv4Addr> {
        let peers = self.peers.iter().copied().filter_map(ipv4);
        self.local_ipv4_addresses()
            .chain(peers)
            .chain(self.cluster.node_addresses())
    }

    /// Returns whether local addresses may be missing because of an unresolved name or a damaged
    /// file.
    pub fn is_incomplete(&self) -> bool {
        !self.unresolved.is_empty() || !self.cluster.damaged.is_empty()
    }

    /// Returns the node's default gateway, if it is reached through this bridge.
    pub fn gateway_on(&self, bridge: &str) -> Option<Ipv4Addr> {
        let defaults = self
            .routes
            .iter()
            .filter(|route| route.main && route.to.prefix() == 0 && route.interface == bridge);
        defaults.filter_map(|route| route.via).find_map(ipv4)
    }
}

/// The rules that the Proxmox firewall has loaded into the kernel.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ProxmoxRules {
    Absent,
    /// Rules are loaded for these veths.
    For(BTreeSet<String>),
    /// The container's rules were not checked, because it is stopped or on another node.
    Unchecked,
}

pub fn ipv4(address: IpAddr) -> Option<Ipv4Addr> {
    match address {
        IpAddr::V4(address) => Some(address),
        IpAddr::V6(_) => None,
    }
}

/// A network interface, as reported by the kernel.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub altnames: Vec<String>,
    /// `veth`, `bridge`, `openvswitch` and so on. Empty for hardware and loopback.
    pub kind: String,
    pub mac: Option<Mac>,
    pub up: bool,
    /// The device group, which is 0 by default.
    pub group: u32,
    /// For a veth, the index of its other end.
    pub peer: Option<u32>,
    pub master: Option<u32>,
    /// The kind of the master interface. Empty if there is no master.
    pub master_kind: String,
    /// For a bridge, whether it runs the spanning tree protocol.
    pub stp: bool,
}

/// The kernel's view of a container's init process.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct InitProcess {
    /// The process's `uid_map` and `gid_map`.
    pub ids: Vec<IdRange>,
    pub shares_node_network: bool,
    /// The interfaces in the process's network namespace.
    pub inside: Vec<Link>,
    /// The node-side ends of the container's veth pairs.
    pub outside: Vec<Link>,
}
