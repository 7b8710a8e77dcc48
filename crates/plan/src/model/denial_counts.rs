//! Turns denial counts into rate-limited log lines. Denials beyond the limit are logged together as
//! a flood.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

use agentguard_pve::id::Mac;

use super::name::DnsName;
use super::net::Destination;
use super::token_bucket::{Rate, TokenBucket};

pub const LOG_RATE: Rate = Rate {
    cost: 3000,
    burst: 200,
};
/// A separate rate limit for blocked inbound clients, so that a port scan cannot hide the
/// container's own activity.
const INBOUND_LOG_RATE: Rate = Rate {
    cost: 30_000,
    burst: 30,
};
/// The minimum interval between two lines about the same subject, in milliseconds.
pub const REPEAT_AFTER: u64 = 60_000;

/// The kind of denied traffic that a log line is about.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum DenialSubject {
    To(Destination),
    /// A denied DNS lookup. The name is `None` if it was not a valid host name.
    Lookup(Option<DnsName>),
    /// Forged frames whose addresses are not known.
    Forged,
    Forgery(Forgery),
    /// An inbound client's address, and the container port that it tried to reach.
    From(Destination),
    /// A connection with this IP protocol number could not be tracked because the set was full.
    Full(u8),
}

/// The addresses in a frame that was dropped as forged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Forgery {
    pub from: Mac,
    pub to: Mac,
    pub source: Ipv4Addr,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Count {
    /// The kernel counter's value at the last reading.
    read: u64,
    /// The number of denials that have not been logged yet.
    waiting: u64,
    /// When this subject was last logged, in milliseconds since boot.
    logged: Option<u64>,
}

/// DNS denials, which the service counts because the kernel does not see them.
#[derive(Clone, Debug, Default)]
pub struct DnsDenials {
    pub lookups: BTreeMap<Option<DnsName>, u64>,
    /// The container exceeded the DNS rate limit.
    pub throttled: bool,
}

/// One reading of a container's denial counters.
#[derive(Clone, Debug, Default)]
pub struct CounterReading {
    /// The kernel's running totals.
    pub packets: BTreeMap<DenialSubject, u64>,
    /// The kernel's total for all destinations, including those that did not fit in its set.
    pub denied: u64,
    /// The kernel's total of forged frames.
    pub forged: u64,
    /// The kernel's set of destinations was full, and has been emptied.
    pub overflowed: bool,
    pub dns: DnsDenials,
}

/// A summary of the denials that exceeded a rate limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Flood {
    /// The number of packets and lookups that were not logged individually.
    pub unlisted: u64,
    pub throttled: bool,
}

/// Tracks which denials have been logged. The service, `post-stop` and `agentguard log` all update
/// this state.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DenialCounts {
    counts: Vec<(DenialSubject, Count)>,
    denied: u64,
    budget: TokenBucket,
    #[serde(default)]
    inbound_budget: TokenBucket,
    #[serde(default)]
    forged: u64,
    flood: Flood,
    flood_logged: Option<u64>,
}

/// Stores a counter's new value and returns the increase. A counter that has decreased was reset,
/// so its whole value counts.
fn counter_delta(before: &mut u64, now: u64) -> u64 {
    let previous = std::mem::replace(before, now);
    now.checked_sub(previous).unwrap_or(now)
}

