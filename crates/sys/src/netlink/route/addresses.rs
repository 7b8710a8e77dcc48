//! Reads the IP addresses of interfaces.

use std::io;
use std::net::IpAddr;

use netlink_packet_route::address::{AddressAttribute, AddressMessage, AddressMessageBuffer};
use nix::libc;

use super::{RouteSocket, decode, is_about_ip, only};
use crate::netlink::DUMP;

/// An IP address that is assigned to an interface.
#[derive(Debug, PartialEq, Eq)]
pub struct LinkAddress {
    pub interface: u32,
    pub address: IpAddr,
    pub prefix: u8,
}

pub(super) fn parse(body: &[u8]) -> io::Result<Option<LinkAddress>> {
    if !is_about_ip(body) {
        return Ok(None);
    }
    let wanted = only(&[libc::IFA_LOCAL, libc::IFA_ADDRESS]);
    let message: AddressMessage = decode(body, size_of::<AddressMessageBuffer>(), wanted)?;
    let mut address = None;
    for attribute in message.attributes {
        match attribute {
            AddressAttribute::Local(local) => address = Some(local),
            // On a point-to-point link, `Address` is the peer's address and `Local` is the
            // interface's.
            AddressAttribute::Address(other) => address = address.or(Some(other)),
            _ => {}
        }
    }
    Ok(address.map(|address| LinkAddress {
        interface: message.header.index,
        address,
        prefix: message.header.prefix_len,
    }))
}

impl RouteSocket {
    /// Returns the IPv4 and IPv6 addresses of all interfaces.
    pub fn addresses(&mut self) -> io::Result<Vec<LinkAddress>> {
        let bodies = self.request(libc::RTM_GETADDR, DUMP, &AddressMessage::default())?;
        bodies
            .iter()
            .filter_map(|body| parse(body).transpose())
            .collect()
    }
}
