//! The [table](super::nat) inside a container that redirects packets for port 53 to the service's sockets, except
//! those for a resolver of the container's own.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use nix::sys::socket::SockProtocol;

use agentguard_plan::model::net::Protocol;
use agentguard_plan::render::nft::TABLE;
use agentguard_sys::netlink::{Message, Socket};

use super::nat::{
    NESTED, OUTPUT, accept, flush, goes_to, has_socket, insert, is_local, new_table, redirect,
};
use super::nftables::transact;

pub const DNS_PORT: u16 = 53;
const MAX_EXEMPT: usize = 64;

/// The table lasts as long as this does.
pub struct Redirect {
    socket: Socket,
    ports: [(Protocol, u16); 2],
}

impl Redirect {
    /// In the calling thread's network namespace. `resolvers` is as for [`Self::exempt`].
    pub fn create(udp_port: u16, tcp_port: u16, resolvers: &BTreeSet<Ipv4Addr>) -> Result<Self> {
        let socket = Socket::open(SockProtocol::NetlinkNetFilter, 0)?;
        let mut table = Self {
            socket,
            ports: [(Protocol::Udp, udp_port), (Protocol::Tcp, tcp_port)],
        };
        let mut changes = new_table(TABLE);
        changes.extend(table.redirects(NESTED));
        changes.push(insert(TABLE, NESTED, &[is_local(), has_socket(), accept()]));
        changes.extend(table.output_rules(resolvers));
        transact(&mut table.socket, changes).context("cannot redirect port 53 inside it")?;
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
            let is_for_it = if address.is_unspecified() {
                is_local()
            } else {
                goes_to(address.into())
            };
            rules.push(insert(TABLE, OUTPUT, &[is_for_it, accept()]));
        }
        rules
    }

    /// Leaves the container's own queries to these addresses alone; 0.0.0.0 stands for all that it has.
    /// For an outgoing packet, a rule cannot ask the kernel who listens.
    pub fn exempt(&mut self, resolvers: &BTreeSet<Ipv4Addr>) -> Result<()> {
        let mut changes = vec![flush(TABLE, OUTPUT)];
        changes.extend(self.output_rules(resolvers));
        transact(&mut self.socket, changes).context("cannot change the redirect of port 53")
    }
}
