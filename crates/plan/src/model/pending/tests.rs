//! Tests of the ledger of denied targets.

use super::*;
use crate::judge::denials;
use crate::model::denial_counts::DenialSubject;
use crate::model::learned::LearnedState;
use crate::model::net::Destination;
use crate::testing::samples::{STATIC, id, plan};

const ALLOWLIST: &str = "[defaults]\negress = 'allowlist'\n";

fn denial(time: i64, subject: DenialSubject) -> Event {
    let known = LearnedState::default();
    denials::event(&plan(STATIC, ALLOWLIST), &known, time, subject, 2)
}

fn lookup(time: i64, name: &str) -> Event {
    denial(time, DenialSubject::Lookup(name.parse().ok()))
}

fn tcp(address: &str, port: u16) -> Destination {
    Destination {
        address: address.parse().unwrap(),
        protocol: 6,
        port,
    }
}

#[test]
fn a_target_is_pending_until_the_plan_allows_it() {
    let mut ledger = DenialLedger::new(id(1));
    for event in [
        lookup(1, "a.example"),
        lookup(5, "a.example"),
        lookup(1, "not a name"),
        denial(1, DenialSubject::To(tcp("192.168.1.20", 80))),
        denial(1, DenialSubject::To(tcp("224.0.0.1", 80))),
        denial(1, DenialSubject::From(tcp("192.168.1.30", 3000))),
        denial(1, DenialSubject::Forged),
    ] {
        ledger.add(&event);
    }
    let pending = |keys: &str| {
        let plan = plan(STATIC, &format!("{ALLOWLIST}{keys}"));
        let targets = ledger.targets.iter();
        let denied = targets.filter(|(_, denied)| denied.needs_entry(&plan));
        denied
            .map(|(target, _)| target.as_str())
            .collect::<Vec<_>>()
    };
    assert_eq!(
        pending(""),
        ["192.168.1.20:80/tcp", "3000 from 192.168.1.30", "a.example"]
    );
    let keys = "allow = ['192.168.1.0/24']\ndomains = ['a.example']\ninbound = [3000]";
    assert_eq!(pending(keys), [""; 0]);
    let name = &ledger.targets["a.example"];
    assert_eq!((name.count, name.first, name.latest.time), (4, 1, 5));
}

#[test]
fn a_new_denial_undoes_an_approval_but_not_a_dismissal() {
    let mut ledger = DenialLedger::new(id(1));
    let names = ["approved.example", "dismissed.example"];
    names.iter().for_each(|name| ledger.add(&lookup(1, name)));
    ledger.approve(names[0], 2);
    ledger.dismiss(names[1], 2);
    assert!(ledger.targets.is_empty());
    names.iter().for_each(|name| ledger.add(&lookup(3, name)));
    assert!(ledger.targets.keys().eq([names[0]]));
    assert_eq!(ledger.targets[names[0]].first, 3);
}

#[test]
fn the_ledger_is_bounded_and_a_port_scan_displaces_no_name() {
    let mut ledger = DenialLedger::new(id(1));
    for time in 0..300 {
        ledger.add(&lookup(time, &format!("n{time}.example")));
    }
    for port in 1..300 {
        ledger.add(&denial(400, DenialSubject::From(tcp("203.0.113.1", port))));
    }
    assert_eq!(ledger.targets.len(), MAX_OUTBOUND + MAX_INBOUND);
    assert!(ledger.targets.contains_key("n100.example"));
    assert!(!ledger.targets.contains_key("n99.example"));

    ledger.dismiss("kept.example", 0);
    for time in 1..1100 {
        ledger.approve(&format!("n{time}.example"), time);
    }
    assert_eq!(ledger.decisions.len(), MAX_DECISIONS);
    assert!(ledger.is_dismissed("kept.example"));
}
