//! Names of ports, protocols, ICMP types and log levels.

use std::collections::HashMap;

fn listed(list: &str, word: &str) -> bool {
    list.split(' ').any(|known| known == word)
}

pub(super) fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

pub(super) fn is_name_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '-' || c == '_'
}

pub(super) const LOG_LEVELS: [&str; 9] = [
    "emerg", "alert", "crit", "err", "warning", "notice", "info", "debug", "nolog",
];

/// A copy of `/etc/protocols`. It is built in because admins do not edit that file.
const PROTOCOLS: &str = "ip=0 hopopt=0 icmp=1 igmp=2 ggp=3 ipencap=4 st=5 tcp=6 egp=8 igp=9 pup=12 udp=17 \
    hmp=20 xns-idp=22 rdp=27 iso-tp4=29 dccp=33 xtp=36 ddp=37 idpr-cmtp=38 ipv6=41 ipv6-route=43 \
    ipv6-frag=44 idrp=45 rsvp=46 gre=47 esp=50 ah=51 skip=57 ipv6-icmp=58 icmpv6=58 ipv6-nonxt=59 \
    ipv6-opts=60 rspf=73 vmtp=81 eigrp=88 ospf=89 ax.25=93 ipip=94 etherip=97 encap=98 pim=103 ipcomp=108 \
    vrrp=112 l2tp=115 isis=124 sctp=132 fc=133 mobility-header=135 udplite=136 mpls-in-ip=137 manet=138 \
    hip=139 shim6=140 wesp=141 rohc=142 ethernet=143";

/// Returns the number of a known protocol, given its name or number.
pub(super) fn protocol(word: &str) -> Option<u8> {
    let mut all = PROTOCOLS
        .split(' ')
        .filter_map(|entry| entry.split_once('='));
    all.find(|&(name, number)| name == word || number == word)?
        .1
        .parse()
        .ok()
}

/// Returns the name of a protocol that has ports, given its name or number.
pub(super) fn transport(word: &str) -> Option<&'static str> {
    let all = [
        ("tcp", "6"),
        ("udp", "17"),
        ("dccp", "33"),
        ("sctp", "132"),
        ("udplite", "136"),
    ];
    all.into_iter()
        .find(|&(name, number)| name == word || number == word)
        .map(|(name, _)| name)
}

pub(super) fn is_icmp_type(word: &str) -> bool {
    listed(
        "any echo-reply echo-request destination-unreachable network-unreachable host-unreachable \
         protocol-unreachable port-unreachable fragmentation-needed source-route-failed network-unknown \
         host-unknown network-prohibited host-prohibited TOS-network-unreachable TOS-host-unreachable \
         communication-prohibited host-precedence-violation precedence-cutoff source-quench redirect \
         network-redirect host-redirect TOS-network-redirect TOS-host-redirect router-advertisement \
         router-solicitation time-exceeded ttl-zero-during-transit ttl-zero-during-reassembly \
         parameter-problem ip-header-bad required-option-missing timestamp-request timestamp-reply \
         address-mask-request address-mask-reply",
        word,
    )
}

pub(super) fn is_icmpv6_type(word: &str) -> bool {
    listed(
        "echo-request echo-reply destination-unreachable no-route communication-prohibited beyond-scope \
         address-unreachable port-unreachable failed-policy reject-route packet-too-big time-exceeded \
         ttl-zero-during-transit ttl-zero-during-reassembly parameter-problem bad-header \
         unknown-header-type unknown-option router-solicitation router-advertisement \
         neighbor-solicitation neighbour-solicitation neighbor-advertisement neighbour-advertisement \
         redirect",
        word,
    )
}

/// Returns whether `word` is one of nft's names for an ICMP type.
pub(super) fn is_nft_icmp_type(word: &str, v6: bool) -> bool {
    let names = if v6 {
        "ind-neighbor-advert ind-neighbor-solicit mld-listener-done mld-listener-query \
         mld-listener-reduction mld-listener-report mld2-listener-report nd-neighbor-advert \
         nd-neighbor-solicit nd-redirect nd-router-advert nd-router-solicit packet-too-big \
         router-renumbering"
    } else {
        "address-mask-reply address-mask-request info-reply info-request redirect router-advertisement \
         router-solicitation source-quench timestamp-reply timestamp-request"
    };
    listed(names, word)
        || listed(
            "destination-unreachable echo-reply echo-request parameter-problem time-exceeded",
            word,
        )
}

/// Returns nft's names for the codes of `destination-unreachable`. The first name is code 0.
pub(super) fn nft_icmp_codes(v6: bool) -> impl Iterator<Item = &'static str> {
    let names = if v6 {
        "no-route addr-unreachable admin-prohibited policy-fail port-unreachable reject-route"
    } else {
        "net-unreachable admin-prohibited host-prohibited host-unreachable net-prohibited port-unreachable \
         prot-unreachable"
    };
    names.split(' ')
}

pub(super) fn includes_ping(icmp_type: &str, v6: bool) -> bool {
    icmp_type.eq_ignore_ascii_case("any")
        || icmp_type == "echo-request"
        || icmp_type == if v6 { "128" } else { "8" }
        // In iptables, type 255 matches any type.
        || (!v6 && icmp_type == "255")
}

pub(super) fn is_conntrack_helper(word: &str) -> bool {
    listed("amanda ftp irc netbios-ns pptp sane sip snmp tftp", word)
}

#[derive(Clone, Debug)]
struct ServiceEntry {
    port: u16,
    transport: String,
    is_alias: bool,
}

/// The entries of `/etc/services`. pve-firewall, iptables and proxmox-firewall each interpret the
/// file differently.
#[derive(Clone, Debug, Default)]
pub(super) struct Services(HashMap<String, Vec<ServiceEntry>>);

impl Services {
    pub fn parse(text: &str) -> Self {
        let mut services = HashMap::<String, Vec<ServiceEntry>>::new();
        for line in text.lines() {
            let mut words = line
                .split_ascii_whitespace()
                .take_while(|word| !word.starts_with('#'));
            let Some(name) = words.next() else { continue };
            let Some((port, transport)) = words.next().and_then(|word| word.split_once('/')) else {
                continue;
            };
            let Ok(port) = port.parse() else { continue };
            for (index, name) in std::iter::once(name).chain(words).enumerate() {
                let listing = ServiceEntry {
                    port,
                    transport: transport.into(),
                    is_alias: index > 0,
                };
                services.entry(name.into()).or_default().push(listing);
            }
        }
        Self(services)
    }

    fn entries(&self, name: &str) -> impl DoubleEndedIterator<Item = &ServiceEntry> {
        self.0.get(name).into_iter().flatten()
    }

    /// Returns whether pve-firewall knows this service. It reads only the first name on each line,
    /// and ignores the rule's transport protocol.
    pub fn known_to_perl(&self, name: &str) -> bool {
        self.entries(name)
            .any(|entry| !entry.is_alias && listed("tcp udp sctp", &entry.transport))
    }

    /// Returns the port that iptables uses, which it looks up through libc for the rule's transport
    /// protocol.
    pub fn for_iptables(&self, name: &str, transport: &str) -> Option<u16> {
        self.entries(name)
            .find(|entry| entry.transport == transport)
            .map(|entry| entry.port)
    }

    /// Returns the port that proxmox-firewall uses, which comes from the last entry with this name.
    pub fn for_nftables(&self, name: &str) -> Option<u16> {
        self.entries(name).next_back().map(|entry| entry.port)
    }
}
