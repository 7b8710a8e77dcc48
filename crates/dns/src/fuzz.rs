//! The fuzz targets for the DNS parsers. Each panics if an invariant is broken, and returns
//! whether the input got past the parser.
#![allow(
    clippy::unwrap_used,
    reason = "a panic is how a fuzz target reports a fault"
)]

use crate::message::{
    DnsAnswer, MAX_DATAGRAM, MAX_TTL, Query, TYPE_A, UpstreamQuery, UpstreamReply,
};

/// Reads the input as a guest's query.
pub fn dns_query(input: &[u8]) -> bool {
    let Some(query) = Query::parse(input) else {
        return false;
    };
    let many = DnsAnswer::Records {
        data: vec![vec![203, 0, 113, 1]; 64],
        ttl: 5,
    };
    for answer in [DnsAnswer::Denied, DnsAnswer::Failed, many] {
        let reply = query.reply(&answer, true).unwrap();
        assert!(reply.len() <= MAX_DATAGRAM && reply[..2] == input[..2]);
        assert!(
            Query::parse(&reply).is_none(),
            "a reply must not be answered again"
        );
    }
    let Some(question) = query.question() else {
        return false;
    };
    let Some(name) = question.name.clone() else {
        return false;
    };
    assert_eq!(name.as_str().parse(), Ok(name.clone()));
    // The upstream query asks for exactly the name that was checked against the policy.
    let forwarded = UpstreamQuery {
        id: 7,
        name,
        kind: question.kind,
    }
    .to_bytes()
    .unwrap();
    assert_eq!(Query::parse(&forwarded).unwrap().question(), Some(question));
    true
}

/// Reads the input as a resolver's reply.
pub fn dns_reply(input: &[u8]) -> bool {
    let lookup = UpstreamQuery {
        id: 7,
        name: "www.example.org".parse().unwrap(),
        kind: TYPE_A,
    };
    let Some(reply) = lookup.parse_reply(input) else {
        return false;
    };
    assert_eq!(input[..2], [0, 7]);
    let UpstreamReply::Found(found) = reply else {
        return false;
    };
    let addresses = found.addresses();
    assert!(found.ttl <= MAX_TTL);
    assert!(
        addresses
            .iter()
            .all(|address| input.windows(4).any(|bytes| bytes == address.octets()))
    );
    // The reply to the guest contains exactly the addresses that the filter admits.
    let query = Query::parse(&lookup.to_bytes().unwrap()).unwrap();
    let passed_on = lookup.parse_reply(&query.reply(&found.into_answer(), false).unwrap());
    assert!(
        matches!(passed_on, Some(UpstreamReply::Found(found)) if found.addresses() == addresses)
    );
    true
}

#[test]
fn seeded_dns_query() {
    agentguard_plan::testing::fuzz::run("dns_query", dns_query);
}

#[test]
fn seeded_dns_reply() {
    agentguard_plan::testing::fuzz::run("dns_reply", dns_reply);
}
