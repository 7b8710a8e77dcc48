//! Tests of `destroy`, and of the clean-up after a failed `create`.

use agentguard_admin::platform::{FactSource, PolicyStore};
use agentguard_admin::testing::{FakeNode, OWN_SECTION, error, json, vmid};
use agentguard_pve::ha::HaResource;

use super::platform::claim;
use crate::create::container::undo;
use crate::destroy::destroy;

const DESTROY: &str = "pct destroy 101 --force=1";

fn with_section() -> FakeNode {
    let node = FakeNode::guarded("");
    node.state().policy = OWN_SECTION.into();
    node
}

#[track_caller]
fn assert_refused(node: &FakeNode, reason: &str) {
    node.assert_refused(destroy(&mut node.steps(), vmid()), reason);
}

#[test]
fn removes_the_container_then_its_rules_and_section() {
    let node = with_section();
    let result = destroy(&mut node.steps(), vmid()).unwrap();
    assert_eq!(node.calls(), [DESTROY, "remove rules", "write policy"]);
    assert!(!node.policy().has_section(vmid()));
    assert_eq!(json(&result), "{}");
}

#[test]
fn the_section_of_another_container_stays() {
    let node = with_section();
    node.state().policy = OWN_SECTION.replace("0001", "0002");
    destroy(&mut node.steps(), vmid()).unwrap();
    assert_eq!(node.calls(), [DESTROY, "remove rules"]);
}

#[test]
fn containers_that_must_stay_are_refused() {
    assert_refused(&FakeNode::with_config("hostname: db\n"), "is not guarded");
    assert_refused(&FakeNode::guarded("protection: 1\n"), "is protected");
    assert_refused(&FakeNode::guarded("lock: backup\n"), "is locked");

    let node = with_section();
    node.state().quarantine_flags.insert(vmid());
    assert_refused(&node, "is quarantined");

    let node = with_section();
    node.state().ha.insert(vmid(), HaResource::default());
    assert_refused(&node, "HA manages");

    let node = with_section();
    node.add(
        "102".parse().unwrap(),
        "rootfs: tank:subvol-101-disk-0/subvol-102-disk-0\n",
    );
    assert_refused(&node, "destroy them first: 102");
}

#[test]
fn a_dry_run_or_a_declined_confirmation_changes_nothing() {
    let node = with_section();
    node.state().declines = true;
    let mut steps = node.dry_run();
    destroy(&mut steps, vmid()).unwrap();
    assert_eq!(steps.done[0], "destroy CT 101");
    assert_refused(&node, "declined");
}

#[test]
fn the_container_is_checked_again_after_the_confirmation() {
    let node = with_section();
    node.state().during_confirmation = Some(|state| state.set("protection", "1"));
    assert_refused(&node, "is protected");

    let node = with_section();
    node.state().during_confirmation = Some(|state| state.firewalls.clear());
    assert_refused(&node, "has been replaced");
}

#[test]
fn the_rules_and_section_stay_if_pct_fails() {
    let node = with_section();
    node.fail("pct destroy");
    assert_eq!(
        error(destroy(&mut node.steps(), vmid())),
        "cannot destroy CT 101: injected failure"
    );
    assert_eq!(node.calls(), [DESTROY]);
}

#[test]
fn undoing_create_removes_only_a_section_that_it_added() {
    let node = with_section();
    let before = FakeNode::default().node().unwrap();
    undo(
        &mut node.steps(),
        &before,
        vmid(),
        Some(claim(&node, vmid())),
    )
    .unwrap();
    assert_eq!(
        node.calls(),
        [DESTROY, "remove rules", "write policy", "delete record"]
    );

    let node = with_section();
    undo(&mut node.steps(), &node.node().unwrap(), vmid(), None).unwrap();
    assert_eq!(node.calls(), [DESTROY, "remove rules"]);
}

#[test]
fn undoing_create_spares_a_quarantined_container() {
    let node = with_section();
    node.state().quarantine_flags.insert(vmid());
    let outcome = undo(
        &mut node.steps(),
        &node.node().unwrap(),
        vmid(),
        Some(claim(&node, vmid())),
    );
    node.assert_refused(outcome, "the container is quarantined");
}
