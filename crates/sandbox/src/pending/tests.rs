//! Tests of the list that `pending` builds from the ledgers.

use agentguard_plan::judge::denials;
use agentguard_plan::model::denial_counts::DenialSubject;
use agentguard_plan::model::learned::LearnedState;
use agentguard_plan::model::net::Destination;
use agentguard_plan::testing::samples::{STATIC, id, plan};

use super::*;

fn ledger_of(time: i64, subjects: &[DenialSubject]) -> DenialLedger {
    let (plan, known) = (plan(STATIC, ""), LearnedState::default());
    let mut ledger = DenialLedger::new(id(1));
    for subject in subjects {
        ledger.add(&denials::event(&plan, &known, time, subject.clone(), 1));
    }
    ledger
}

fn tcp(address: [u8; 4], port: u16) -> Destination {
    Destination {
        address: address.into(),
        protocol: 6,
        port,
    }
}

#[test]
fn the_denials_of_runs_are_added_unless_a_decision_hides_them() {
    let names = ["a.example", "approved.example", "dismissed.example"];
    let lookups = names.map(|name| DenialSubject::Lookup(name.parse().ok()));
    let mut own = ledger_of(1, &lookups);
    own.approve(names[1], 3);
    own.dismiss(names[2], 3);
    let runs = [(7, ledger_of(2, &lookups)), (8, ledger_of(4, &lookups))];
    let list = Undecided::merge(&own, runs.into_iter()).into_list(None);
    let rows: Vec<_> = list
        .iter()
        .map(|it| (&*it.target, it.count, it.first, it.last, &it.runs[..]))
        .collect();
    assert_eq!(
        rows,
        [(names[0], 3, 1, 4, &[7, 8][..]), (names[1], 1, 4, 4, &[8])]
    );
}

#[test]
fn nothing_is_suggested_that_the_log_would_not_suggest() {
    let own = ledger_of(
        1,
        &[
            DenialSubject::To(tcp([192, 168, 1, 20], 80)),
            DenialSubject::To(tcp([192, 168, 1, 31], 80)),
            DenialSubject::To(tcp([192, 168, 1, 5], 8006)),
            DenialSubject::From(tcp([192, 168, 1, 20], 3000)),
            DenialSubject::From(tcp([203, 0, 113, 1], 3000)),
        ],
    );
    let suggested = |protected| {
        let list = Undecided::merge(&own, std::iter::empty()).into_list(protected);
        assert_eq!(list.len(), 5);
        list.into_iter()
            .filter_map(|it| it.allow)
            .collect::<Vec<_>>()
    };
    let protected = ProtectedHosts {
        admins: vec![[192, 168, 1, 31].into()],
        nodes: Vec::new(),
        ssh_ports: Vec::new(),
    };
    let inbound = "3000 from 192.168.1.20";
    assert_eq!(
        suggested(Some(&protected)),
        ["192.168.1.20:80/tcp", inbound]
    );
    assert_eq!(suggested(None), [inbound]);
}

#[test]
fn a_target_can_be_dismissed_as_it_is_typed_for_allow() {
    for (typed, target) in [
        (" A.Example. ", "a.example"),
        ("https://a.example/", "a.example"),
        ("192.168.1.20:80", "192.168.1.20:80/tcp"),
        ("192.168.1.20", "192.168.1.20 (icmp)"),
        ("inbound 3000/tcp from 10.0.0.1", "3000 from 10.0.0.1"),
    ] {
        assert!(spellings(typed).iter().any(|it| it == target), "{typed}");
    }
}
