//! From the kernel's counts to lines of the log.

use agentguard::model::net::Destination;
use agentguard::model::tally::{LINES, REPEAT_AFTER, Reading, Subject, Tally};
use proptest::prelude::*;

use crate::samples::seeded;

fn to(port: u16) -> Subject {
    Subject::To(Destination { address: [10, 0, 0, 1].into(), protocol: 6, port })
}

fn reading(counts: impl IntoIterator<Item = (u16, u64)>) -> Reading {
    let packets =
        std::collections::BTreeMap::from_iter(counts.into_iter().map(|(port, count)| (to(port), count)));
    Reading { denied: packets.values().sum(), packets, ..Reading::default() }
}

#[test]
fn a_repeat_waits_a_minute_and_loses_no_count() {
    let mut tally = Tally::default();
    assert_eq!(tally.update(reading([(80, 2)]), 0, false), (vec![(to(80), 2)], None));
    assert_eq!(tally.update(reading([(80, 5), (81, 1)]), 1000, false), (vec![(to(81), 1)], None));
    assert!(tally.is_waiting());
    assert_eq!(tally.update(reading([(80, 6), (81, 1)]), REPEAT_AFTER, false), (vec![(to(80), 4)], None));
    assert!(!tally.is_waiting());
}

#[test]
fn packets_that_the_kernel_had_no_room_for_are_a_flood() {
    let mut tally = Tally::default();
    let (lines, flood) =
        tally.update(Reading { denied: 5000, overflowed: true, ..reading([(80, 3)]) }, 0, false);
    assert_eq!((lines, flood.unwrap().unlisted), (vec![(to(80), 3)], 4997));
    assert_eq!(
        tally.update(Reading { denied: 5004, ..reading([(80, 4)]) }, 1, true),
        (vec![(to(80), 4)], None)
    );
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn every_packet_is_in_a_line_or_a_flood_and_lines_are_bounded(rounds in prop::collection::vec(prop::collection::vec(1..2000u16, 0..300), 1..20)) {
        let (mut tally, mut kernel) = (Tally::default(), std::collections::BTreeMap::new());
        let (mut told, mut written) = (0, 0);
        for (second, ports) in (0..).zip(&rounds) {
            ports.iter().for_each(|&port| *kernel.entry(port).or_insert(0) += 1);
            let (lines, flood) = tally.update(reading(kernel.clone()), second * 1000, second + 1 == rounds.len() as u64);
            told += lines.iter().map(|(_, count)| count).sum::<u64>() + flood.map_or(0, |flood| flood.unlisted);
            written += lines.len() as u64;
        }
        prop_assert_eq!(told, kernel.values().sum::<u64>());
        prop_assert!(written <= LINES.burst + rounds.len() as u64 * 1000 / LINES.cost);
    }
}
