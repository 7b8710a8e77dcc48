//! Reads the neighbour tables and the bridges' forwarding databases.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr};

use netlink_packet_route::AddressFamily;
use netlink_packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourMessage, NeighbourMessageBuffer, NeighbourState,
};
use nix::libc;

use super::{RouteSocket, decode, only};
use crate::netlink::{DUMP, GET};

/// An entry in a neighbour table or a forwarding database.
#[derive(Debug, PartialEq, Eq)]
pub struct NeighbourEntry {
    pub interface: u32,
    /// The IP address, which is `None` in a forwarding database.
    pub address: Option<IpAddr>,
    /// The link-layer address, which is empty if the neighbour has not been resolved.
    pub hardware_address: Vec<u8>,
    /// Whether the neighbour responded recently.
    pub reachable: bool,
}

pub(super) fn parse(body: &[u8]) -> io::Result<NeighbourEntry> {
    let wanted = only(&[libc::NDA_DST, libc::NDA_LLADDR]);
    let message: NeighbourMessage = decode(body, size_of::<NeighbourMessageBuffer>(), wanted)?;
    let mut entry = NeighbourEntry {
        interface: message.header.ifindex,
        address: None,
        hardware_address: Vec::new(),
        reachable: message.header.state == NeighbourState::Reachable,
    };
    for attribute in message.attributes {
        match attribute {
            NeighbourAttribute::Destination(NeighbourAddress::Inet(address)) => {
                entry.address = Some(address.into())
            }
            NeighbourAttribute::Destination(NeighbourAddress::Inet6(address)) => {
                entry.address = Some(address.into())
            }
            NeighbourAttribute::LinkLayerAddress(address) => entry.hardware_address = address,
            _ => {}
        }
    }
    Ok(entry)
}

impl RouteSocket {
    fn dump_neighbours(&mut self, family: AddressFamily) -> io::Result<Vec<NeighbourEntry>> {
        let mut request = NeighbourMessage::default();
        request.header.family = family;
        let bodies = self.request(libc::RTM_GETNEIGH, DUMP, &request)?;
        bodies.iter().map(|body| parse(body)).collect()
    }

    /// Returns the IPv4 and IPv6 neighbours of all interfaces.
    pub fn neighbours(&mut self) -> io::Result<Vec<NeighbourEntry>> {
        self.dump_neighbours(AddressFamily::Unspec)
    }

    /// Returns the link-layer addresses that are known on each bridge port.
    pub fn forwarding_database(&mut self) -> io::Result<Vec<NeighbourEntry>> {
        self.dump_neighbours(AddressFamily::Bridge)
    }

    /// Looks up an address in an interface's neighbour table, without sending any packet.
    pub fn neighbour(
        &mut self,
        interface: u32,
        address: Ipv4Addr,
    ) -> io::Result<Option<NeighbourEntry>> {
        let mut request = NeighbourMessage::default();
        request.header.family = AddressFamily::Inet;
        request.header.ifindex = interface;
        request.attributes = vec![NeighbourAttribute::Destination(NeighbourAddress::Inet(
            address,
        ))];
        match self.request(libc::RTM_GETNEIGH, GET, &request) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            answer => answer?.first().map(|body| parse(body)).transpose(),
        }
    }
}
