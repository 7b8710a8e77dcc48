//! The [NAT table](super::nat) inside a container that redirects port 53 to the service's sockets.
//! Packets for a resolver that runs in the container are exempt.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use anyhow::{Context, Result};

use agentguard_plan::model::net::Protocol;
use agentguard_plan::render::nft::TABLE;
use agentguard_sys::netlink::{Message, NetlinkProtocol, NetlinkSocket};

use super::nat::{
    NESTED, OUTPUT, accept, flush, has_socket, insert, is_local, match_destination, new_table,
    redirect,
};
use super::nftables::transact;

pub const DNS_PORT: u16 = 53;
const MAX_EXEMPT: usize = 64;

/// The DNS redirect table, which exists until this value is dropped.
pub struct DnsRedirect {
    socket: NetlinkSocket,
    ports: [(Protocol, u16); 2],
}

impl DnsRedirect {
    /// Creates the table in the calling thread's network namespace. See [`Self::exempt`] for
    /// `resolvers`.
    pub fn create(udp_port: u16, tcp_port: u16, resolvers: &BTreeSet<Ipv4Addr>) -> Result<Self> {
        let socket = NetlinkSocket::open(NetlinkProtocol::Netfilter)?;
        let mut table = Self {
            socket,
            ports: [(Protocol::Udp, udp_port), (Protocol::Tcp, tcp_port)],
        };
        let mut changes = new_table(TABLE);
        changes.extend(table.redirects(NESTED));
        changes.push(insert(TABLE, NESTED, &[is_local(), has_socket(), accept()]));
        changes.extend(table.output_rules(resolvers));
        transact(&mut table.socket, changes).context("cannot redirect port 53 in the container")?;
        Ok(table)
    }

    fn redirects(&self, chain: &str) -> Vec<Message> {
        self.ports
            .iter()
            .map(|&(protocol, port)| insert(TABLE, chain, &[redirect(protocol, DNS_PORT, port)]))
            .collect()
    }

    fn output_rules(&self, resolvers: &BTreeSet<Ipv4Addr>) -> Vec<Message> {
        let mut rules = self.redirects(OUTPUT);
        for &address in resolvers.iter().take(MAX_EXEMPT) {
            let matches_resolver = if address.is_unspecified() {
                is_local()
            } else {
                match_destination(address.into())
            };
            rules.push(insert(TABLE, OUTPUT, &[matches_resolver, accept()]));
        }
        rules
    }

    /// Exempts the container's queries to these addresses from the redirect. 0.0.0.0 means all
    /// local addresses.
    ///
    /// The list is needed because a rule cannot look up the listening socket of an outgoing packet.
    pub fn exempt(&mut self, resolvers: &BTreeSet<Ipv4Addr>) -> Result<()> {
        let mut changes = vec![flush(TABLE, OUTPUT)];
        changes.extend(self.output_rules(resolvers));
        transact(&mut self.socket, changes).context("cannot change the redirect of port 53")
    }
}
