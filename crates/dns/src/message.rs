//! DNS messages: a guest's query, agentguard's upstream query, and the reply built from the
//! upstream answer.
//!
//! Only the name and type of a guest's query are forwarded, so the rest of the message cannot be
//! used to exfiltrate data.

use std::net::Ipv4Addr;

use domain::base::iana::{Class, ExtendedErrorCode, Opcode, OptRcode, Rcode, Rtype};
use domain::base::name::ToLabelIter;
use domain::base::opt::ExtendedError;
use domain::base::rdata::{ComposeRecordData, UnknownRecordData};
use domain::base::{Message, MessageBuilder, ParsedName, ParsedRecord, StaticCompressor};
use domain::rdata::{AllRecordData, Cname};
use serde::{Deserialize, Serialize};

use agentguard_plan::model::name::DnsName;

use crate::search;

/// The maximum size of a UDP reply, in bytes. No normal query is longer.
pub const MAX_DATAGRAM: usize = 1232;
/// The maximum TTL in seconds, which makes a guest repeat its lookups at least this often.
pub const MAX_TTL: u32 = 300;
/// The type of an A record.
pub const TYPE_A: u16 = 1;
const MAX_RECORDS: usize = 64;
const MAX_CHAIN: usize = 16;
/// The text of the extended DNS error (RFC 8914) for a denied name, which `dig` displays.
const BLOCKED: &str = "agentguard: this name is not in `domains`";
/// The query types that request a zone transfer or several record types at once (RFC 6895).
const META_TYPES: std::ops::RangeInclusive<u16> = 128..=255;

/// The name and record type of a DNS query.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DnsQuestion {
    /// The queried name, or `None` if it is not a valid host name.
    pub name: Option<DnsName>,
    pub kind: u16,
}

impl DnsQuestion {
    /// Returns whether queries of this type are forwarded upstream. AAAA is not, because IPv6 is
    /// blocked. HTTPS and SVCB records carry their own address hints, and the other excluded types
    /// are not single record types.
    pub fn is_forwarded(&self) -> bool {
        let withheld = [
            Rtype::AAAA,
            Rtype::HTTPS,
            Rtype::SVCB,
            Rtype::OPT,
            Rtype::from_int(0),
        ];
        !withheld.contains(&Rtype::from_int(self.kind)) && !META_TYPES.contains(&self.kind)
    }

    /// Returns the mirror's name, if this is the SRV query that apt sends before it connects.
    pub fn apt_mirror(&self) -> Option<DnsName> {
        if Rtype::from_int(self.kind) != Rtype::SRV {
            return None;
        }
        search::host_of_srv_query(self.name.as_ref()?)
    }
}

/// The answer to send to a guest.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DnsAnswer {
    /// The RDATA of each record. Empty if the name has no records of the requested type.
    Records {
        data: Vec<Vec<u8>>,
        ttl: u32,
    },
    NoSuchName,
    Denied,
    Failed,
}

impl DnsAnswer {
    pub const EMPTY: Self = Self::Records {
        data: Vec::new(),
        ttl: 0,
    };
}

/// A guest's query.
pub struct Query(Message<Vec<u8>>);

fn name_of(name: &impl ToLabelIter) -> Option<DnsName> {
    DnsName::from_labels(
        name.iter_labels()
            .filter(|label| !label.is_root())
            .map(|label| label.as_slice()),
    )
}

