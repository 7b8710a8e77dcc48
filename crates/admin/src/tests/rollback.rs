//! Tests of `rollback`.

use agentguard_plan::model::finding::Id;
use agentguard_pve::ha::{HaResource, HaServiceStatus};

use crate::change::summary::Summary;
use crate::platform::FactSource;
use crate::rollback::{RollbackOutcome, rollback, rollback_keeping_snapshots};
use crate::testing::{FakeNode, GUARDED, error, finding_ids, json, vmid};

const NEWER: &str = "agentguard-20260301-120000";

/// Returns a running container whose snapshot `old` has these extra lines, and a newer snapshot.
fn node_with(lines: &str) -> FakeNode {
    let node = FakeNode::guarded(&format!("[old]\n{GUARDED}{lines}[{NEWER}]\n{GUARDED}"));
    node.state().running.insert(vmid());
    node.state().zfs_snapshots = vec!["old".into(), NEWER.into()];
    node
}

fn under_ha() -> FakeNode {
    let node = node_with("");
    node.state().zfs_snapshots.clear();
    let service = HaServiceStatus {
        state: "started".into(),
        node: "pve1".into(),
        running: 1,
    };
    node.state().ha.insert(
        vmid(),
        HaResource {
            should_run: true,
            service: Some(service),
            manager_timestamp: i64::MAX,
        },
    );
    node
}

#[track_caller]
fn assert_refused_by(node: &FakeNode, id: Id) {
    let mut steps = node.steps();
    let result = rollback(&mut steps, vmid(), "old").unwrap();
    assert!(matches!(result.outcome, RollbackOutcome::Refused));
    assert_eq!(finding_ids(&steps), [id]);
    node.assert_unchanged();
}

#[test]
fn deletes_newer_snapshots_then_rolls_back_and_restarts() {
    let node = node_with("");
    let result = rollback(&mut node.steps(), vmid(), "old").unwrap();
    assert_eq!(
        node.calls(),
        [
            &format!("pct delsnapshot 101 {NEWER} --force=0"),
            "pct rollback 101 old",
            "pct start 101"
        ]
    );
    assert!(node.state().questions[0].contains(NEWER));
    assert_eq!(json(&result), r#"{"snapshot":"old"}"#);
}

#[test]
fn a_stopped_container_stays_stopped() {
    let node = FakeNode::guarded(&format!("[old]\n{GUARDED}"));
    rollback(&mut node.steps(), vmid(), "old").unwrap();
    assert_eq!(node.calls(), ["pct rollback 101 old"]);
}

#[test]
fn the_guard_is_restored_before_the_start() {
    let node = node_with("hookscript: local:snippets/mine\n");
    node.state().zfs_snapshots.clear();
    node.state().firewalls.clear();
    rollback(&mut node.steps(), vmid(), "old").unwrap();
    assert_eq!(
        node.calls(),
        [
            "enforce plan",
            "write firewall",
            "write policy",
            "pct rollback 101 old",
            "pct set 101 --hookscript=local:snippets/agentguard",
            "pct start 101"
        ]
    );
    assert!(node.state().policy.contains("local:snippets/mine"));
}

#[test]
fn obstacles_are_found_before_anything_changes() {
    assert_refused_by(&node_with("dev0: /dev/kvm\n"), Id::Device);
    assert_refused_by(
        &node_with("hookscript: local:snippets/missing\n"),
        Id::Chain,
    );

    let node = node_with("");
    node.state().zfs_snapshots.push("backup".into());
    assert_refused_by(&node, Id::NewerSnapshots);

    let node = node_with("");
    node.state().is_replicating = true;
    assert_refused_by(&node, Id::Replication);

    let node = node_with("snapstate: prepare\n");
    node.assert_refused(
        rollback(&mut node.steps(), vmid(), "old"),
        "no complete snapshot",
    );
    node.state().lacks_quorum = true;
    node.assert_refused(rollback(&mut node.steps(), vmid(), NEWER), "no quorum");
}

#[test]
fn a_dry_run_or_a_declined_confirmation_changes_nothing() {
    let node = node_with("hookscript: local:snippets/mine\n");
    node.state().firewalls.clear();
    node.state().declines = true;
    let mut steps = node.dry_run();
    rollback(&mut steps, vmid(), "old").unwrap();
    assert!(steps.done.contains(&"roll back to old".into()));
    node.assert_refused(rollback(&mut node.steps(), vmid(), "old"), "declined");
}

#[test]
fn a_failure_reports_the_completed_steps_and_does_not_start() {
    let node = node_with("");
    node.fail("pct rollback");
    assert_eq!(
        error(rollback(&mut node.steps(), vmid(), "old")),
        format!(
            "cannot roll back to old: injected failure; these steps were done and stay: delete snapshot {NEWER}"
        )
    );
    assert_eq!(node.calls().last().unwrap(), "pct rollback 101 old");
    assert_eq!(node.state().journal, [format!("deleted snapshot {NEWER}")]);
}

#[test]
fn a_container_that_lost_its_hookscript_is_not_started() {
    let node = node_with("hookscript: local:snippets/mine\n");
    node.fail("pct set");
    assert!(error(rollback(&mut node.steps(), vmid(), "old")).contains("roll back to old"));
    assert!(!node.is_running(vmid()));
    assert!(node.container(vmid()).unwrap().is_guarded());
}

#[test]
fn ha_stops_and_starts_the_container() {
    let node = under_ha();
    let result = rollback(&mut node.steps(), vmid(), "old").unwrap();
    assert_eq!(
        node.calls(),
        ["ha stop", "pct rollback 101 old", "ha start"]
    );
    assert_eq!(result.summary(), "CT 101 is back at old, and guarded");
}

#[test]
fn the_requested_ha_state_is_restored_after_a_failure() {
    let node = under_ha();
    node.fail("pct rollback");
    assert!(error(rollback(&mut node.steps(), vmid(), "old")).ends_with("is `started` again"));
    assert_eq!(
        node.calls(),
        ["ha stop", "pct rollback 101 old", "ha request start"]
    );
}

#[test]
fn ha_is_checked_again_after_the_confirmation() {
    let node = under_ha();
    node.state().during_confirmation = Some(|state| state.running.clear());
    assert_refused_by(&node, Id::HaBusy);
}

#[test]
fn a_rollback_that_must_keep_snapshots_deletes_none() {
    let node = node_with("");
    let outcome = rollback_keeping_snapshots(&mut node.steps(), vmid(), "old");
    node.assert_refused(outcome, NEWER);
}
