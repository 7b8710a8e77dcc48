//! Tests of `snapshot` and `snapshots --clear`.

use agentguard_plan::judge::snapshots::{BASE, id_in};
use agentguard_plan::model::finding::Id;

use crate::snapshots::{clear, snapshot};
use crate::testing::{FakeNode, GUARDED, error, finding_ids, id, json, vmid};

fn with_base() -> FakeNode {
    FakeNode::guarded(&format!("[{BASE}]\n{GUARDED}"))
}

fn names(node: &FakeNode) -> Vec<String> {
    node.state().configs[&vmid()]
        .snapshots
        .keys()
        .cloned()
        .collect()
}

#[test]
fn a_manual_snapshot_records_the_container_id() {
    let node = FakeNode::guarded("");
    let result = snapshot(&mut node.steps(), vmid(), false, None).unwrap();
    let name = &result.snapshot;
    assert_eq!(
        node.calls(),
        [format!("pct snapshot 101 {name} --description")]
    );
    assert_eq!(
        id_in(&node.state().configs[&vmid()].snapshots[name]),
        Some(id(1))
    );
}

#[test]
fn the_old_base_is_deleted_only_after_a_snapshot_has_succeeded() {
    let node = with_base();
    let result = snapshot(&mut node.steps(), vmid(), true, None).unwrap();
    let calls = node.calls();
    let temporary = calls[0].split(' ').nth(3).unwrap();
    assert_eq!(
        calls,
        [
            format!("pct snapshot 101 {temporary} --description"),
            format!("pct delsnapshot 101 {BASE} --force=0"),
            format!("pct snapshot 101 {BASE} --description"),
            format!("pct delsnapshot 101 {temporary} --force=0")
        ]
    );
    assert_eq!(json(&result), r#"{"snapshot":"agentguard-base"}"#);

    node.fail("pct snapshot");
    assert!(snapshot(&mut node.steps(), vmid(), true, None).is_err());
    assert_eq!(names(&node), [BASE]);
}

#[test]
fn the_temporary_snapshot_stays_if_the_new_base_fails() {
    let node = with_base();
    node.fail("pct snapshot 101 agentguard-base");
    let message = error(snapshot(&mut node.steps(), vmid(), true, None));
    let [temporary] = &names(&node)[..] else {
        panic!("expected one snapshot")
    };
    assert!(message.ends_with(&format!(
        "take snapshot {temporary}; delete snapshot {BASE}"
    )));
}

#[test]
fn unsuitable_containers_are_refused() {
    for (line, reason) in [
        ("lock: backup\n", "is locked (backup)"),
        ("template: 1\n", "is a template"),
        ("mp0: /srv,mp=/srv\n", "cannot be snapshotted"),
    ] {
        let node = FakeNode::guarded(line);
        node.assert_refused(snapshot(&mut node.steps(), vmid(), false, None), reason);
    }
    let node = with_base();
    node.state().quarantine_flags.insert(vmid());
    node.assert_refused(
        snapshot(&mut node.steps(), vmid(), false, None),
        "would thaw it",
    );
}

#[test]
fn a_dry_run_or_a_declined_confirmation_changes_nothing() {
    let node = with_base();
    node.state().declines = true;
    snapshot(&mut node.dry_run(), vmid(), true, None).unwrap();
    assert_eq!(clear(&mut node.dry_run(), vmid()).unwrap().deleted, [BASE]);
    node.assert_refused(snapshot(&mut node.steps(), vmid(), true, None), "declined");
    node.assert_refused(clear(&mut node.steps(), vmid()), "declined");
}

#[test]
fn clear_keeps_other_snapshots_and_forces_incomplete_ones() {
    let node = FakeNode::guarded(&format!("[{BASE}]\nsnapstate: delete\n[mine]\n{GUARDED}"));
    let mut steps = node.steps();
    let result = clear(&mut steps, vmid()).unwrap();
    assert_eq!(
        node.calls(),
        ["pct delsnapshot 101 agentguard-base --force=1"]
    );
    assert_eq!(finding_ids(&steps), [Id::OtherSnapshots]);
    assert_eq!(json(&result), r#"{"deleted":["agentguard-base"]}"#);
}