impl Query {
    /// Parses a query. Returns `None` if the message is too short or is a reply.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let message =
            Message::from_octets(bytes.get(..MAX_DATAGRAM).unwrap_or(bytes).to_vec()).ok()?;
        if message.header().qr() {
            None
        } else {
            Some(Self(message))
        }
    }

    /// Returns the error code for any message other than a standard query with a single question.
    fn error(&self) -> Option<OptRcode> {
        if self.0.header().opcode() != Opcode::QUERY {
            return Some(OptRcode::NOTIMP);
        }
        if self.0.opt().is_some_and(|opt| opt.version() != 0) {
            return Some(OptRcode::BADVERS);
        }
        match self.0.sole_question() {
            Ok(question) if [Class::IN, Class::ANY].contains(&question.qclass()) => None,
            Ok(_) => Some(OptRcode::REFUSED),
            Err(_) => Some(OptRcode::FORMERR),
        }
    }

    /// Returns the question to check against the policy.
    ///
    /// Returns `None` for an invalid query, and for the root zone, which resolvers query on their
    /// own. The caller then replies with [`DnsAnswer::EMPTY`].
    pub fn question(&self) -> Option<DnsQuestion> {
        let question = self.0.sole_question().ok()?;
        if self.error().is_some() || question.qname().is_root() {
            return None;
        }
        Some(DnsQuestion {
            name: name_of(question.qname()),
            kind: question.qtype().to_int(),
        })
    }

    /// Builds the reply. The records use the queried name as their owner, so the guest never needs
    /// to look up a CNAME target.
    fn build(&self, answer: &DnsAnswer, is_truncated: bool) -> Option<Vec<u8>> {
        let code = self.error().unwrap_or(match answer {
            DnsAnswer::Records { .. } => OptRcode::NOERROR,
            DnsAnswer::NoSuchName | DnsAnswer::Denied => OptRcode::NXDOMAIN,
            DnsAnswer::Failed => OptRcode::SERVFAIL,
        });
        let mut reply = MessageBuilder::from_target(StaticCompressor::new(Vec::new()))
            .ok()?
            .question();
        let header = reply.header_mut();
        header.set_id(self.0.header().id());
        header.set_opcode(self.0.header().opcode());
        header.set_rd(self.0.header().rd());
        header.set_qr(true);
        header.set_ra(true);
        header.set_tc(is_truncated);
        header.set_rcode(code.rcode());
        let question = self.0.sole_question().ok();
        if let Some(question) = &question {
            reply.push(question).ok()?;
        }
        let mut reply = reply.answer();
        if let (Some(question), DnsAnswer::Records { data, ttl }) = (&question, answer) {
            for bytes in data {
                let record = UnknownRecordData::from_octets(question.qtype(), bytes).ok()?;
                reply.push((question.qname(), *ttl, record)).ok()?;
            }
        }
        let mut reply = reply.additional();
        if self.0.opt().is_some() {
            let reason =
                ExtendedError::<Vec<u8>>::new_with_str(ExtendedErrorCode::BLOCKED, BLOCKED).ok()?;
            let added = reply.opt(|opt| {
                opt.set_udp_payload_size(MAX_DATAGRAM as u16);
                opt.set_rcode(code);
                if *answer == DnsAnswer::Denied {
                    opt.push(&reason)
                } else {
                    Ok(())
                }
            });
            added.ok()?;
        }
        Some(reply.finish().into_target())
    }

    /// Encodes the reply. If it is too large for UDP, returns an empty reply with the truncation
    /// flag set.
    pub fn reply(&self, answer: &DnsAnswer, over_udp: bool) -> Option<Vec<u8>> {
        let whole = self.build(answer, false)?;
        let udp_size = self.0.opt().map_or(0, |opt| opt.udp_payload_size());
        if !over_udp || whole.len() <= usize::from(udp_size).clamp(512, MAX_DATAGRAM) {
            return Some(whole);
        }
        self.build(&DnsAnswer::EMPTY, true)
    }
}

/// A query that agentguard sends to an upstream resolver.
pub struct UpstreamQuery {
    pub id: u16,
    pub name: DnsName,
    pub kind: u16,
}

/// A resolver's reply to an [`UpstreamQuery`].
#[derive(Clone, Debug)]
pub enum UpstreamReply {
    Found(ResolvedRecords),
    /// The reply says only that the queried name is an alias of this name.
    Alias(DnsName),
    NoSuchName,
    /// The resolver was agentguard itself, and the name is not allowed.
    Denied,
    Truncated,
    /// The resolver refuses queries from this client.
    Refused,
    Failed,
}

