//! Tests of `quarantine` and `release`.

use agentguard_plan::model::finding::Id;

use crate::platform::FactSource;
use crate::quarantine::{ReleaseOutcome, quarantine, release};
use crate::testing::{FakeNode, error, finding_ids, json, vmid};

fn running() -> FakeNode {
    let node = FakeNode::guarded("");
    node.state().running.insert(vmid());
    node
}

fn quarantined() -> FakeNode {
    let node = running();
    node.state().quarantine_flags.insert(vmid());
    node
}

fn is_quarantined(node: &FakeNode) -> bool {
    node.container(vmid()).unwrap().is_quarantined
}

#[test]
fn traffic_is_blocked_first_and_the_container_is_frozen_again_after_the_snapshot() {
    let node = running();
    let name = quarantine(&mut node.steps(), vmid())
        .unwrap()
        .snapshot
        .unwrap();
    assert_eq!(
        node.calls(),
        [
            "set flag",
            "cut off",
            "set flag",
            "enforce quarantine",
            "write firewall",
            "freeze",
            &format!("pct snapshot 101 {name} --description"),
            "freeze"
        ]
    );
    assert!(is_quarantined(&node));
}

#[test]
fn the_flag_stays_if_the_cluster_cannot_be_written() {
    let node = running();
    node.fail("write firewall");
    node.fail("pct");
    let mut steps = node.steps();
    let result = quarantine(&mut steps, vmid()).unwrap();
    assert!(is_quarantined(&node));
    assert_eq!(node.calls().last().unwrap(), "freeze");
    assert_eq!(finding_ids(&steps), [Id::Step, Id::Step]);
    assert_eq!(json(&result), r#"{"snapshot":null}"#);
}

#[test]
fn a_quarantine_that_is_recorded_nowhere_is_an_error() {
    let node = running();
    node.fail("write firewall");
    node.fail("set flag");
    assert_eq!(
        error(quarantine(&mut node.steps(), vmid())),
        "cannot block all of the container's traffic: injected failure"
    );
}

#[test]
fn release_thaws_before_it_restores_the_network() {
    let node = quarantined();
    release(&mut node.steps(), vmid()).unwrap();
    assert_eq!(
        node.calls(),
        ["thaw", "write firewall", "clear flag", "enforce plan"]
    );
    assert!(!is_quarantined(&node));
}

#[test]
fn a_failed_release_keeps_the_quarantine() {
    for call in ["thaw", "write firewall"] {
        let node = quarantined();
        node.fail(call);
        assert!(release(&mut node.steps(), vmid()).is_err());
        assert_eq!(node.calls().last().unwrap(), call);
        assert!(is_quarantined(&node));
    }
}

#[test]
fn release_needs_a_valid_policy_and_quorum() {
    let node = quarantined();
    node.state().policy = "[defaults".into();
    let result = release(&mut node.steps(), vmid()).unwrap();
    assert!(matches!(result.outcome, ReleaseOutcome::Refused));
    node.state().lacks_quorum = true;
    node.assert_refused(release(&mut node.steps(), vmid()), "no quorum");
}

#[test]
fn dry_runs_change_nothing() {
    let node = quarantined();
    quarantine(&mut node.dry_run(), vmid()).unwrap();
    release(&mut node.dry_run(), vmid()).unwrap();
    node.assert_unchanged();
}
