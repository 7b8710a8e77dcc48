//! The chains that count a packet and drop it.

use super::builder::Builder;
use super::matches::{FIRST_FRAGMENT, SYN, UNICAST};
use super::names::{Dropped, GuestSet, Notice, PROOF_ETHERTYPE};

/// What an ICMP error quotes of a packet: its IP header, and 8 bytes more.
const QUOTED: usize = 28;

pub struct Drops {
    pub denied: String,
    pub forged: String,
    pub unsolicited: String,
}

/// Counting is a rule of its own, because a full set ends the rule that updates it.
fn count_and_drop(why: Dropped, interface: &str) -> [String; 2] {
    [
        format!("update @{} {{ {interface} }}", why.set()),
        "drop".into(),
    ]
}

/// For each kind of packet, a match and the key of its destination.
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
        // A key cannot hold a constant, so the port of a protocol without ports is a field masked to nothing.
        (
            "ip protocol != tcp ip protocol != udp".into(),
            "ip daddr . ip protocol . th dport & 0",
        ),
    ]
}

impl Builder<'_> {
    pub fn drops(&mut self) -> Drops {
        let uncounted = self.uncounted();
        Drops {
            denied: self.denied(&uncounted),
            forged: self.forged(&uncounted),
            unsolicited: self.unsolicited(),
        }
    }

    /// The probes of `verify`, and what an idle guest announces by itself: IGMP, mDNS and LLMNR.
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
            // LLMNR asks a host itself for its name.
            "tcp dport 5355 drop".into(),
        ]);
        self.chain("probe", rules)
    }

    fn denied(&mut self, uncounted: &str) -> String {
        let tried = self.set(GuestSet::Tried);
        let mut rules = vec![format!("jump {uncounted}")];
        rules.extend(
            destinations().map(|(when, key)| format!("{when} update @{tried} {{ {key} }}")),
        );
        if self.plan.rejects {
            let notice = Notice::Denial(self.plan.vmid).statement();
            // Each has a limit of its own, so a program that floods UDP does not slow down the answers for TCP.
            for first in [SYN, "ip protocol udp", "icmp type echo-request"] {
                rules.push(format!(
                    "{UNICAST} {FIRST_FRAGMENT} {first} limit rate 50/second burst 100 packets {notice} snaplen {QUOTED}"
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
            // The empty packet of `verify`.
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
        let knocks = self.set(GuestSet::Knocks);
        let mut rules = vec![
            format!(
                "{FIRST_FRAGMENT} {SYN} update @{knocks} {{ ip saddr . ip protocol . tcp dport }}"
            ),
            // From a low port, it is a server's late reply.
            format!(
                "{FIRST_FRAGMENT} udp sport >= 1024 update @{knocks} {{ ip saddr . ip protocol . udp dport }}"
            ),
        ];
        rules.extend(count_and_drop(Dropped::Unsolicited, "oifname"));
        self.chain("unsolicited", rules)
    }
}
