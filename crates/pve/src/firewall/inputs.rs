//! What the node's firewall depends on, and what follows from the network alone.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnetwork::IpNetwork;

use super::addresses::{AddressSet, Family, Span, canonical};
use super::file::Backend;
use super::release::Release;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InterfaceAddress {
    pub name: String,
    /// With its host bits, such as 192.168.10.5/24.
    pub address: IpNetwork,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    pub network: IpNetwork,
    pub interface: String,
}

#[derive(Clone, Debug, Default)]
pub struct Inputs {
    pub cluster_fw: Option<Vec<u8>>,
    pub host_fw: Option<Vec<u8>>,
    pub host_fw_path: String,
    /// The text of `/etc/services`.
    pub services: String,
    /// In the order that `getaddrinfo` gives them.
    pub hostname_addresses: Vec<IpAddr>,
    pub interfaces: Vec<InterfaceAddress>,
    /// The main table, in any order.
    pub routes: Vec<Route>,
    /// Alternative interface names, each with the real one. Empty on PVE 8, which does not resolve them.
    pub altnames: Vec<(String, String)>,
    /// Whether `/usr/libexec/proxmox/proxmox-firewall` is executable.
    pub nftables_installed: bool,
    /// The version of the proxmox-firewall package, which matters before 1.2.3. `None` counts as current.
    pub nftables_version: Option<[u32; 3]>,
    /// The path and content of each of this node's guests' files. Only the nftables back end needs them.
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

    /// The local network when no alias sets it.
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
            .map(|own| canonical(own.address))
            .filter(holds_hostname)
            .collect();
        networks.sort_unstable();
        networks.dedup();
        networks
    }

    /// The first route to the hostname's address that `/proc/net` lists. For IPv4 that is the route with
    /// the lowest start, which can be a wide one through a gateway. For IPv6 it is the most specific.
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

    pub(super) fn is_own(&self, source: IpNetwork) -> bool {
        let own = self
            .interfaces
            .iter()
            .map(|own| IpNetwork::from(own.address.ip()));
        let loopback = v4([127, 0, 0, 0], 8)
            .into_iter()
            .chain([IpAddr::from(Ipv6Addr::LOCALHOST).into()]);
        own.chain(loopback)
            .any(|own| Span::from(own).covers(source.into()))
    }

    pub(super) fn has_tailscale(&self) -> bool {
        self.interfaces.iter().any(|own| is_tailscale(&own.name))
    }

    /// Tailscale keeps its routes out of the main table, so its address ranges count as well.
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

    /// The interfaces that a connection could arrive on.
    pub(super) fn entrances(&self) -> Vec<&str> {
        let names = self
            .interfaces
            .iter()
            .map(|own| &own.name)
            .chain(self.routes.iter().map(|r| &r.interface));
        let mut names: Vec<&str> = names
            .map(String::as_str)
            .filter(|&name| name != "lo" && !is_tailscale(name))
            .collect();
        names.sort_unstable();
        names.dedup();
        names
    }

    /// The node's addresses that a peer of this family and scope could connect to.
    pub(super) fn destinations(&self, family: Family, link_local: bool) -> Vec<IpAddr> {
        let addresses = self.interfaces.iter().map(|own| own.address.ip());
        addresses
            .filter(|&ip| {
                Family::of(ip) == family && !ip.is_loopback() && (link_local || !is_link_local(ip))
            })
            .collect()
    }

    pub(super) fn destinations_for(&self, source: IpNetwork) -> Vec<IpAddr> {
        self.destinations(Family::of(source.ip()), is_link_local(source.ip()))
    }

    /// Every address that another machine could connect from.
    pub(super) fn outsiders(&self, family: Family) -> AddressSet {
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
        let own = self.interfaces.iter().map(|own| own.address.ip().into());
        possible.without(&AddressSet::of(special.into_iter().flatten().chain(own)))
    }
}