impl UpstreamReply {
    /// Returns the reply with its TTL reduced by `seconds`, or `None` if it has expired.
    /// `NoSuchName` expires after 5 seconds.
    pub fn aged(&self, seconds: u64) -> Option<Self> {
        match self {
            Self::Found(found) => {
                let ttl = found
                    .ttl
                    .max(1)
                    .checked_sub(seconds.try_into().ok()?)
                    .filter(|left| *left > 0)?;
                Some(Self::Found(ResolvedRecords {
                    ttl,
                    ..found.clone()
                }))
            }
            Self::NoSuchName if seconds < 5 => Some(Self::NoSuchName),
            _ => None,
        }
    }
}

/// The records at the end of a name's CNAME chain.
#[derive(Clone, Debug, Default)]
pub struct ResolvedRecords {
    kind: u16,
    /// The RDATA of each record, without name compression.
    records: Vec<Vec<u8>>,
    /// The shortest TTL along the chain.
    pub ttl: u32,
}

impl ResolvedRecords {
    pub fn address(address: Ipv4Addr, ttl: u32) -> Self {
        Self {
            kind: TYPE_A,
            records: vec![address.octets().into()],
            ttl,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    pub fn addresses(&self) -> Vec<Ipv4Addr> {
        if self.kind != TYPE_A {
            return Vec::new();
        }
        self.records
            .iter()
            .filter_map(|data| <[u8; 4]>::try_from(&data[..]).ok())
            .map(Ipv4Addr::from)
            .collect()
    }

    pub fn into_answer(self) -> DnsAnswer {
        DnsAnswer::Records {
            data: self.records,
            ttl: self.ttl,
        }
    }
}

fn uncompressed_rdata(record: &ParsedRecord<[u8]>) -> Option<Vec<u8>> {
    let mut data = Vec::new();
    record
        .to_any_record::<AllRecordData<_, ParsedName<_>>>()
        .ok()?
        .data()
        .compose_rdata(&mut data)
        .ok()?;
    Some(data)
}

fn cname_target(record: &ParsedRecord<[u8]>) -> Option<(DnsName, u32)> {
    let alias = record.to_record::<Cname<ParsedName<_>>>().ok()??;
    Some((name_of(alias.data().cname())?, alias.ttl().as_secs()))
}

impl UpstreamQuery {
    pub fn to_bytes(&self) -> Option<Vec<u8>> {
        let name = domain::base::Name::vec_from_str(self.name.as_str()).ok()?;
        let mut query = MessageBuilder::new_vec().question();
        query.header_mut().set_id(self.id);
        query.header_mut().set_rd(true);
        query.push((name, Rtype::from_int(self.kind))).ok()?;
        let mut query = query.additional();
        let added = query.opt(|opt| {
            opt.set_udp_payload_size(MAX_DATAGRAM as u16);
            Ok(())
        });
        added.ok()?;
        Some(query.finish())
    }

    /// Parses a reply, ignoring records for unrelated names. Returns `None` if the message is not a
    /// reply to this query.
    pub fn parse_reply(&self, bytes: &[u8]) -> Option<UpstreamReply> {
        let reply = Message::from_slice(bytes).ok()?;
        let header = reply.header();
        if !header.qr() || header.id() != self.id {
            return None;
        }
        // A REFUSED reply may omit the question section.
        if header.rcode() == Rcode::REFUSED {
            return Some(UpstreamReply::Refused);
        }
        let question = reply.sole_question().ok()?;
        if name_of(question.qname())? != self.name || question.qtype().to_int() != self.kind {
            return None;
        }
        let reason = reply
            .opt()
            .and_then(|opt| Some(opt.opt().extended_error()?.text_slice()?.to_vec()));
        Some(match header.rcode() {
            _ if header.tc() => UpstreamReply::Truncated,
            Rcode::NXDOMAIN if reason.as_deref() == Some(BLOCKED.as_bytes()) => {
                UpstreamReply::Denied
            }
            Rcode::NXDOMAIN => UpstreamReply::NoSuchName,
            Rcode::NOERROR => {
                self.follow_cname_chain(&reply.answer().ok()?.collect::<Result<Vec<_>, _>>().ok()?)
            }
            _ => UpstreamReply::Failed,
        })
    }

    fn follow_cname_chain(&self, answers: &[ParsedRecord<[u8]>]) -> UpstreamReply {
        let mut name = self.name.clone();
        let mut ttl = MAX_TTL;
        for _ in 0..MAX_CHAIN {
            let matching = answers
                .iter()
                .filter(|r| r.class() == Class::IN && name_of(&r.owner()).as_ref() == Some(&name));
            let (wanted, others): (Vec<_>, Vec<_>) =
                matching.partition(|r| r.rtype().to_int() == self.kind);
            match others.into_iter().find_map(cname_target) {
                Some((target, alias_ttl)) if wanted.is_empty() => {
                    name = target;
                    ttl = ttl.min(alias_ttl);
                }
                None if wanted.is_empty() && name != self.name => {
                    return UpstreamReply::Alias(name);
                }
                _ => {
                    let ttl = wanted
                        .iter()
                        .map(|record| record.ttl().as_secs())
                        .fold(ttl, u32::min);
                    let records = wanted
                        .into_iter()
                        .take(MAX_RECORDS)
                        .filter_map(uncompressed_rdata)
                        .collect();
                    return UpstreamReply::Found(ResolvedRecords {
                        kind: self.kind,
                        records,
                        ttl,
                    });
                }
            }
        }
        UpstreamReply::Failed
    }
}

/// Returns the first message of a TCP stream, or `None` until it is complete. Each message has a
/// two-byte length prefix.
pub fn first_tcp_message(stream: &[u8]) -> Option<&[u8]> {
    let (length, rest) = stream.split_first_chunk()?;
    rest.get(..u16::from_be_bytes(*length).into())
}

/// Adds the length prefix for DNS over TCP.
pub fn frame(message: &[u8]) -> Vec<u8> {
    [&(message.len() as u16).to_be_bytes()[..], message].concat()
}

#[cfg(test)]
mod tests {
    use agentguard_plan::testing::samples::seeded;

    use super::*;
    use proptest::prelude::*;
    use proptest::sample::Index;

    fn lookup() -> UpstreamQuery {
        UpstreamQuery {
            id: 7,
            name: "www.example.org".parse().unwrap(),
            kind: TYPE_A,
        }
    }

    /// Builds a reply. Each record is an owner name, a TTL, and either an address or a CNAME
    /// target.
    fn reply(records: &[(&str, u32, &str)]) -> Vec<u8> {
        let name = |text| domain::base::Name::vec_from_str(text).unwrap();
        let query = Message::from_octets(lookup().to_bytes().unwrap()).unwrap();
        let reply = MessageBuilder::from_target(StaticCompressor::new(Vec::new())).unwrap();
        let mut reply = reply.start_answer(&query, Rcode::NOERROR).unwrap();
        for &(owner, ttl, value) in records {
            match value.parse() {
                Ok(address) => reply
                    .push((name(owner), ttl, domain::rdata::A::new(address)))
                    .unwrap(),
                Err(_) => reply
                    .push((name(owner), ttl, Cname::new(name(value))))
                    .unwrap(),
            }
        }
        reply.finish().into_target()
    }

    #[test]
    fn every_type_gets_a_reply() {
        for kind in 0..=u16::MAX {
            let lookup = UpstreamQuery { kind, ..lookup() };
            let query = Query::parse(&lookup.to_bytes().unwrap()).unwrap();
            assert_eq!(query.question().unwrap().kind, kind);
            let reply = query.reply(&DnsAnswer::Denied, true).unwrap();
            assert!(matches!(
                lookup.parse_reply(&reply),
                Some(UpstreamReply::Denied)
            ));
        }
    }

    #[test]
    fn records_of_other_types_pass_unchanged_and_are_no_addresses() {
        // SSHFP, TLSA, and one for private use.
        for kind in [44, 52, 65280] {
            let lookup = UpstreamQuery { kind, ..lookup() };
            let answer = DnsAnswer::Records {
                data: vec![vec![3, 1, 1, 9]],
                ttl: 5,
            };
            let reply = Query::parse(&lookup.to_bytes().unwrap())
                .unwrap()
                .reply(&answer, true)
                .unwrap();
            let Some(UpstreamReply::Found(found)) = lookup.parse_reply(&reply) else {
                panic!()
            };
            assert!(found.addresses().is_empty());
            assert_eq!(found.into_answer(), answer);
        }
    }

    #[test]
    fn only_an_srv_query_for_http_or_https_names_a_mirror() {
        let mirror = |name: &str, kind: Rtype| {
            let question = DnsQuestion {
                name: name.parse().ok(),
                kind: kind.to_int(),
            };
            question.apt_mirror()
        };
        for name in ["_http._tcp.deb.example", "_HTTPS._tcp.deb.example"] {
            assert_eq!(mirror(name, Rtype::SRV).unwrap().as_str(), "deb.example");
            assert_eq!(mirror(name, Rtype::TXT), None);
        }
        assert_eq!(mirror("_ldap._tcp.deb.example", Rtype::SRV), None);
    }

    const CHAIN: &[(&str, u32, &str)] = &[
        ("edge.example.net", 60, "203.0.113.1"),
        ("other.example.net", 60, "203.0.113.66"),
        ("WWW.example.org", 86400, "cdn.example.net"),
        ("cdn.example.net", 20, "edge.example.net"),
    ];

    #[test]
    fn only_the_end_of_the_chain_counts_and_the_shortest_ttl() {
        let Some(UpstreamReply::Found(found)) = lookup().parse_reply(&reply(CHAIN)) else {
            panic!()
        };
        assert_eq!(
            (found.addresses(), found.ttl),
            (vec![Ipv4Addr::new(203, 0, 113, 1)], 20)
        );
        let Some(UpstreamReply::Found(found)) =
            lookup().parse_reply(&reply(&[("www.example.org", u32::MAX, "203.0.113.1")]))
        else {
            panic!()
        };
        assert_eq!(found.ttl, MAX_TTL);
    }

    #[test]
    fn an_open_chain_is_followed_and_a_loop_fails() {
        assert!(
            matches!(lookup().parse_reply(&reply(&CHAIN[2..])), Some(UpstreamReply::Alias(name)) if name.as_str() == "edge.example.net")
        );
        assert!(matches!(
            lookup().parse_reply(&reply(&[("www.example.org", 1, "www.example.org")])),
            Some(UpstreamReply::Failed)
        ));
    }

    #[test]
    fn a_reply_to_something_else_is_ignored() {
        let other_name = UpstreamQuery {
            name: "api.example.org".parse().unwrap(),
            ..lookup()
        };
        for other in [
            UpstreamQuery { id: 8, ..lookup() },
            UpstreamQuery {
                kind: 16,
                ..lookup()
            },
            other_name,
        ] {
            assert!(other.parse_reply(&reply(CHAIN)).is_none());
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
            let answer = match lookup().parse_reply(&bytes) {
                Some(UpstreamReply::Found(found)) => found.into_answer(),
                _ => DnsAnswer::Denied,
            };
            if let Some(query) = Query::parse(&bytes).or(Query::parse(&lookup().to_bytes().unwrap())) {
                prop_assert!(query.reply(&answer, true).is_some_and(|reply| reply.len() <= 1232));
            }
        }
    }
}
