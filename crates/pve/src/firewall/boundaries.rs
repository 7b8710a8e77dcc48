//! The addresses and ports at which rules start or stop matching. All packets between two adjacent
//! boundaries get the same verdict.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::ops::RangeInclusive;

use super::rule::{Addresses, Step};

/// The boundaries of a ruleset. Each value is the first address or port of an interval.
#[derive(Clone, Debug, Default)]
pub struct RuleBoundaries {
    pub addresses: BTreeSet<Ipv4Addr>,
    pub ports: BTreeSet<u16>,
}

impl RuleBoundaries {
    pub fn add_addresses(&mut self, range: RangeInclusive<Ipv4Addr>) {
        self.addresses.insert(*range.start());
        self.addresses.extend(
            range
                .end()
                .to_bits()
                .checked_add(1)
                .map(Ipv4Addr::from_bits),
        );
    }

    pub fn add_ports(&mut self, range: RangeInclusive<u16>) {
        self.ports.insert(*range.start());
        self.ports.extend(range.end().checked_add(1));
    }

    pub(super) fn add_chain(&mut self, chain: &[Step]) {
        let rules = chain.iter().flat_map(|step| match step {
            Step::Rule(rule) => std::slice::from_ref(rule),
            Step::Call(call) => &call.rules[..],
        });
        for case in rules.flat_map(|rule| &rule.cases) {
            for ports in case.service.ports.iter().flatten() {
                self.add_ports(ports.clone());
            }
            for addresses in [&case.source, &case.destination] {
                let Addresses::Only(set) = addresses else {
                    continue;
                };
                for range in set.spans().iter().filter_map(|span| span.ipv4()) {
                    self.add_addresses(range);
                }
            }
        }
    }
}