impl DenialCounts {
    /// Returns the lines to log and any flood summary. `now` is in milliseconds since boot. If
    /// `all` is set, no count is deferred to a later line.
    pub fn update(
        &mut self,
        reading: CounterReading,
        now: u64,
        all: bool,
    ) -> (Vec<(DenialSubject, u64)>, Option<Flood>) {
        let CounterReading {
            mut packets,
            denied,
            forged,
            overflowed,
            dns,
        } = reading;
        let is_recent = |logged: Option<u64>| logged.is_some_and(|then| now < then + REPEAT_AFTER);
        let mut counts: BTreeMap<_, _> = self.counts.drain(..).collect();
        for subject in packets.keys() {
            counts.entry(subject.clone()).or_default();
        }
        for (name, lookups) in dns.lookups {
            counts
                .entry(DenialSubject::Lookup(name))
                .or_default()
                .waiting += lookups;
        }
        let mut unexplained = counter_delta(&mut self.forged, forged);
        for (subject, count) in &counts {
            if matches!(subject, DenialSubject::Forgery(_)) {
                let more = counter_delta(
                    &mut count.read.clone(),
                    packets.get(subject).copied().unwrap_or(0),
                );
                unexplained = unexplained.saturating_sub(more);
            }
        }
        counts.entry(DenialSubject::Forged).or_default().waiting += unexplained;
        let mut lines = Vec::new();
        let mut untracked = counter_delta(&mut self.denied, denied);
        for (subject, mut count) in counts {
            let more = counter_delta(&mut count.read, packets.remove(&subject).unwrap_or(0));
            count.waiting += more;
            if matches!(subject, DenialSubject::To(_)) {
                untracked = untracked.saturating_sub(more);
                if overflowed {
                    count.read = 0;
                }
            }
            if count.waiting > 0 && (all || !is_recent(count.logged)) {
                let waiting = std::mem::take(&mut count.waiting);
                let is_inbound = matches!(subject, DenialSubject::From(_));
                let is_within_limit = if is_inbound {
                    self.inbound_budget.try_take(INBOUND_LOG_RATE, now)
                } else {
                    self.budget.try_take(LOG_RATE, now)
                };
                if is_within_limit {
                    count.logged = Some(now);
                    lines.push((subject.clone(), waiting));
                } else if !is_inbound {
                    self.flood.unlisted += waiting;
                }
            }
            if count.read > 0 || is_recent(count.logged) {
                self.counts.push((subject, count));
            }
        }
        if overflowed {
            self.flood.unlisted += untracked;
        }
        self.flood.throttled |= dns.throttled;
        if self.flood == Flood::default() || (is_recent(self.flood_logged) && !all) {
            return (lines, None);
        }
        self.flood_logged = Some(now);
        (lines, Some(std::mem::take(&mut self.flood)))
    }

    /// Returns whether any counts have been deferred and not yet logged.
    pub fn has_pending(&self) -> bool {
        self.flood != Flood::default() || self.counts.iter().any(|(_, count)| count.waiting > 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::samples::seeded;
    use proptest::prelude::*;

    fn to(port: u16) -> DenialSubject {
        DenialSubject::To(Destination {
            address: [10, 0, 0, 1].into(),
            protocol: 6,
            port,
        })
    }

    fn reading(counts: impl IntoIterator<Item = (u16, u64)>) -> CounterReading {
        let packets: BTreeMap<_, _> = counts
            .into_iter()
            .map(|(port, count)| (to(port), count))
            .collect();
        CounterReading {
            denied: packets.values().sum(),
            packets,
            ..CounterReading::default()
        }
    }

    #[test]
    fn a_repeat_waits_a_minute_and_loses_no_count() {
        let mut denials = DenialCounts::default();
        assert_eq!(
            denials.update(reading([(80, 2)]), 0, false),
            (vec![(to(80), 2)], None)
        );
        assert_eq!(
            denials.update(reading([(80, 5), (81, 1)]), 1000, false),
            (vec![(to(81), 1)], None)
        );
        assert!(denials.has_pending());
        assert_eq!(
            denials.update(reading([(80, 6), (81, 1)]), REPEAT_AFTER, false),
            (vec![(to(80), 4)], None)
        );
        assert!(!denials.has_pending());
    }

    #[test]
    fn packets_that_overflow_the_kernel_set_are_a_flood() {
        let mut denials = DenialCounts::default();
        let (lines, flood) = denials.update(
            CounterReading {
                denied: 5000,
                overflowed: true,
                ..reading([(80, 3)])
            },
            0,
            false,
        );
        assert_eq!((lines, flood.unwrap().unlisted), (vec![(to(80), 3)], 4997));
        assert_eq!(
            denials.update(
                CounterReading {
                    denied: 5004,
                    ..reading([(80, 4)])
                },
                1,
                true
            ),
            (vec![(to(80), 4)], None)
        );
    }

    proptest! {
        #![proptest_config(seeded(100))]

        #[test]
        fn every_packet_is_in_a_line_or_a_flood_and_lines_are_bounded(rounds in prop::collection::vec(prop::collection::vec(1..2000u16, 0..300), 1..20)) {
            let mut denials = DenialCounts::default();
            let mut kernel = BTreeMap::new();
            let mut reported = 0;
            let mut written = 0;
            for (second, ports) in (0..).zip(&rounds) {
                ports.iter().for_each(|&port| *kernel.entry(port).or_insert(0) += 1);
                let (lines, flood) = denials.update(reading(kernel.clone()), second * 1000, second + 1 == rounds.len() as u64);
                reported += lines.iter().map(|(_, count)| count).sum::<u64>() + flood.map_or(0, |flood| flood.unlisted);
                written += lines.len() as u64;
            }
            prop_assert_eq!(reported, kernel.values().sum::<u64>());
            prop_assert!(written <= LOG_RATE.burst + rounds.len() as u64 * 1000 / LOG_RATE.cost);
        }
    }
}
