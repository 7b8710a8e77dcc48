//! What is known about the node and a container when they are judged.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};

use ipnetwork::IpNetwork;

use agentguard_pve::id::{Mac, Vmid};
use agentguard_pve::property::IdRange;
use agentguard_pve::storage::split_snippet;

use super::cluster::ClusterNetworks;

pub const BINARY: &str = "/usr/sbin/agentguard";
/// The program to which the snippet links.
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

/// Whether a `hookscript` value names agentguard, on whichever storage.
pub fn is_our_hookscript(volume: &str) -> bool {
    split_snippet(volume).is_some_and(|(_, name)| name == "agentguard")
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    pub interface: String,
    pub network: IpNetwork,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    pub interface: String,
    pub to: IpNetwork,
    pub via: Option<IpAddr>,
    /// False for a route in any table but `main`.
    pub main: bool,
}

/// The node's place in the network.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Surroundings {
    pub addresses: Vec<Address>,
    pub routes: Vec<Route>,
    pub resolvers: Vec<IpAddr>,
    /// The addresses at which the cluster's nodes reach each other.
    pub peers: Vec<IpAddr>,
    pub cluster: ClusterNetworks,
    pub storage_servers: Vec<IpAddr>,
    /// Peers and storage servers whose names did not resolve.
    pub unresolved: Vec<String>,
}

impl Surroundings {
    pub fn is_own(&self, address: IpAddr) -> bool {
        self.addresses.iter().any(|own| own.network.ip() == address)
    }

    /// Whether the address is of this node or a peer.
    pub fn is_in_cluster(&self, address: IpAddr) -> bool {
        address.is_loopback() || self.is_own(address) || self.peers.contains(&address)
    }

    /// The node's IPv4 addresses, without loopback.
    pub fn own_ipv4(&self) -> impl Iterator<Item = Ipv4Addr> {
        self.addresses
            .iter()
            .filter_map(|own| ipv4(own.network.ip()))
            .filter(|own| !own.is_loopback())
    }

    /// Every IPv4 address at which Proxmox may answer, on this node or another.
    pub fn node_addresses(&self) -> impl Iterator<Item = Ipv4Addr> {
        let peers = self.peers.iter().copied().filter_map(ipv4);
        self.own_ipv4()
            .chain(peers)
            .chain(self.cluster.node_addresses())
    }

    /// Whether a name that did not resolve, or a damaged file, may hide something local.
    pub fn is_incomplete(&self) -> bool {
        !self.unresolved.is_empty() || !self.cluster.damaged.is_empty()
    }

    /// The node's default gateway, if it is reached through this bridge.
    pub fn gateway_on(&self, bridge: &str) -> Option<Ipv4Addr> {
        let defaults = self
            .routes
            .iter()
            .filter(|route| route.main && route.to.prefix() == 0 && route.interface == bridge);
        defaults.filter_map(|route| route.via).find_map(ipv4)
    }
}

/// The rules that Proxmox's firewall has in the kernel.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ProxmoxRules {
    Absent,
    /// It has rules for these veths.
    For(BTreeSet<String>),
    /// Nobody looked for the container's own: it is not running, or on another node.
    Unchecked,
}

pub fn ipv4(address: IpAddr) -> Option<Ipv4Addr> {
    match address {
        IpAddr::V4(address) => Some(address),
        IpAddr::V6(_) => None,
    }
}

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
    /// The kind of its master. Empty if it has none.
    pub master_kind: String,
    /// For a bridge, whether it runs the spanning tree protocol.
    pub stp: bool,
}

/// A container's first process, as the kernel sees it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Process {
    /// Its `uid_map` and `gid_map`.
    pub ids: Vec<IdRange>,
    pub shares_node_network: bool,
    /// The links in its network namespace.
    pub inside: Vec<Link>,
    /// The node's ends of its veths.
    pub outside: Vec<Link>,
}
