//! Reading queries and answers.

use std::net::Ipv4Addr;

use agentguard::model::dns::{ADDRESS, Answer, Lookup, MAX_TTL, Query, Said};
use proptest::prelude::*;
use proptest::sample::Index;
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Name, Packet, ResourceRecord};

use crate::samples::seeded;

fn lookup() -> Lookup {
    Lookup { id: 7, name: "www.example.org".parse().unwrap(), kind: ADDRESS }
}

/// Each record is an owner, a TTL, and an address or else an alias's target.
fn reply(records: &[(&str, u32, &str)]) -> Vec<u8> {
    let query = lookup().to_bytes().unwrap();
    let mut reply = Packet::parse(&query).unwrap().into_reply();
    reply.answers.extend(records.iter().map(|&(owner, ttl, value)| {
        let data = match value.parse::<Ipv4Addr>() {
            Ok(address) => RData::A(address.into()),
            Err(_) => RData::CNAME(Name::new_unchecked(value).into()),
        };
        ResourceRecord::new(Name::new_unchecked(owner), CLASS::IN, ttl, data)
    }));
    reply.build_bytes_vec_compressed().unwrap()
}

const CHAIN: &[(&str, u32, &str)] = &[
    ("edge.example.net", 60, "203.0.113.1"),
    ("other.example.net", 60, "203.0.113.66"),
    ("WWW.example.org", 86400, "cdn.example.net"),
    ("cdn.example.net", 20, "edge.example.net"),
];

#[test]
fn only_the_end_of_the_chain_counts_and_the_shortest_ttl() {
    let Some(Said::Found(found)) = lookup().read(&reply(CHAIN)) else { panic!() };
    assert_eq!((found.addresses(), found.ttl), (vec![Ipv4Addr::new(203, 0, 113, 1)], 20));
    let Some(Said::Found(found)) = lookup().read(&reply(&[("www.example.org", u32::MAX, "203.0.113.1")]))
    else {
        panic!()
    };
    assert_eq!(found.ttl, MAX_TTL);
}

#[test]
fn an_open_chain_is_followed_and_a_loop_fails() {
    assert!(
        matches!(lookup().read(&reply(&CHAIN[2..])), Some(Said::Alias(name)) if name.as_str() == "edge.example.net")
    );
    assert!(matches!(
        lookup().read(&reply(&[("www.example.org", 1, "www.example.org")])),
        Some(Said::Failed)
    ));
}

#[test]
fn a_reply_to_something_else_is_ignored() {
    let other_name = Lookup { name: "api.example.org".parse().unwrap(), ..lookup() };
    for other in [Lookup { id: 8, ..lookup() }, Lookup { kind: 16, ..lookup() }, other_name] {
        assert!(other.read(&reply(CHAIN)).is_none());
    }
    assert!(Query::parse(&reply(&[])).is_none());
}

proptest! {
    #![proptest_config(seeded(20_000))]

    #[test]
    fn damaged_messages_never_panic(is_query: bool, damage in prop::collection::vec((any::<Index>(), prop_oneof![any::<u8>(), 0..64u8]), 0..6), length: Option<Index>) {
        let mut bytes = if is_query { lookup().to_bytes().unwrap() } else { reply(CHAIN) };
        damage.into_iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = byte);
        bytes.truncate(length.map_or(usize::MAX, |length| length.index(bytes.len())));
        let answer = match lookup().read(&bytes) {
            Some(Said::Found(found)) => found.into_answer(),
            _ => Answer::Denied,
        };
        if let Some(query) = Query::parse(&bytes).or(Query::parse(&lookup().to_bytes().unwrap())) {
            prop_assert!(query.reply(&answer, true).is_some_and(|reply| reply.len() <= 1232));
        }
    }
}
