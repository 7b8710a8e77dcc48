//! Sends a container an ICMP "administratively prohibited" error for a denied packet, as a router
//! would.
//!
//! An nftables `reject` rule is not used, because not every kernel supports it on a bridge, and a
//! rule that fails to load would prevent the container from starting.

use std::net::{Ipv4Addr, SocketAddrV4};

use anyhow::{Context, Result};
use smoltcp::wire::{Icmpv4DstUnreachable, Icmpv4Message, Icmpv4Packet};

use agentguard_guard::node::container::lxc::Init;
use agentguard_sys::net;

const ICMP_HEADER: usize = 8;
/// The offset of the source address in an IP header. The rules have verified that the address is
/// the container's.
const SOURCE: usize = 12;

/// Sends the ICMP error for `packet`, which is quoted but not parsed. The error is sent inside the
/// container's network namespace, so it never reaches the network.
pub fn send(init: Init, packet: &[u8]) -> Result<()> {
    let source = packet
        .get(SOURCE..)
        .and_then(<[u8]>::first_chunk::<4>)
        .context("the packet is too short")?;
    let sender = SocketAddrV4::new(Ipv4Addr::from(*source), 0);
    let mut message = Icmpv4Packet::new_unchecked([&[0; ICMP_HEADER], packet].concat());
    message.set_msg_type(Icmpv4Message::DstUnreachable);
    message.set_msg_code(Icmpv4DstUnreachable::CommProhibited.into());
    message.fill_checksum();
    let socket = init.in_network_namespace(net::icmp_socket)?;
    socket.set_nonblocking(true)?;
    socket.send_to(&message.into_inner(), sender)?;
    Ok(())
}
