//! DNS messages: a guest's query, our own query upstream, and the reply that is made of its answer.
//!
//! Nothing of a guest's message is passed on but the name and the type, so it cannot carry anything else out.

use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};
use simple_dns::rdata::{OPT, OPTCode, RData};
use simple_dns::{CLASS, OPCODE, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE};

use super::name::Name;

/// No normal query is longer, and it is the largest reply that is sent over UDP.
pub const MAX_DATAGRAM: usize = 1232;
/// Seconds. A guest asks again at least this often.
pub const MAX_TTL: u32 = 300;
/// The type of an A record.
pub const ADDRESS: u16 = 1;
const MAX_RECORDS: usize = 64;
const MAX_CHAIN: usize = 16;
/// RFC 8914's option, with its code for "blocked" and a text that `dig` shows.
const EXTENDED_ERROR: u16 = 15;
const BLOCKED: &[u8] = b"\x00\x0fagentguard: this name is not in `domains`";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Question {
    /// None if it is not a host name.
    pub name: Option<Name>,
    pub kind: u16,
}

impl Question {
    /// IPv6 is blocked, HTTPS and SVCB records carry addresses of their own, and the rest are not single record types.
    pub fn is_forwarded(&self) -> bool {
        let withheld = [TYPE::AAAA, TYPE::HTTPS, TYPE::SVCB, TYPE::OPT];
        matches!(QTYPE::try_from(self.kind), Ok(QTYPE::TYPE(kind)) if !withheld.contains(&kind))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Answer {
    /// A message whose answer section holds the records. Empty if the name has none of that type.
    Records(Vec<u8>),
    NoSuchName,
    Denied,
    Failed,
}

/// A guest's query.
pub struct Query {
    id: u16,
    asked: simple_dns::Question<'static>,
    /// The largest UDP reply that the guest accepts, if it gave one (EDNS).
    udp_size: Option<u16>,
}

fn name_of(name: &simple_dns::Name) -> Option<Name> {
    Name::from_labels(name.as_bytes())
}

impl Query {
    /// None for anything but one ordinary question.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let mut packet = Packet::parse(bytes.get(..MAX_DATAGRAM).unwrap_or(bytes)).ok()?;
        if packet.questions.len() != 1 {
            return None;
        }
        let asked = packet.questions.pop()?.into_owned();
        let is_ordinary = !packet.has_flags(PacketFlag::RESPONSE)
            && packet.opcode() == OPCODE::StandardQuery
            && asked.qclass == CLASS::IN.into();
        if !is_ordinary {
            return None;
        }
        Some(Self { id: packet.id(), asked, udp_size: packet.opt().map(|opt| opt.udp_packet_size) })
    }

    pub fn question(&self) -> Question {
        Question { name: name_of(&self.asked.qname), kind: self.asked.qtype.into() }
    }

    /// The records take the name that was asked for, so the guest never needs to look up a CNAME's target.
    pub fn reply(&self, answer: &Answer, over_udp: bool) -> Option<Vec<u8>> {
        let mut reply = Packet::new_reply(self.id);
        reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
        reply.questions.push(self.asked.clone());
        if self.udp_size.is_some() {
            let mut options = Vec::new();
            if *answer == Answer::Denied {
                options.push(OPTCode { code: EXTENDED_ERROR, data: BLOCKED.into() });
            }
            *reply.opt_mut() = Some(edns(options));
        }
        match answer {
            Answer::Records(message) if message.is_empty() => {}
            Answer::Records(message) => {
                let renamed = |record| ResourceRecord { name: self.asked.qname.clone(), ..record };
                reply.answers.extend(Packet::parse(message).ok()?.answers.into_iter().map(renamed));
            }
            Answer::NoSuchName | Answer::Denied => *reply.rcode_mut() = RCODE::NameError,
            Answer::Failed => *reply.rcode_mut() = RCODE::ServerFailure,
        }
        let whole = reply.build_bytes_vec_compressed().ok()?;
        if !over_udp || whole.len() <= usize::from(self.udp_size.unwrap_or(0)).clamp(512, MAX_DATAGRAM) {
            return Some(whole);
        }
        reply.answers.clear();
        reply.set_flags(PacketFlag::TRUNCATION);
        reply.build_bytes_vec_compressed().ok()
    }
}

fn edns(opt_codes: Vec<OPTCode>) -> OPT {
    OPT { opt_codes, udp_packet_size: MAX_DATAGRAM as u16, version: 0 }
}

/// A query of our own.
pub struct Lookup {
    pub id: u16,
    pub name: Name,
    pub kind: u16,
}

/// A resolver's reply to a [`Lookup`].
#[derive(Clone, Debug)]
pub enum UpstreamReply {
    Found(Found),
    /// Only that the name is an alias of this one.
    Alias(Name),
    NoSuchName,
    /// The resolver was agentguard itself, and the name is not allowed.
    Denied,
    Truncated,
    Failed,
}

impl UpstreamReply {
    /// The reply as it is `seconds` later, or None if it has expired. `NoSuchName` expires quickly.
    pub fn aged(&self, seconds: u64) -> Option<Self> {
        match self {
            Self::Found(found) => {
                let ttl = found.ttl.max(1).checked_sub(seconds.try_into().ok()?).filter(|left| *left > 0)?;
                Some(Self::Found(Found { ttl, ..found.clone() }))
            }
            Self::NoSuchName if seconds < 5 => Some(Self::NoSuchName),
            _ => None,
        }
    }
}

/// The records at the end of a name's chain of aliases.
#[derive(Clone, Debug, Default)]
pub struct Found {
    records: Vec<RData<'static>>,
    /// The shortest along the chain.
    pub ttl: u32,
}

impl Found {
    pub fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    pub fn addresses(&self) -> Vec<Ipv4Addr> {
        let address = |data: &RData| if let RData::A(a) = data { Some(a.address.into()) } else { None };
        self.records.iter().filter_map(address).collect()
    }

