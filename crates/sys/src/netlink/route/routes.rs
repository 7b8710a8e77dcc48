//! Reads the routing tables.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use netlink_packet_route::AddressFamily;
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteHeader, RouteMessage, RouteMessageBuffer,
    RouteNextHopBuffer, RouteType,
};
use nix::libc;

use super::{RouteSocket, decode, is_about_ip, only, retain};
use crate::netlink::{Attributes, DUMP, GET, bytes_at};

const RTA_NH_ID: u16 = 30;

/// One path of a route.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NextHop {
    pub interface: u32,
    /// The gateway, if there is one in the route's own address family.
    pub gateway: Option<IpAddr>,
}

/// An IPv4 or IPv6 route.
#[derive(Debug, PartialEq, Eq)]
pub struct RouteEntry {
    pub destination: IpAddr,
    pub prefix: u8,
    pub is_in_main_table: bool,
    /// The preferred source address.
    pub source: Option<IpAddr>,
    pub next_hops: Vec<NextHop>,
    pub(super) is_unicast: bool,
    /// The id of the nexthop object that the route uses.
    pub(super) nexthop_object: Option<u32>,
}

impl RouteEntry {
    /// Returns true if the kernel reported only the id of the route's nexthop object. It does so
    /// when `net.ipv4.nexthop_compat_mode` is 0.
    pub(super) fn is_unresolved(&self) -> bool {
        self.next_hops.is_empty() && self.nexthop_object.is_some()
    }
}

/// Reduces each `rtnexthop` in `RTA_MULTIPATH` to its header and gateway. A malformed remainder is
/// kept, so that the decoder reports it.
fn reduce_next_hops(mut hops: &[u8]) -> Vec<u8> {
    const HEADER: usize = size_of::<RouteNextHopBuffer>();
    let mut reduced = Vec::new();
    while let Some(length) = bytes_at(hops, 0).map(u16::from_ne_bytes).map(usize::from)
        && let Some(attributes) = hops.get(HEADER..length)
    {
        let gateway = retain(Attributes(attributes), only(&[libc::RTA_GATEWAY]));
        reduced.extend(((HEADER + gateway.len()) as u16).to_ne_bytes());
        reduced.extend(&hops[size_of::<u16>()..HEADER]);
        reduced.extend(gateway);
        hops = hops.get(length.next_multiple_of(4)..).unwrap_or_default();
    }
    reduced.extend(hops);
    reduced
}

fn ip(address: &RouteAddress) -> Option<IpAddr> {
    match *address {
        RouteAddress::Inet(address) => Some(address.into()),
        RouteAddress::Inet6(address) => Some(address.into()),
        _ => None,
    }
}

fn next_hop(interface: u32, attributes: &[RouteAttribute]) -> NextHop {
    let gateway = attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Gateway(address) => ip(address),
        _ => None,
    });
    NextHop { interface, gateway }
}

/// Decodes a route. Returns `None` if it is not an IPv4 or IPv6 route.
pub(super) fn parse(body: &[u8]) -> io::Result<Option<RouteEntry>> {
    if !is_about_ip(body) {
        return Ok(None);
    }
    let select = |kind, value: &[u8]| match kind {
        libc::RTA_DST | libc::RTA_OIF | libc::RTA_GATEWAY | libc::RTA_PREFSRC | RTA_NH_ID => {
            Some(value.to_vec())
        }
        libc::RTA_MULTIPATH => Some(reduce_next_hops(value)),
        _ => None,
    };
    let message: RouteMessage = decode(body, size_of::<RouteMessageBuffer>(), select)?;
    let mut route = RouteEntry {
        destination: match message.header.address_family {
            AddressFamily::Inet => Ipv4Addr::UNSPECIFIED.into(),
            _ => Ipv6Addr::UNSPECIFIED.into(),
        },
        prefix: message.header.destination_prefix_length,
        is_in_main_table: message.header.table == RouteHeader::RT_TABLE_MAIN,
        source: None,
        next_hops: Vec::new(),
        is_unicast: message.header.kind == RouteType::Unicast,
        nexthop_object: None,
    };
    for attribute in &message.attributes {
        match attribute {
            RouteAttribute::Destination(address) => {
                route.destination = ip(address).unwrap_or(route.destination)
            }
            RouteAttribute::PrefSource(address) => route.source = ip(address),
            RouteAttribute::NhId(id) => route.nexthop_object = Some(*id),
            RouteAttribute::Oif(index) => {
                route.next_hops.push(next_hop(*index, &message.attributes))
            }
            RouteAttribute::MultiPath(hops) => {
                let hops = hops
                    .iter()
                    .map(|hop| next_hop(hop.interface_index, &hop.attributes));
                route.next_hops.extend(hops);
            }
            _ => {}
        }
    }
    Ok(Some(route))
}

impl RouteSocket {
    /// Returns the unicast routes of all routing tables, each with all of its next hops.
    pub fn routes(&mut self) -> io::Result<Vec<RouteEntry>> {
        let mut routes = Vec::new();
        for body in self.request(libc::RTM_GETROUTE, DUMP, &RouteMessage::default())? {
            routes.extend(parse(&body)?.filter(|route| route.is_unicast));
        }
        self.resolve_nexthop_objects(&mut routes)?;
        Ok(routes)
    }

    /// Asks the kernel how it would route a packet to this address.
    pub fn route_to(&mut self, address: IpAddr) -> io::Result<Option<RouteEntry>> {
        let (family, prefix) = match address {
            IpAddr::V4(_) => (AddressFamily::Inet, 32),
            IpAddr::V6(_) => (AddressFamily::Inet6, 128),
        };
        let mut request = RouteMessage::default();
        request.header.address_family = family;
        request.header.destination_prefix_length = prefix;
        request.attributes = vec![RouteAttribute::Destination(address.into())];
        let bodies = self.request(libc::RTM_GETROUTE, GET, &request)?;
        let mut route = bodies.first().map_or(Ok(None), |body| parse(body))?;
        self.resolve_nexthop_objects(route.as_mut_slice())?;
        Ok(route)
    }
}
