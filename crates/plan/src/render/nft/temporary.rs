//! Renders the rules for temporary entries.
//!
//! Each of these rules compares the kernel's clock with the entry's deadline. The rules track no
//! connections, so open connections stop at the deadline too, and a reload cannot extend it.

use super::builder::Builder;
use super::chains::to_named_ports;
use super::matches::{FIRST_EPHEMERAL_PORT, FROM, LATER_FRAGMENT, NOT_SYN, Peer, TO};
use super::names::GuestSet;
use crate::model::entries::Inbound;
use crate::model::net::Protocol;
use crate::policy::AccessEntry;

/// Returns a match for the time before a deadline.
fn before(until: i64) -> String {
    format!("meta time < {until} ")
}

impl Builder<'_> {
    /// Returns every `inbound` entry, with a match for its lifetime. The match is empty for a
    /// permanent entry.
    pub fn inbound_entries(&self) -> Vec<(String, Inbound)> {
        let permanent = self.plan.inbound.iter();
        let mut entries: Vec<_> = permanent.map(|entry| (String::new(), *entry)).collect();
        for grant in &self.plan.temporary {
            if let AccessEntry::Inbound(entry) = grant.entry() {
                entries.push((before(grant.until()), *entry));
            }
        }
        entries
    }

    /// Returns the rules that cut the TCP connections of temporary `inbound` entries that have
    /// ended, and adds their chain. They must come first: if the container may connect to the
    /// client, the other rules take the packets for those of an outgoing connection.
    ///
    /// Ephemeral ports are left out, because outgoing connections do use them.
    pub fn ended_inbound(&mut self, chain: &str, peer: Peer) -> Vec<String> {
        let plan = self.plan;
        let expiring = plan
            .temporary
            .iter()
            .filter_map(|grant| match grant.entry() {
                AccessEntry::Inbound(entry) => {
                    Some((format!("meta time >= {} ", grant.until()), *entry))
                }
                _ => None,
            });
        let removed = plan
            .ended_inbound
            .iter()
            .map(|entry| (String::new(), *entry));
        let ended: Vec<_> = expiring
            .chain(removed)
            .filter(|(_, entry)| {
                entry.protocol == Protocol::Tcp && entry.ports.last() < FIRST_EPHEMERAL_PORT
            })
            .map(|(too_late, entry)| peer.inbound(entry) + &too_late)
            .collect();
        if ended.is_empty() {
            return Vec::new();
        }
        let still_allowed = self
            .inbound_entries()
            .into_iter()
            .filter(|(_, entry)| entry.protocol == Protocol::Tcp)
            .map(|(in_time, entry)| format!("{}{in_time}return", peer.inbound(entry)));
        let chain = self.chain(chain, still_allowed.chain(["drop".into()]));
        let rule = |ended| format!("{ended}{NOT_SYN} jump {chain}");
        ended.into_iter().map(rule).collect()
    }

    /// Returns the matches for the peers of the temporary `allow` entries.
    pub fn temporary_openings(&self, peer: Peer) -> Vec<String> {
        let mut matches = Vec::new();
        for grant in &self.plan.temporary {
            if let AccessEntry::Allow(entry) = grant.entry() {
                let peers = peer.allowed_by(*entry).into_iter();
                matches.extend(peers.map(|rest| rest + &before(grant.until())));
            }
        }
        matches
    }

    /// Returns the rules that accept non-initial UDP fragments for the temporary entries.
    pub fn temporary_fragments(&self, peer: Peer, includes_inbound: bool) -> Vec<String> {
        let mut rules = Vec::new();
        for grant in &self.plan.temporary {
            let entry = match *grant.entry() {
                AccessEntry::Allow(entry) => entry,
                AccessEntry::Inbound(entry) if includes_inbound => entry.as_allow_entry(),
                _ => continue,
            };
            let fragments = self.fragments([entry].into_iter(), peer);
            rules.extend(fragments.map(|rule| before(grant.until()) + &rule));
        }
        rules
    }

    /// Adds the sets for the addresses of the temporary names. Each deadline has its own, because
    /// an address stays in use for as long as packets are sent to it.
    pub fn temporary_name_sets(&mut self) {
        for until in self.plan.name_deadlines() {
            for set in GuestSet::for_names(Some(until)) {
                self.set(set);
            }
        }
    }

    /// Returns the rules for packets to the addresses of the temporary names. `internet` matches a
    /// packet that leaves for the internet.
    pub fn to_temporary_names(&self, internet: &str, pass: &str) -> Vec<String> {
        let vmid = self.plan.vmid;
        let unchecked = self.unchecked_ports();
        let flows = GuestSet::Flows.set(vmid);
        let mut rules = Vec::new();
        for until in self.plan.name_deadlines() {
            let [admitted, ports, busy, busy_ports] =
                GuestSet::for_names(Some(until)).map(|it| it.set(vmid));
            let matches = [
                format!("{unchecked}ip daddr @{admitted}"),
                format!("ip daddr @{busy} {unchecked}{NOT_SYN}"),
                format!("ip daddr @{busy} {unchecked}{} @{flows}", TO.flow()),
                format!("ip daddr @{busy} {LATER_FRAGMENT}"),
            ];
            let in_time = before(until);
            rules.extend(matches.map(|to| {
                format!("{to} {in_time}{internet} update @{busy} {{ ip daddr }} goto {pass}")
            }));
            rules.extend(to_named_ports(
                &[ports, busy_ports],
                &(in_time + internet),
                pass,
            ));
        }
        rules
    }

    /// Returns the rules for replies from the addresses of the temporary names.
    pub fn replies_of_temporary_names(&self, reply: &str) -> Vec<String> {
        let internet = FROM.on_internet(self.plan);
        let rules = |until| {
            let [.., busy, busy_ports] =
                GuestSet::for_names(Some(until)).map(|it| it.set(self.plan.vmid));
            [
                format!("ip saddr @{busy}"),
                format!("{} @{busy_ports}", FROM.tcp_port()),
            ]
            .map(|from| format!("{from} {}{internet}jump {reply}", before(until)))
        };
        self.plan
            .name_deadlines()
            .into_iter()
            .flat_map(rules)
            .collect()
    }
}