    pub fn into_answer(self) -> Answer {
        let mut message = Packet::new_reply(0);
        let record =
            |data| ResourceRecord::new(simple_dns::Name::new_unchecked(""), CLASS::IN, self.ttl, data);
        message.answers.extend(self.records.into_iter().map(record));
        message.build_bytes_vec().map_or(Answer::Failed, Answer::Records)
    }
}

impl Lookup {
    pub fn to_bytes(&self) -> Option<Vec<u8>> {
        let name = simple_dns::Name::new_unchecked(self.name.as_str());
        let kind = self.kind.try_into().ok()?;
        let mut query = Packet::new_query(self.id);
        query.set_flags(PacketFlag::RECURSION_DESIRED);
        query.questions.push(simple_dns::Question::new(name, kind, CLASS::IN.into(), false));
        *query.opt_mut() = Some(edns(Vec::new()));
        query.build_bytes_vec().ok()
    }

    /// None if this is no reply to it. Records about any other name are ignored.
    pub fn read(&self, bytes: &[u8]) -> Option<UpstreamReply> {
        let reply = Packet::parse(bytes).ok()?;
        if !reply.has_flags(PacketFlag::RESPONSE) || reply.id() != self.id {
            return None;
        }
        let asked = reply.questions.first()?;
        if name_of(&asked.qname)? != self.name || u16::from(asked.qtype) != self.kind {
            return None;
        }
        let mut options = reply.opt().into_iter().flat_map(|opt| &opt.opt_codes);
        Some(match reply.rcode() {
            _ if reply.has_flags(PacketFlag::TRUNCATION) => UpstreamReply::Truncated,
            RCODE::NameError if options.any(|option| *option.data == *BLOCKED) => UpstreamReply::Denied,
            RCODE::NameError => UpstreamReply::NoSuchName,
            RCODE::NoError => self.follow(&reply.answers),
            _ => UpstreamReply::Failed,
        })
    }

    fn follow(&self, answers: &[ResourceRecord]) -> UpstreamReply {
        let mut name = self.name.clone();
        let mut ttl = MAX_TTL;
        for _ in 0..MAX_CHAIN {
            let own =
                answers.iter().filter(|r| r.class == CLASS::IN && name_of(&r.name).as_ref() == Some(&name));
            let (wanted, others): (Vec<_>, Vec<_>) =
                own.partition(|r| u16::from(r.rdata.type_code()) == self.kind);
            let alias = others.iter().find_map(|record| match &record.rdata {
                RData::CNAME(target) => Some((name_of(&target.0)?, record.ttl)),
                _ => None,
            });
            match alias {
                Some((target, own)) if wanted.is_empty() => {
                    name = target;
                    ttl = ttl.min(own);
                }
                None if wanted.is_empty() && name != self.name => return UpstreamReply::Alias(name),
                _ => {
                    let records = wanted.iter().take(MAX_RECORDS).map(|r| r.rdata.clone().into_owned());
                    let ttl = wanted.iter().map(|record| record.ttl).fold(ttl, u32::min);
                    return UpstreamReply::Found(Found { records: records.collect(), ttl });
                }
            }
        }
        UpstreamReply::Failed
    }
}

/// The first message of a TCP stream, once all of it is there. Two bytes of length stand before it.
pub fn framed(stream: &[u8]) -> Option<&[u8]> {
    let (length, rest) = stream.split_first_chunk()?;
    rest.get(..u16::from_be_bytes(*length).into())
}

pub fn frame(message: &[u8]) -> Vec<u8> {
    [&(message.len() as u16).to_be_bytes()[..], message].concat()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::samples::seeded;
    use proptest::prelude::*;
    use proptest::sample::Index;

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
                Err(_) => RData::CNAME(simple_dns::Name::new_unchecked(value).into()),
            };
            ResourceRecord::new(simple_dns::Name::new_unchecked(owner), CLASS::IN, ttl, data)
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
        let Some(UpstreamReply::Found(found)) = lookup().read(&reply(CHAIN)) else { panic!() };
        assert_eq!((found.addresses(), found.ttl), (vec![Ipv4Addr::new(203, 0, 113, 1)], 20));
        let Some(UpstreamReply::Found(found)) =
            lookup().read(&reply(&[("www.example.org", u32::MAX, "203.0.113.1")]))
        else {
            panic!()
        };
        assert_eq!(found.ttl, MAX_TTL);
    }

    #[test]
    fn an_open_chain_is_followed_and_a_loop_fails() {
        assert!(
            matches!(lookup().read(&reply(&CHAIN[2..])), Some(UpstreamReply::Alias(name)) if name.as_str() == "edge.example.net")
        );
        assert!(matches!(
            lookup().read(&reply(&[("www.example.org", 1, "www.example.org")])),
            Some(UpstreamReply::Failed)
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
                Some(UpstreamReply::Found(found)) => found.into_answer(),
                _ => Answer::Denied,
            };
            if let Some(query) = Query::parse(&bytes).or(Query::parse(&lookup().to_bytes().unwrap())) {
                prop_assert!(query.reply(&answer, true).is_some_and(|reply| reply.len() <= 1232));
            }
        }
    }
}
