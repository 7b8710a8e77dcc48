//! Finds the resolvers that listen in a network namespace. The constants are from
//! `linux/inet_diag.h`.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, Ipv6Addr};

use anyhow::{Context, Result};
use nix::libc;

use super::{Attributes, DUMP, NetlinkProtocol, NetlinkSocket, bytes_at};

const BY_FAMILY: u16 = 20;
/// The state mask for unconnected UDP sockets.
const UNCONNECTED: u32 = 1 << 7;
/// The sizes of `inet_diag_req_v2` and `inet_diag_msg`.
const REQUEST: usize = 56;
const REPLY: usize = 72;
const LOCAL_ADDRESS_OFFSET: usize = 8;
const V6_ONLY: u16 = 11;

/// A `sock_diag` socket, which stays in the network namespace where it was opened.
pub struct Listeners(NetlinkSocket);

fn ipv4_address(family: i32, reply: &[u8]) -> Option<Ipv4Addr> {
    if family == libc::AF_INET {
        return bytes_at::<4>(reply, LOCAL_ADDRESS_OFFSET).map(Ipv4Addr::from);
    }
    let address = Ipv6Addr::from(bytes_at::<16>(reply, LOCAL_ADDRESS_OFFSET)?);
    if address.is_unspecified() && Attributes::after(REPLY, reply).array(V6_ONLY) == Some([0]) {
        return Some(Ipv4Addr::UNSPECIFIED);
    }
    address.to_ipv4_mapped()
}

impl Listeners {
    pub fn open() -> Result<Self> {
        Ok(Self(NetlinkSocket::open(NetlinkProtocol::SockDiag)?))
    }

    /// Returns the addresses on which a socket receives IPv4 datagrams for this port. 0.0.0.0 means
    /// all addresses.
    pub fn on_udp_port(&mut self, port: u16) -> Result<BTreeSet<Ipv4Addr>> {
        let mut addresses = BTreeSet::new();
        for family in [libc::AF_INET, libc::AF_INET6] {
            let mut request = vec![family as u8, libc::IPPROTO_UDP as u8, 0, 0];
            request.extend(UNCONNECTED.to_ne_bytes());
            request.extend(port.to_be_bytes());
            request.resize(REQUEST, 0);
            let replies = self
                .0
                .request(BY_FAMILY, DUMP, request)
                .context("cannot list the UDP sockets")?;
            addresses.extend(
                replies
                    .iter()
                    .filter_map(|reply| ipv4_address(family, reply)),
            );
        }
        Ok(addresses)
    }
}
