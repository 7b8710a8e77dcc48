//! Renders the chains that count and drop packets.

use super::builder::Builder;
use super::matches::{FIRST_FRAGMENT, SYN, UNICAST};
use super::names::{Dropped, GuestSet, Notice, PROOF_ETHERTYPE};

/// The number of bytes that an ICMP error quotes from a packet: the IP header and the next 8 bytes.
const ICMP_QUOTE_LEN: usize = 28;

/// The names of the drop chains.
pub struct DropChains {
    pub denied: String,
    pub forged: String,
    pub unsolicited: String,
}

/// Returns the rules that count and drop a packet. They are separate because updating a full set
/// aborts the rest of the rule.
fn count_and_drop(reason: Dropped, interface: &str) -> [String; 2] {
    [
        format!("update @{} {{ {interface} }}", reason.set()),
        "drop".into(),
    ]
}

/// Returns a match and a destination set key for each of TCP, UDP and other protocols.
fn destinations() -> [(String, &'static str); 3] {
    [
        (
            format!("{FIRST_FRAGMENT} ip protocol tcp"),
            "ip daddr . ip protocol . tcp dport",
        ),
        (
            format!("{FIRST_FRAGMENT} ip protocol udp"),
            "ip daddr . ip protocol . udp dport",
        ),
        // A key cannot contain a constant, so protocols without ports use a field that is masked to
        // zero.
        (
            "ip protocol != tcp ip protocol != udp".into(),
            "ip daddr . ip protocol . th dport & 0",
        ),
    ]
}

impl Builder<'_> {
    pub fn drops(&mut self) -> DropChains {
        let uncounted = self.uncounted();
        DropChains {
            denied: self.denied(&uncounted),
            forged: self.forged(&uncounted),
            unsolicited: self.unsolicited(),
        }
    }

    /// Adds the chain that drops expected traffic without counting it as blocked: the probes of
    /// `verify`, and the IGMP, mDNS and LLMNR packets of an idle guest.
    fn uncounted(&mut self) -> String {
        let probes = self.set(GuestSet::Probes);
        let mut rules: Vec<_> = destinations()
            .iter()
            .map(|(when, key)| format!("{when} {key} @{probes} drop"))
            .collect();
        rules.extend([
            "ip daddr 224.0.0.0/4 ip protocol igmp drop".into(),
            "ip daddr 224.0.0.251 udp dport 5353 drop".into(),
            "ip daddr 224.0.0.252 udp dport 5355 drop".into(),
            // LLMNR uses TCP to ask a host directly for its name.
            "tcp dport 5355 drop".into(),
        ]);
        self.chain("probe", rules)
    }

    fn denied(&mut self, uncounted: &str) -> String {
        let tried = self.set(GuestSet::DeniedDestinations);
        let mut rules = vec![format!("jump {uncounted}")];
        rules.extend(
            destinations().map(|(when, key)| format!("{when} update @{tried} {{ {key} }}")),
        );
        if self.plan.rejects {
            let notice = Notice::Denial(self.plan.vmid).statement();
            // Each protocol has its own rate limit, so that a UDP flood does not delay the
            // rejection of TCP connections.
            for first in [SYN, "ip protocol udp", "icmp type echo-request"] {
                rules.push(format!(
                    "{UNICAST} {FIRST_FRAGMENT} {first} limit rate 50/second burst 100 packets {notice} snaplen {ICMP_QUOTE_LEN}"
                ));
            }
        }
        rules.extend(count_and_drop(Dropped::Denied, "iifname"));
        self.chain("denied", rules)
    }

    fn forged(&mut self, uncounted: &str) -> String {
        let forgeries = self.set(GuestSet::Forgeries);
        let proof = format!("update @{} {{ iifname }} drop", Dropped::Proof.set());
        let mut rules = vec![
            format!("ether type {PROOF_ETHERTYPE:#x} {proof}"),
            // Match the empty packet that `verify` sends.
            format!("ip6 saddr :: ip6 nexthdr 59 {proof}"),
            format!(
                "ether type ip6 update @{} {{ iifname }} drop",
                Dropped::Ipv6.set()
            ),
            format!("jump {uncounted}"),
            format!("ether type ip update @{forgeries} {{ ether saddr . ether daddr . ip saddr }}"),
            format!(
                "ether type arp update @{forgeries} {{ ether saddr . ether daddr . arp saddr ip }}"
            ),
        ];
        rules.extend(count_and_drop(Dropped::Forged, "iifname"));
        self.chain("forged", rules)
    }

    fn unsolicited(&mut self) -> String {
        let knocks = self.set(GuestSet::BlockedClients);
        let mut rules = vec![
            format!(
                "{FIRST_FRAGMENT} {SYN} update @{knocks} {{ ip saddr . ip protocol . tcp dport }}"
            ),
            // A packet from a low port is a late reply from a server, so it is not recorded.
            format!(
                "{FIRST_FRAGMENT} udp sport >= 1024 update @{knocks} {{ ip saddr . ip protocol . udp dport }}"
            ),
        ];
        rules.extend(count_and_drop(Dropped::Unsolicited, "oifname"));
        self.chain("unsolicited", rules)
    }
}
