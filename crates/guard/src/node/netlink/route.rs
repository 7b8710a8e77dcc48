//! Links, addresses, routes and neighbours, over rtnetlink.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::{Context, Result};
use ipnetwork::IpNetwork;
use nix::errno::Errno;
use nix::libc;
use nix::sys::socket::SockProtocol;

use agentguard_plan::model::facts::{Link, NodeAddress, NodeRoute};
use agentguard_pve::id::Mac;
use agentguard_sys::netlink::{
    Attributes, DUMP, GET, NetlinkSocket, attribute, bytes_at, text, text_attribute,
};

/// The sizes of `ifinfomsg`, `ifaddrmsg`, `rtmsg` and `ndmsg`.
const LINK_HEADER: usize = 16;
const ADDRESS_HEADER: usize = 8;
const ROUTE_HEADER: usize = 12;
const NEIGHBOUR_HEADER: usize = 12;
const IFLA_BR_STP_STATE: u16 = 5;

fn ip(bytes: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(bytes)
        .map(IpAddr::from)
        .or(<[u8; 16]>::try_from(bytes).map(IpAddr::from))
        .ok()
}

fn number(attributes: Attributes, kind: u16) -> Option<u32> {
    attributes.array(kind).map(u32::from_ne_bytes)
}

/// Returns the interface index, which is at the same offset in every header except `rtmsg`.
fn index_in(body: &[u8]) -> Option<u32> {
    bytes_at(body, 4).map(u32::from_ne_bytes)
}

fn link_header(index: u32, flags: u32, change: u32) -> Vec<u8> {
    [0, index, flags, change].map(u32::to_ne_bytes).concat()
}

pub fn parse_link(body: &[u8]) -> Option<Link> {
    let attributes = Attributes::after(LINK_HEADER, body);
    let info = attributes.nested(libc::IFLA_LINKINFO);
    let kind = info.text(libc::IFLA_INFO_KIND).unwrap_or_default();
    Some(Link {
        index: index_in(body)?,
        name: attributes.text(libc::IFLA_IFNAME)?,
        altnames: attributes
            .nested(libc::IFLA_PROP_LIST)
            .map(|(_, name)| text(name))
            .collect(),
        mac: attributes.get(libc::IFLA_ADDRESS).and_then(Mac::from_bytes),
        up: u32::from_ne_bytes(bytes_at(body, 8)?) & libc::IFF_UP as u32 != 0,
        group: number(attributes, libc::IFLA_GROUP).unwrap_or_default(),
        peer: number(attributes, libc::IFLA_LINK),
        master: number(attributes, libc::IFLA_MASTER),
        master_kind: info.text(libc::IFLA_INFO_SLAVE_KIND).unwrap_or_default(),
        stp: kind == "bridge"
            && number(info.nested(libc::IFLA_INFO_DATA), IFLA_BR_STP_STATE)
                .is_some_and(|state| state != 0),
        kind,
    })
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
    socket: NetlinkSocket,
    names: BTreeMap<u32, String>,
}

impl Rtnetlink {
    pub fn open() -> Result<Self> {
        let socket = NetlinkSocket::open(SockProtocol::NetlinkRoute, 0)
            .context("cannot open a netlink socket")?;
        Ok(Self {
            socket,
            names: BTreeMap::new(),
        })
    }

    fn one_link(&mut self, request: Vec<u8>) -> Result<Option<Link>> {
        match self.socket.request(libc::RTM_GETLINK, GET, request) {
            // A name that is too long cannot exist either.
            Err(Errno::ENODEV | Errno::ERANGE | Errno::EINVAL) => Ok(None),
            answer => {
                let bodies = answer.context("cannot read a network interface")?;
                Ok(bodies.first().and_then(|body| parse_link(body)))
            }
        }
    }

    pub fn link(&mut self, name: &str) -> Result<Option<Link>> {
        if name.len() >= libc::IFNAMSIZ {
            return Ok(None);
        }
        self.one_link(
            [
                link_header(0, 0, 0),
                text_attribute(libc::IFLA_IFNAME, name),
            ]
            .concat(),
        )
    }

    pub fn link_at(&mut self, index: u32) -> Result<Option<Link>> {
        self.one_link(link_header(index, 0, 0))
    }

    pub fn links(&mut self) -> Result<Vec<Link>> {
        let bodies = self.dump(libc::RTM_GETLINK, LINK_HEADER, "network interfaces")?;
        Ok(bodies.iter().filter_map(|body| parse_link(body)).collect())
    }

    pub fn set_up(&mut self, link: &Link, up: bool) -> Result<()> {
        let request = link_header(link.index, up.into(), libc::IFF_UP as u32);
        self.socket
            .request(libc::RTM_SETLINK, GET, request)
            .map(drop)
            .with_context(|| format!("cannot set the link state of {}", link.name))
    }

    /// Moves a link into a device group. It is not an error if the link has been deleted.
    pub fn set_group(&mut self, link: &Link, group: u32) -> Result<()> {
        let request = [
            link_header(link.index, 0, 0),
            attribute(libc::IFLA_GROUP, &group.to_ne_bytes()),
        ]
        .concat();
        match self.socket.request(libc::RTM_SETLINK, GET, request) {
            Ok(_) | Err(Errno::ENODEV) => Ok(()),
            Err(error) => {
                Err(error).with_context(|| format!("cannot set the device group of {}", link.name))
            }
        }
    }

