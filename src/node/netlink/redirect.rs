//! The table inside a container that redirects packets for port 53 to the service's sockets, except those for a
//! resolver of the container's own.
//!
//! It belongs to the socket that made it: the guest's `nft flush ruleset` skips it, and it goes when the service
//! does. `nft` cannot make such a table, since it exits. It is a convenience: the filter outside is what blocks.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use nix::libc;
use nix::sys::socket::SockProtocol;

use super::nftables::{
    CHAIN_HOOK, CHAIN_NAME, DATA_VALUE, Family, RULE_CHAIN, RULE_EXPRESSIONS, TABLE_FLAGS, change,
    expression, transact,
};
use super::{Message, Socket, attribute, nest, number_attribute, text_attribute};
use crate::model::net::Protocol;

pub const DNS_PORT: u16 = 53;
const OUTPUT: &str = "output";
/// For containers inside the container.
const NESTED: &str = "prerouting";
const MAX_EXEMPT: usize = 64;
/// In the IPv4 header.
const DESTINATION_AT: u32 = 16;
const DATA_VERDICT: u16 = 2;
const FIB_ADDRESS_TYPE: u32 = 3;
const FIB_OF_DESTINATION: u32 = 2;
const SOCKET_TRANSPARENT: u32 = 0;
const OWNER: u32 = 2;
const CHAIN_TYPE: u16 = 7;
const REGISTER: u32 = libc::NFT_REG_1 as u32;
/// Ahead of the guest's own NAT, such as Docker's.
const PRIORITY: i32 = -150;

fn value(kind: u16, bytes: &[u8]) -> Vec<u8> {
    nest(kind, &[attribute(DATA_VALUE, bytes)])
}

fn register() -> Vec<u8> {
    number_attribute(1, REGISTER)
}

fn equals(bytes: &[u8]) -> Vec<u8> {
    expression("cmp", &[register(), number_attribute(2, libc::NFT_CMP_EQ as u32), value(3, bytes)])
}

fn header_has(header: i32, offset: u32, bytes: &[u8]) -> Vec<u8> {
    let place = [(2, header as u32), (3, offset), (4, bytes.len() as u32)];
    let place = place.map(|(kind, number)| number_attribute(kind, number)).concat();
    [expression("payload", &[register(), place]), equals(bytes)].concat()
}

/// `PROTOCOL dport 53 redirect to :PORT`
fn redirect(protocol: Protocol, port: u16) -> Vec<Vec<u8>> {
    vec![
        expression("meta", &[register(), number_attribute(2, libc::NFT_META_L4PROTO as u32)]),
        equals(&[protocol.number()]),
        header_has(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, &DNS_PORT.to_be_bytes()),
        expression("immediate", &[register(), value(2, &port.to_be_bytes())]),
        expression("redir", &[register()]),
    ]
}

/// `fib daddr type local`
fn is_local() -> Vec<u8> {
    let about = [register(), number_attribute(2, FIB_ADDRESS_TYPE), number_attribute(3, FIB_OF_DESTINATION)];
    [expression("fib", &about), equals(&u32::from(libc::RTN_LOCAL).to_ne_bytes())].concat()
}

/// Reading anything of a packet's socket ends the rule if there is none.
fn has_socket() -> Vec<u8> {
    expression("socket", &[number_attribute(1, SOCKET_TRANSPARENT), number_attribute(2, REGISTER)])
}

fn accept() -> Vec<u8> {
    let verdict = nest(DATA_VERDICT, &[number_attribute(1, libc::NF_ACCEPT as u32)]);
    expression("immediate", &[number_attribute(1, libc::NFT_REG_VERDICT as u32), nest(2, &[verdict])])
}

/// The rule goes to the top of the chain.
fn insert(chain: &str, steps: &[Vec<u8>]) -> Message {
    let about = [text_attribute(RULE_CHAIN, chain), nest(RULE_EXPRESSIONS, steps)];
    change(libc::NFT_MSG_NEWRULE, Family::Ip, &about)
}

/// The table lasts as long as this does.
pub struct Redirect {
    socket: Socket,
    ports: [(Protocol, u16); 2],
}

impl Redirect {
    /// In the calling thread's network namespace. `resolvers` is as for [`Self::exempt`].
    pub fn create(udp_port: u16, tcp_port: u16, resolvers: &BTreeSet<Ipv4Addr>) -> Result<Self> {
        let socket = Socket::open(SockProtocol::NetlinkNetFilter, 0)?;
        let mut table = Self { socket, ports: [(Protocol::Udp, udp_port), (Protocol::Tcp, tcp_port)] };
        let mut changes =
            vec![change(libc::NFT_MSG_NEWTABLE, Family::Ip, &[number_attribute(TABLE_FLAGS, OWNER)])];
        for (chain, hook) in [(OUTPUT, libc::NF_INET_LOCAL_OUT), (NESTED, libc::NF_INET_PRE_ROUTING)] {
            let hook =
                nest(CHAIN_HOOK, &[number_attribute(1, hook as u32), number_attribute(2, PRIORITY as u32)]);
            let about = [text_attribute(CHAIN_NAME, chain), hook, text_attribute(CHAIN_TYPE, "nat")];
            changes.push(change(libc::NFT_MSG_NEWCHAIN, Family::Ip, &about));
        }
        changes.extend(table.redirects(NESTED));
        changes.push(insert(NESTED, &[is_local(), has_socket(), accept()]));
        changes.extend(table.output_rules(resolvers));
        transact(&mut table.socket, changes).context("cannot redirect port 53 inside it")?;
        Ok(table)
    }

    fn redirects(&self, chain: &str) -> Vec<Message> {
        self.ports.iter().map(|&(protocol, port)| insert(chain, &redirect(protocol, port))).collect()
    }

    fn output_rules(&self, resolvers: &BTreeSet<Ipv4Addr>) -> Vec<Message> {
        let mut rules = self.redirects(OUTPUT);
        for address in resolvers.iter().take(MAX_EXEMPT) {
            let is_for_it = if address.is_unspecified() {
                is_local()
            } else {
                header_has(libc::NFT_PAYLOAD_NETWORK_HEADER, DESTINATION_AT, &address.octets())
            };
            rules.push(insert(OUTPUT, &[is_for_it, accept()]));
        }
        rules
    }

    /// Leaves the container's own queries to these addresses alone; 0.0.0.0 stands for all that it has.
    /// For an outgoing packet, a rule cannot ask the kernel who listens.
    pub fn exempt(&mut self, resolvers: &BTreeSet<Ipv4Addr>) -> Result<()> {
        let mut changes =
            vec![change(libc::NFT_MSG_DELRULE, Family::Ip, &[text_attribute(RULE_CHAIN, OUTPUT)])];
        changes.extend(self.output_rules(resolvers));
        transact(&mut self.socket, changes).context("cannot change the redirect of port 53")
    }
}
