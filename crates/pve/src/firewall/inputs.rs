//! The inputs that determine the node's firewall, and the facts derived from its network
//! configuration alone.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnetwork::IpNetwork;

use super::addresses::{AddressSet, IpFamily, Span, canonical};
use super::file::Backend;
use super::release::Release;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InterfaceAddress {
    pub name: String,
    /// The address with its host bits, such as 192.168.10.5/24.
    pub address: IpNetwork,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InterfaceRoute {
    pub network: IpNetwork,
    pub interface: String,
}

/// The files and node state needed to evaluate the Proxmox firewall.
#[derive(Clone, Debug, Default)]
pub struct Inputs {
    pub cluster_fw: Option<Vec<u8>>,
    pub host_fw: Option<Vec<u8>>,
    pub host_fw_path: String,
    /// The text of `/etc/services`.
    pub services: String,
    /// The addresses of the node's hostname, in the order that `getaddrinfo` returns them.
    pub hostname_addresses: Vec<IpAddr>,
    pub interfaces: Vec<InterfaceAddress>,
    /// The main routing table, in any order.
    pub routes: Vec<InterfaceRoute>,
    /// Pairs of an alternative interface name and the real name. Empty on PVE 8, which does not
    /// resolve alternative names.
    pub altnames: Vec<(String, String)>,
    /// Whether `/usr/libexec/proxmox/proxmox-firewall` is executable.
    pub nftables_installed: bool,
    /// The version of the proxmox-firewall package. Versions before 1.2.3 behave differently.
    /// `None` is treated as the current version.
    pub nftables_version: Option<[u32; 3]>,
    /// The path and content of the firewall file of each guest on this node. Only the nftables back
    /// end needs them.
    pub guest_fws: Vec<(String, Vec<u8>)>,
    /// Seconds since the epoch.
    pub now: u64,
}

fn v4(address: [u8; 4], prefix: u8) -> Option<IpNetwork> {
    IpNetwork::new(Ipv4Addr::from(address).into(), prefix).ok()
}

fn v6(start: [u16; 3], prefix: u8) -> Option<IpNetwork> {
    IpNetwork::new(
        Ipv6Addr::new(start[0], start[1], start[2], 0, 0, 0, 0, 0).into(),
        prefix,
    )
    .ok()
}

pub(super) fn is_tailscale(interface: &str) -> bool {
    interface.starts_with("tailscale")
}

fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}

impl Inputs {
    pub(super) fn release(&self, backend: Backend) -> Release {
        match backend {
            Backend::Iptables => Release(None),
            Backend::Nftables => Release(self.nftables_version),
        }
    }

    /// Returns the local network that Proxmox detects if there is no `local_network` alias.
    pub(super) fn detect_local_network(&self, backend: Backend) -> Vec<IpNetwork> {
        if backend == Backend::Iptables {
            return self
                .route_to_hostname()
                .or(v4([127, 0, 0, 0], 8))
                .into_iter()
                .collect();
        }
        let holds_hostname = |network: &IpNetwork| {
            self.hostname_addresses
                .iter()
                .any(|&ip| network.contains(ip))
        };
        let mut networks: Vec<_> = self
            .interfaces
            .iter()
            .map(|interface| canonical(interface.address))
            .filter(holds_hostname)
            .collect();
        networks.sort_unstable();
        networks.dedup();
        networks
    }

    /// Returns the first route to the hostname's address that `/proc/net` lists. For IPv4 that is
    /// the route with the lowest start address, which can be a wide route through a gateway. For
    /// IPv6 it is the most specific route.
    fn route_to_hostname(&self) -> Option<IpNetwork> {
        let address = *self
            .hostname_addresses
            .iter()
            .find(|address| !address.is_loopback())?;
        let covering = self
            .routes
            .iter()
            .map(|route| canonical(route.network))
            .filter(|n| n.contains(address));
        match address {
            IpAddr::V4(_) => covering
                .filter(|n| n.prefix() >= 8)
                .min_by_key(|n| (n.ip(), Reverse(n.prefix()))),
            IpAddr::V6(_) => covering
                .filter(|n| n.prefix() > 0)
                .max_by_key(IpNetwork::prefix),
        }
    }

    /// Returns whether `source` is a loopback address or one of the node's addresses.
    pub(super) fn is_node_address(&self, source: IpNetwork) -> bool {
        let own = self
            .interfaces
            .iter()
            .map(|interface| IpNetwork::from(interface.address.ip()));
        let loopback = v4([127, 0, 0, 0], 8)
            .into_iter()
            .chain([IpAddr::from(Ipv6Addr::LOCALHOST).into()]);
        own.chain(loopback)
            .any(|own| Span::from(own).covers(source.into()))
    }

    pub(super) fn has_tailscale(&self) -> bool {
        self.interfaces
            .iter()
            .any(|interface| is_tailscale(&interface.name))
    }

    /// Returns whether `source` may be a Tailscale peer. Tailscale keeps its routes out of the main
    /// table, so its well-known address ranges are checked too.
    pub(super) fn may_be_tailnet(&self, source: IpNetwork) -> bool {
        let ranges = [v4([100, 64, 0, 0], 10), v6([0xfd7a, 0x115c, 0xa1e0], 48)];
        let routed = self
            .routes
            .iter()
            .filter(|route| is_tailscale(&route.interface))
            .map(|route| route.network);
        self.has_tailscale()
            && AddressSet::of(ranges.into_iter().flatten().chain(routed)).overlaps(source)
    }

    /// Returns the interfaces that a connection could arrive on, except for loopback and Tailscale.
    pub(super) fn ingress_interfaces(&self) -> Vec<&str> {
        let names = self
            .interfaces
            .iter()
            .map(|interface| &interface.name)
            .chain(self.routes.iter().map(|r| &r.interface));
        let mut names: Vec<&str> = names
            .map(String::as_str)
            .filter(|&name| name != "lo" && !is_tailscale(name))
            .collect();
        names.sort_unstable();
        names.dedup();
        names
    }

    /// Returns the node's addresses that a peer of this family and scope could connect to.
    pub(super) fn destinations(&self, family: IpFamily, link_local: bool) -> Vec<IpAddr> {
        let addresses = self
            .interfaces
            .iter()
            .map(|interface| interface.address.ip());
        addresses
            .filter(|&ip| {
                IpFamily::of(ip) == family
                    && !ip.is_loopback()
                    && (link_local || !is_link_local(ip))
            })
            .collect()
    }

    pub(super) fn destinations_for(&self, source: IpNetwork) -> Vec<IpAddr> {
        self.destinations(IpFamily::of(source.ip()), is_link_local(source.ip()))
    }

    /// Returns every address that another machine could connect from.
    pub(super) fn external_sources(&self, family: IpFamily) -> AddressSet {
        let possible = if self.interfaces.is_empty() || !self.destinations(family, false).is_empty()
        {
            AddressSet::of([Span::all(family)])
        } else if self.destinations(family, true).is_empty() {
            AddressSet::default()
        } else {
            AddressSet::of(v6([0xfe80, 0, 0], 10))
        };
        let special = [
            v4([0, 0, 0, 0], 8),
            v4([127, 0, 0, 0], 8),
            v4([224, 0, 0, 0], 3),
            v6([0, 0, 0], 127),
            v6([0xff00, 0, 0], 8),
        ];
        let own = self
            .interfaces
            .iter()
            .map(|interface| interface.address.ip().into());
        possible.without(&AddressSet::of(special.into_iter().flatten().chain(own)))
    }
}
