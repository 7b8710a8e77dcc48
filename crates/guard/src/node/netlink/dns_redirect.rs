//! The [redirect table](super::redirect) that sends a container's DNS queries to the service's
//! sockets. Queries for a resolver that runs in the container are exempt.

use anyhow::{Context, Result};

use agentguard_plan::model::net::Protocol;
use agentguard_plan::render::nft::TABLE;

use super::nat::{
    LOOPBACK, accept, has_local_destination, has_socket, match_input_interface,
    match_output_interface, match_port, track, translate_destination, untrack,
};
use super::redirect::{
    AFTER_CONNTRACK, BEFORE_CONNTRACK, Chain, OUTPUT, PREROUTING, RedirectTable, RedirectTarget,
    Rule, redirect,
};

const DNS_PORT: u16 = 53;
const COPY_PRIORITY: i32 = 0x6167_0001;

const UNTRACK_LOCAL: Chain = Chain::base("untrack_local", "filter", OUTPUT, BEFORE_CONNTRACK);
const TRACK_LOCAL: Chain = Chain::base("track_local", "filter", PREROUTING, BEFORE_CONNTRACK);
const TRANSLATE_LOCAL: Chain = Chain::base("translate_local", "nat", PREROUTING, AFTER_CONNTRACK);

/// Creates the table in the calling thread's network namespace.
///
/// A query to one of the container's own addresses is redirected only if no socket listens there. A
/// rule can look up that socket only in prerouting, so connection tracking, and with it the NAT
/// decision, is postponed until the query has crossed `lo`.
pub fn create(udp_port: u16, tcp_port: u16) -> Result<RedirectTable> {
    let ports = [(Protocol::Udp, udp_port), (Protocol::Tcp, tcp_port)];
    let for_queries = |rest: &[Vec<u8>]| -> Vec<Rule> {
        ports
            .iter()
            .map(|&(protocol, _)| vec![match_port(protocol, DNS_PORT), rest.concat()])
            .collect()
    };
    let mut translate = for_queries(&[has_local_destination(), has_socket(), accept()]);
    translate.extend(ports.map(|(protocol, port)| {
        vec![
            match_port(protocol, DNS_PORT),
            has_local_destination(),
            translate_destination(None, port),
        ]
    }));
    let chains = vec![
        (
            UNTRACK_LOCAL,
            for_queries(&[match_output_interface(LOOPBACK), untrack()]),
        ),
        (
            TRACK_LOCAL,
            for_queries(&[match_input_interface(LOOPBACK), track()]),
        ),
        (TRANSLATE_LOCAL, translate),
    ];
    let target = RedirectTarget {
        table: TABLE,
        copy_priority: COPY_PRIORITY,
        ports: ports.into(),
    };
    RedirectTable::with_rules(target, for_queries(&[redirect()]), chains)
        .context("cannot redirect port 53 in the container")
}
