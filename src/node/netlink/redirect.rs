//! The table inside a container that redirects every packet for port 53 to the service's sockets.
//!
//! It belongs to the socket that made it: the guest's `nft flush ruleset` skips it, and it goes when the service
//! does. `nft` cannot make such a table, since it exits. It is a convenience: the filter outside is what blocks.

use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use nix::libc;
use nix::sys::socket::SockProtocol;

use super::nftables::{
    CHAIN_HOOK, CHAIN_NAME, DATA_VALUE, Family, RULE_CHAIN, RULE_EXPRESSIONS, TABLE_FLAGS, change,
    expression, transact,
};
use super::{Socket, attribute, nest, number_attribute, text_attribute};
use crate::model::net::Protocol;

const OWNER: u32 = 2;
const CHAIN_TYPE: u16 = 7;
const REGISTER: u32 = libc::NFT_REG_1 as u32;
/// Ahead of the guest's own NAT, such as Docker's.
const PRIORITY: i32 = -150;

/// `PROTOCOL dport 53 redirect to :PORT`
fn rule(protocol: Protocol, port: u16) -> Vec<u8> {
    let register = number_attribute(1, REGISTER);
    let value = |kind, bytes: &[u8]| nest(kind, &[attribute(DATA_VALUE, bytes)]);
    let equals = |bytes| {
        expression("cmp", &[register.clone(), number_attribute(2, libc::NFT_CMP_EQ as u32), value(3, bytes)])
    };
    let header = number_attribute(2, libc::NFT_PAYLOAD_TRANSPORT_HEADER as u32);
    let steps = [
        expression("meta", &[register.clone(), number_attribute(2, libc::NFT_META_L4PROTO as u32)]),
        equals(&[protocol.number()]),
        expression("payload", &[register.clone(), header, number_attribute(3, 2), number_attribute(4, 2)]),
        equals(&53u16.to_be_bytes()),
        expression("immediate", &[register.clone(), value(2, &port.to_be_bytes())]),
        expression("redir", std::slice::from_ref(&register)),
    ];
    nest(RULE_EXPRESSIONS, &steps)
}

/// In the calling thread's network namespace, for as long as the result is kept.
pub fn redirect_dns(udp_port: u16, tcp_port: u16) -> Result<OwnedFd> {
    let mut changes =
        vec![change(libc::NFT_MSG_NEWTABLE, Family::Ip, &[number_attribute(TABLE_FLAGS, OWNER)])];
    // The second is for containers inside the container.
    for (chain, hook) in [("output", libc::NF_INET_LOCAL_OUT), ("prerouting", libc::NF_INET_PRE_ROUTING)] {
        let hook =
            nest(CHAIN_HOOK, &[number_attribute(1, hook as u32), number_attribute(2, PRIORITY as u32)]);
        let about = [text_attribute(CHAIN_NAME, chain), hook, text_attribute(CHAIN_TYPE, "nat")];
        changes.push(change(libc::NFT_MSG_NEWCHAIN, Family::Ip, &about));
        for (protocol, port) in [(Protocol::Udp, udp_port), (Protocol::Tcp, tcp_port)] {
            let about = [text_attribute(RULE_CHAIN, chain), rule(protocol, port)];
            changes.push(change(libc::NFT_MSG_NEWRULE, Family::Ip, &about));
        }
    }
    let mut socket = Socket::open(SockProtocol::NetlinkNetFilter, 0)?;
    transact(&mut socket, changes).context("cannot redirect port 53 inside it")?;
    Ok(socket.into())
}
