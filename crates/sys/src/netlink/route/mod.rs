//! An rtnetlink client for interfaces, addresses, routes and neighbours.
//!
//! `netlink-packet-route` encodes and decodes the messages. It rejects a whole message if it cannot
//! parse one attribute, which happens when a newer kernel extends a structure. Each message is
//! therefore reduced to the attributes that are needed before it is decoded. If one of those is
//! malformed, the request fails, because an incomplete list could hide a local network.

mod addresses;
mod interfaces;
mod neighbours;
mod nexthop_objects;
mod routes;
#[cfg(test)]
mod tests;

use std::io::{self, ErrorKind};

use netlink_packet_core::{DecodeError, Emitable, Parseable};
use netlink_packet_route::AddressFamily;

pub use self::addresses::LinkAddress;
pub use self::interfaces::{Interface, LinkEvent};
pub use self::neighbours::NeighbourEntry;
pub use self::routes::{NextHop, RouteEntry};
use super::{Attributes, NetlinkProtocol, NetlinkSocket, attribute};

/// An rtnetlink socket, which stays in the network namespace where it was opened.
pub struct RouteSocket(NetlinkSocket);

impl RouteSocket {
    pub fn open() -> io::Result<Self> {
        NetlinkSocket::open(NetlinkProtocol::Route).map(Self)
    }

    fn request(
        &mut self,
        kind: u16,
        flags: u16,
        message: &impl Emitable,
    ) -> io::Result<Vec<Vec<u8>>> {
        self.0.request(kind, flags, encode(message))
    }
}

fn encode(message: &impl Emitable) -> Vec<u8> {
    let mut body = vec![0; message.buffer_len()];
    message.emit(&mut body);
    body
}

fn invalid(error: impl Into<DecodeError>) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, error.into().to_string())
}

/// Re-encodes the attributes for which `select` returns a value, and omits the others.
fn retain(attributes: Attributes, select: impl Fn(u16, &[u8]) -> Option<Vec<u8>>) -> Vec<u8> {
    attributes
        .filter_map(|(kind, value)| Some(attribute(kind, &select(kind, value)?)))
        .flatten()
        .collect()
}

/// Returns a selector for [`retain`] that keeps the attributes of these kinds unchanged.
fn only(kinds: &[u16]) -> impl Fn(u16, &[u8]) -> Option<Vec<u8>> {
    |kind, value| kinds.contains(&kind).then(|| value.to_vec())
}

/// Decodes a message's fixed header of `header_size` bytes, and the selected attributes.
fn decode<M: Parseable<[u8]>>(
    body: &[u8],
    header_size: usize,
    select: impl Fn(u16, &[u8]) -> Option<Vec<u8>>,
) -> io::Result<M> {
    let (header, attributes) = body
        .split_at_checked(header_size)
        .ok_or_else(|| invalid("truncated rtnetlink header"))?;
    let reduced = [header, &retain(Attributes(attributes), select)].concat();
    M::parse(&reduced).map_err(invalid)
}

/// Returns true if a message is about IPv4 or IPv6. Dumps also include families such as MPLS and
/// MCTP, whose addresses have other formats. Every rtnetlink header starts with the family.
fn is_about_ip(body: &[u8]) -> bool {
    let family = body.first().copied().map(AddressFamily::from);
    matches!(family, Some(AddressFamily::Inet | AddressFamily::Inet6))
}
