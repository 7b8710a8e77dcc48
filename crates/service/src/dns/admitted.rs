//! Tracks the addresses that the service has admitted for one container, that is, added to its
//! nftables sets after a DNS lookup. Times are in seconds since the node booted.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use agentguard_plan::model::learned::LearnedAddress;
use agentguard_plan::model::name::DnsName;

/// The maximum number of addresses admitted at the same time.
pub const MAX_ADMITTED: usize = 4096;
const MAX_RECORDED: usize = 4096;

#[derive(Default)]
pub struct Admitted {
    /// The time until which each public address counts against the limit.
    addresses: BTreeMap<Ipv4Addr, u64>,
    /// A cache of the expiry times in the admissions file. An evicted entry is simply written to
    /// the file again.
    recorded: BTreeMap<(Ipv4Addr, DnsName), u64>,
}

impl Admitted {
    /// Counts the addresses against the limit until `until`. If they do not all fit, reserves none
    /// and returns false.
    pub fn reserve(&mut self, addresses: &BTreeSet<Ipv4Addr>, until: u64, now: u64) -> bool {
        self.addresses.retain(|_, until| *until > now);
        let new = addresses
            .iter()
            .filter(|address| !self.addresses.contains_key(address))
            .count();
        if self.addresses.len() + new > MAX_ADMITTED {
            return false;
        }
        for &address in addresses {
            let longest = self.addresses.entry(address).or_default();
            *longest = until.max(*longest);
        }
        true
    }

    pub fn record(&mut self, entries: Vec<LearnedAddress>) {
        if self.recorded.len() + entries.len() > MAX_RECORDED {
            self.recorded.clear();
        }
        self.recorded.extend(
            entries
                .into_iter()
                .map(|entry| ((entry.address, entry.name), entry.until)),
        );
    }

    pub fn is_recorded(&self, address: Ipv4Addr, name: &DnsName, needed: u64) -> bool {
        self.recorded
            .get(&(address, name.clone()))
            .is_some_and(|until| *until >= needed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_new_and_unexpired_addresses_count_against_the_limit() {
        let range =
            |from: usize, to: usize| (from..to).map(|bits| Ipv4Addr::from(bits as u32)).collect();
        let mut admitted = Admitted::default();
        assert!(admitted.reserve(&range(0, MAX_ADMITTED), 100, 0));
        assert!(admitted.reserve(&range(0, 64), 200, 1));
        assert!(!admitted.reserve(&range(MAX_ADMITTED, MAX_ADMITTED + 1), 200, 2));
        assert!(admitted.reserve(&range(MAX_ADMITTED, MAX_ADMITTED + 1), 200, 100));
        assert_eq!(admitted.addresses.len(), 65);
    }
}
