//! Converts the kernel's links, addresses, routes and neighbours to the facts that the checks use.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};

use anyhow::{Context, Result};
use ipnetwork::IpNetwork;

use agentguard_plan::model::facts::{Link, NodeAddress, NodeRoute};
use agentguard_pve::id::Mac;
use agentguard_sys::netlink::route::{Interface, RouteSocket};

fn to_link(interface: Interface) -> Link {
    Link {
        index: interface.index,
        name: interface.name,
        altnames: interface.altnames,
        kind: interface.kind,
        mac: Mac::from_bytes(&interface.hardware_address),
        up: interface.up,
        group: interface.group,
        peer: interface.peer,
        master: interface.master,
        master_kind: interface.master_kind,
        stp: interface.stp,
    }
}

/// An entry in the neighbour table.
pub struct Neighbour {
    pub address: IpAddr,
    pub mac: Mac,
    /// Whether the neighbour responded recently. Other entries can remain indefinitely after their
    /// host is gone.
    pub reachable: bool,
}

/// The result of a route lookup for one address.
pub struct RouteLookup {
    pub interface: String,
    pub via: Option<IpAddr>,
    pub source: Option<IpAddr>,
}

/// An rtnetlink client that caches interface names.
pub struct Rtnetlink {
    socket: RouteSocket,
    names: BTreeMap<u32, String>,
}

impl Rtnetlink {
    pub fn open() -> Result<Self> {
        let socket = RouteSocket::open().context("cannot open a netlink socket")?;
        Ok(Self {
            socket,
            names: BTreeMap::new(),
        })
    }

    pub fn link(&mut self, name: &str) -> Result<Option<Link>> {
        let interface = self
            .socket
            .interface_named(name)
            .context("cannot read a network interface")?;
        Ok(interface.map(to_link))
    }

    pub fn link_at(&mut self, index: u32) -> Result<Option<Link>> {
        let interface = self
            .socket
            .interface_at(index)
            .context("cannot read a network interface")?;
        Ok(interface.map(to_link))
    }

    pub fn links(&mut self) -> Result<Vec<Link>> {
        let interfaces = self
            .socket
            .interfaces()
            .context("cannot read the network interfaces")?;
        Ok(interfaces.into_iter().map(to_link).collect())
    }

    pub fn set_up(&mut self, link: &Link, up: bool) -> Result<()> {
        self.socket
            .set_up(link.index, up)
            .with_context(|| format!("cannot set the link state of {}", link.name))
    }

    /// Moves a link into a device group. It is not an error if the link has been deleted.
    pub fn set_group(&mut self, link: &Link, group: u32) -> Result<()> {
        self.socket
            .set_group(link.index, group)
            .with_context(|| format!("cannot set the device group of {}", link.name))
    }

    fn name(&mut self, index: u32) -> String {
        if !self.names.contains_key(&index) {
            let name = self.link_at(index).ok().flatten().map(|link| link.name);
            self.names.insert(index, name.unwrap_or_default());
        }
        self.names.get(&index).cloned().unwrap_or_default()
    }

    /// Returns all addresses except IPv6 link-local ones, which every bridge has and which are not
    /// needed.
    pub fn addresses(&mut self) -> Result<Vec<NodeAddress>> {
        let entries = self
            .socket
            .addresses()
            .context("cannot read the node's addresses")?;
        let mut addresses = Vec::new();
        for entry in entries {
            if is_link_local(entry.address) {
                continue;
            }
            addresses.push(NodeAddress {
                interface: self.name(entry.interface),
                network: IpNetwork::new(entry.address, entry.prefix)?,
            });
        }
        Ok(addresses)
    }

    /// Returns the unicast routes of all routing tables. A multipath route yields one route for
    /// each next hop.
    pub fn routes(&mut self) -> Result<Vec<NodeRoute>> {
        let entries = self
            .socket
            .routes()
            .context("cannot read the node's routes")?;
        let mut routes = Vec::new();
        for entry in entries {
            if is_link_local(entry.destination) {
                continue;
            }
            let to = IpNetwork::new(entry.destination, entry.prefix)?;
            routes.extend(entry.next_hops.iter().map(|hop| NodeRoute {
                interface: self.name(hop.interface),
                to,
                via: hop.gateway,
                main: entry.is_in_main_table,
            }));
        }
        Ok(routes)
    }

    /// Looks up the route to an address, without sending any packet.
    pub fn route_to(&mut self, address: IpAddr) -> Option<RouteLookup> {
        let route = self.socket.route_to(address).ok()??;
        let hop = route.next_hops.first()?;
        Some(RouteLookup {
            interface: self.name(hop.interface),
            via: hop.gateway,
            source: route.source,
        })
    }

    pub fn neighbours(&mut self) -> Result<Vec<Neighbour>> {
        let entries = self
            .socket
            .neighbours()
            .context("cannot read the node's neighbours")?;
        let neighbours = entries.into_iter().filter_map(|entry| {
            Some(Neighbour {
                address: entry.address?,
                mac: Mac::from_bytes(&entry.hardware_address)?,
                reachable: entry.reachable,
            })
        });
        Ok(neighbours.collect())
    }

    /// Returns a neighbour's MAC address from the neighbour table of this interface.
    pub fn mac_of(&mut self, address: Ipv4Addr, interface: &str) -> Result<Option<Mac>> {
        let Some(link) = self.link(interface)? else {
            return Ok(None);
        };
        let entry = self
            .socket
            .neighbour(link.index, address)
            .context("cannot read the node's neighbours")?;
        Ok(entry.and_then(|entry| Mac::from_bytes(&entry.hardware_address)))
    }

    /// Returns the names of the bridge ports on which the MAC address was learned.
    pub fn ports_of(&mut self, mac: Mac) -> Result<Vec<String>> {
        let entries = self
            .socket
            .forwarding_database()
            .context("cannot read the bridge forwarding database")?;
        Ok(entries
            .iter()
            .filter(|entry| entry.hardware_address == mac.octets())
            .map(|entry| self.name(entry.interface))
            .collect())
    }
}

fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}
