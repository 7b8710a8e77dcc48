//! Tests of the removal of copies.

use agentguard_admin::testing::{FakeNode, GUARDED, OWN_SECTION, error, vmid};

use super::platform::{claim, store};
use crate::copies::record::{BaseVersion, CopyRecord};
use crate::copies::remove::{reap_copies, remove, remove_old_templates};
use crate::platform::SandboxPlatform;

const DESTROY: &str = "pct destroy 101 --force=1";

fn record() -> CopyRecord {
    CopyRecord::new(vmid(), "100".parse().unwrap(), 7)
}

/// Returns a node on which CT 101 has the token of [`record`], and `stored` is its record.
fn copy(extra: &str, stored: &CopyRecord) -> FakeNode {
    let node = FakeNode::guarded(extra);
    node.state().configs.get_mut(&vmid()).unwrap().current.notes = record().notes("A copy").into();
    store(&node, stored);
    node
}

fn reason_kept(node: &FakeNode) -> Option<String> {
    remove(&mut node.steps(), claim(node, vmid())).unwrap()
}

#[test]
fn the_record_is_deleted_last() {
    let node = copy("", &record());
    node.state().policy = OWN_SECTION.into();
    assert_eq!(reason_kept(&node), None);
    assert_eq!(
        node.calls(),
        [
            "save record",
            DESTROY,
            "remove rules",
            "write policy",
            "delete record"
        ]
    );
}

#[test]
fn nothing_is_destroyed_without_both_parts_of_the_proof() {
    let node = copy("", &record());
    node.state().copy_records.clear();
    assert!(reason_kept(&node).is_some());
    node.assert_unchanged();

    let node = copy(
        "",
        &CopyRecord {
            token: "other".into(),
            ..record()
        },
    );
    assert!(reason_kept(&node).is_some());
    assert_eq!(node.calls(), ["delete record"]);
}

#[test]
fn a_held_copy_is_handed_over_without_its_installation_policy() {
    let node = copy("", &record());
    node.state().quarantine_flags.insert(vmid());
    assert!(reason_kept(&node).is_some());
    assert_eq!(node.calls(), ["delete record"]);

    let node = copy(
        "protection: 1\n",
        &CopyRecord {
            is_installing: true,
            ..record()
        },
    );
    assert!(reason_kept(&node).is_some());
    assert_eq!(node.calls(), ["end installation", "delete record"]);
}

#[test]
fn a_finished_installation_is_kept() {
    let node = copy(
        &format!("[agentguard-base]\n{GUARDED}"),
        &CopyRecord {
            is_installing: true,
            ..record()
        },
    );
    assert_eq!(reason_kept(&node).unwrap(), "it is complete");
    assert_eq!(node.calls(), ["delete record"]);
}

#[test]
fn an_interrupted_clone_is_unlocked_with_its_source() {
    let node = copy("lock: create\n", &record());
    node.add(record().source, "lock: disk\n");
    reap_copies(&mut node.steps()).unwrap();
    assert_eq!(
        node.calls()[1..4],
        ["pct unlock 100", "pct unlock 101", DESTROY]
    );
}

#[test]
fn a_copy_that_cannot_be_destroyed_is_killed_and_keeps_its_record() {
    let node = copy("lock: backup\n", &record());
    assert_eq!(
        error(reap_copies(&mut node.steps())),
        "cannot destroy CT 101: the container is locked"
    );
    assert_eq!(node.calls(), ["save record", DESTROY, "kill"]);
    assert!(node.copy_record(vmid()).is_some());
}

#[test]
fn a_container_with_a_version_1_record_is_not_reaped() {
    let node = copy(
        "",
        &CopyRecord {
            version: 1,
            ..record()
        },
    );
    reap_copies(&mut node.steps()).unwrap();
    node.assert_unchanged();
}

#[test]
fn a_template_stays_while_it_is_current_or_linked() {
    let template_of = Some(BaseVersion {
        id: None,
        taken_at: Some(5),
    });
    let node = copy(
        "template: 1\n",
        &CopyRecord {
            template_of,
            ..record()
        },
    );
    node.add(record().source, "[agentguard-base]\nsnaptime: 5\n");
    remove_old_templates(&mut node.steps()).unwrap();

    let linked = "102".parse().unwrap();
    node.add(record().source, "[agentguard-base]\nsnaptime: 6\n");
    node.add(linked, "rootfs: tank:subvol-101-disk-0/subvol-102-disk-0\n");
    remove_old_templates(&mut node.steps()).unwrap();

    node.state().configs.remove(&linked);
    remove_old_templates(&mut node.dry_run()).unwrap();
    node.assert_unchanged();

    remove_old_templates(&mut node.steps()).unwrap();
    assert!(node.calls().contains(&DESTROY.into()));
}
