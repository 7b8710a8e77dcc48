//! Renders the rules that let a container reply to clients that connect to its `inbound` ports.
//!
//! An open connection is in `peers`, where it may idle for hours. When it closes it moves to
//! `recent`, which lets its last packets pass. No new connection needs free space in `recent`, so
//! closed connections cannot prevent new ones.

use super::builder::Builder;
use super::matches::{FROM, LATER_FRAGMENT, NOT_SYN, SYN, TO};
use super::names::{GuestSet, Notice};
use crate::model::net::Protocol;

const RESET: &str = "tcp flags & rst == rst";

/// The inbound connection rules to insert into the chains of each NIC.
#[derive(Default)]
pub struct SessionRules {
    pub sent: Vec<String>,
    /// Rules for TCP resets. They precede the `allow` entries, which would accept a reset as a
    /// reply.
    pub resets: Vec<String>,
    pub received: Vec<String>,
}

struct Sets<'a> {
    peers: String,
    recent: String,
    full: &'a str,
}

impl Builder<'_> {
    pub fn sessions(&mut self, full: &str) -> SessionRules {
        let mut sessions = SessionRules::default();
        let entries = self.inbound_entries();
        if entries.is_empty() {
            return sessions;
        }
        let sets = Sets {
            peers: self.set(GuestSet::Peers),
            recent: self.set(GuestSet::Recent),
            full,
        };
        let (tcp, udp): (Vec<_>, _) = entries
            .into_iter()
            .partition(|(_, entry)| entry.protocol == Protocol::Tcp);
        if !tcp.is_empty() {
            let called = self.tcp_from_client(&sets);
            let answered = self.tcp_to_client(&sets);
            for (in_time, entry) in tcp {
                sessions.sent.push(format!(
                    "{}{in_time}{NOT_SYN} jump {answered}",
                    TO.inbound(entry)
                ));
                sessions.resets.push(format!(
                    "{}{in_time}{RESET} goto {called}",
                    FROM.inbound(entry)
                ));
                sessions
                    .received
                    .push(format!("{}{in_time}goto {called}", FROM.inbound(entry)));
            }
        }
        if !udp.is_empty() {
            let fragments = self.set(GuestSet::Fragments);
            let called = self.udp_from_client(&sets);
            let answered = self.udp_to_client(&sets, &fragments);
            sessions.sent.push(format!(
                "{LATER_FRAGMENT} ip protocol udp ip daddr @{fragments} accept"
            ));
            for (in_time, entry) in udp {
                sessions
                    .sent
                    .push(format!("{}{in_time}jump {answered}", TO.inbound(entry)));
                sessions
                    .received
                    .push(format!("{}{in_time}goto {called}", FROM.inbound(entry)));
            }
        }
        sessions
    }

    fn tcp_from_client(
        &mut self,
        Sets {
            peers,
            recent,
            full,
        }: &Sets,
    ) -> String {
        let key = FROM.session(Protocol::Tcp);
        let notice = Notice::Session(self.plan.vmid).statement();
        let rules = [
            format!("{RESET} delete @{peers} {{ {key} }}"),
            format!("{RESET} accept"),
            format!("{NOT_SYN} {key} @{peers} update @{peers} {{ {key} }} accept"),
            format!("{SYN} limit rate 2/second burst 5 packets {notice}"),
            // Add the element with the long timeout and then shorten it. A saved ruleset fails to
            // load if an element's expiry exceeds its timeout.
            format!(
                "{SYN} update @{peers} {{ {key} }} update @{peers} {{ {key} timeout 1m }} accept"
            ),
            format!("{SYN} update @{full} {{ ip protocol }}"),
            // The connection is closing, or was opened before these rules were loaded.
            format!("update @{recent} {{ {key} }}"),
            "accept".into(),
        ];
        self.chain("tcp_called", rules)
    }

    fn tcp_to_client(&mut self, Sets { peers, recent, .. }: &Sets) -> String {
        let key = TO.session(Protocol::Tcp);
        let closing = "tcp flags & (fin | rst) != 0";
        let rules = [
            format!(
                "tcp flags & (syn | fin | rst) == 0 {key} @{peers} update @{peers} {{ {key} }} accept"
            ),
            format!("{closing} {key} @{peers} update @{recent} {{ {key} }}"),
            format!("{closing} {key} @{peers} delete @{peers} {{ {key} }} accept"),
            // Accept the SYN-ACK without extending the timeout, because the handshake may never
            // complete.
            format!("{key} @{peers} accept"),
            // The container is sending data, so the connection is still open.
            format!(
                "tcp flags & (psh | fin | rst) == psh {key} @{recent} update @{peers} {{ {key} }}"
            ),
            format!("{key} @{recent} accept"),
        ];
        self.chain("tcp_answered", rules)
    }

    fn udp_from_client(&mut self, Sets { peers, full, .. }: &Sets) -> String {
        let key = FROM.session(Protocol::Udp);
        let rules = [
            format!("update @{peers} {{ {key} timeout 3m }} accept"),
            format!("update @{full} {{ ip protocol }}"),
            "accept".into(),
        ];
        self.chain("udp_called", rules)
    }

    /// Adds the chain for UDP replies. Non-initial fragments have no ports, so the first fragment
    /// records their destination in a set.
    fn udp_to_client(&mut self, Sets { peers, .. }: &Sets, fragments: &str) -> String {
        let key = TO.session(Protocol::Udp);
        let rules = [
            format!(
                "ip frag-off & 0x3fff == 0x2000 {key} @{peers} update @{fragments} {{ ip daddr }}"
            ),
            format!("{key} @{peers} update @{peers} {{ {key} timeout 3m }} accept"),
        ];
        self.chain("udp_answered", rules)
    }
}