    fn dump(&mut self, kind: u16, header: usize, what: &str) -> Result<Vec<Vec<u8>>> {
        self.socket
            .request(kind, DUMP, vec![0; header])
            .with_context(|| format!("cannot read the {what}"))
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
        let bodies = self.dump(libc::RTM_GETADDR, ADDRESS_HEADER, "node's addresses")?;
        let address = |body: &Vec<u8>| {
            let attributes = Attributes::after(ADDRESS_HEADER, body);
            let local = attributes
                .get(libc::IFA_LOCAL)
                .or(attributes.get(libc::IFA_ADDRESS))
                .and_then(ip)?;
            if is_link_local(local) {
                return None;
            }
            let network = IpNetwork::new(local, *body.get(1)?).ok()?;
            Some(NodeAddress {
                interface: self.name(index_in(body)?),
                network,
            })
        };
        Ok(bodies.iter().filter_map(address).collect())
    }

    /// Returns the unicast routes of all routing tables.
    pub fn routes(&mut self) -> Result<Vec<NodeRoute>> {
        let bodies = self.dump(libc::RTM_GETROUTE, ROUTE_HEADER, "node's routes")?;
        let route = |body: &Vec<u8>| {
            let [family, prefix, _, _, table, _, _, kind] = bytes_at(body, 0)?;
            let attributes = Attributes::after(ROUTE_HEADER, body);
            let default = match family.into() {
                libc::AF_INET => Ipv4Addr::UNSPECIFIED.into(),
                libc::AF_INET6 => Ipv6Addr::UNSPECIFIED.into(),
                _ => return None,
            };
            let to = attributes
                .get(libc::RTA_DST)
                .and_then(ip)
                .unwrap_or(default);
            if kind != libc::RTN_UNICAST || is_link_local(to) {
                return None;
            }
            let to = IpNetwork::new(to, prefix).ok()?;
            let interface = self.name(number(attributes, libc::RTA_OIF)?);
            Some(NodeRoute {
                interface,
                to,
                via: attributes.get(libc::RTA_GATEWAY).and_then(ip),
                main: table == libc::RT_TABLE_MAIN,
            })
        };
        Ok(bodies.iter().filter_map(route).collect())
    }

    /// Looks up the route to an address, without sending any packet.
    pub fn route_to(&mut self, address: IpAddr) -> Option<RouteLookup> {
        let (family, octets) = match address {
            IpAddr::V4(address) => (libc::AF_INET, address.octets().to_vec()),
            IpAddr::V6(address) => (libc::AF_INET6, address.octets().to_vec()),
        };
        let mut request = vec![family as u8, (octets.len() * 8) as u8];
        request.resize(ROUTE_HEADER, 0);
        request.extend(attribute(libc::RTA_DST, &octets));
        let answer = self.socket.request(libc::RTM_GETROUTE, GET, request).ok()?;
        let attributes = Attributes::after(ROUTE_HEADER, answer.first()?);
        Some(RouteLookup {
            interface: self.name(number(attributes, libc::RTA_OIF)?),
            via: attributes.get(libc::RTA_GATEWAY).and_then(ip),
            source: attributes.get(libc::RTA_PREFSRC).and_then(ip),
        })
    }

    pub fn neighbours(&mut self) -> Result<Vec<Neighbour>> {
        let neighbour = |body: &Vec<u8>| {
            let attributes = Attributes::after(NEIGHBOUR_HEADER, body);
            let address = ip(attributes.get(libc::NDA_DST)?)?;
            let mac = Mac::from_bytes(attributes.get(libc::NDA_LLADDR)?)?;
            let reachable = u16::from_ne_bytes(bytes_at(body, 8)?) & libc::NUD_REACHABLE != 0;
            Some(Neighbour {
                address,
                mac,
                reachable,
            })
        };
        let bodies = self.dump(libc::RTM_GETNEIGH, NEIGHBOUR_HEADER, "node's neighbours")?;
        Ok(bodies.iter().filter_map(neighbour).collect())
    }

    /// Returns a neighbour's MAC address from the neighbour table of this interface.
    pub fn mac_of(&mut self, address: Ipv4Addr, interface: &str) -> Result<Option<Mac>> {
        let Some(link) = self.link(interface)? else {
            return Ok(None);
        };
        let header = [
            [libc::AF_INET as u8, 0, 0, 0],
            link.index.to_ne_bytes(),
            [0; 4],
        ]
        .concat();
        match self.socket.request(
            libc::RTM_GETNEIGH,
            GET,
            [header, attribute(libc::NDA_DST, &address.octets())].concat(),
        ) {
            Err(Errno::ENOENT) => Ok(None),
            answer => {
                let bodies = answer.context("cannot read the node's neighbours")?;
                let mac = bodies.first().and_then(|body| {
                    Attributes::after(NEIGHBOUR_HEADER, body).get(libc::NDA_LLADDR)
                });
                Ok(mac.and_then(Mac::from_bytes))
            }
        }
    }

    /// Returns the names of the bridge ports on which the MAC address was learned.
    pub fn ports_of(&mut self, mac: Mac) -> Result<Vec<String>> {
        let mut request = vec![0; NEIGHBOUR_HEADER];
        request[0] = libc::AF_BRIDGE as u8;
        let bodies = self
            .socket
            .request(libc::RTM_GETNEIGH, DUMP, request)
            .context("cannot read the bridge forwarding database")?;
        let seen = bodies.iter().filter(|body| {
            Attributes::after(NEIGHBOUR_HEADER, body).array(libc::NDA_LLADDR) == Some(mac.octets())
        });
        Ok(seen
            .filter_map(|body| index_in(body))
            .map(|index| self.name(index))
            .collect())
    }
}

fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}
