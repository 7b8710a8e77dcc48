//! Tests of `set` on a container.

use agentguard_plan::policy::KeyChange;

use crate::change::summary::Summary;
use crate::platform::PolicyStore;
use crate::set::result::SetOutcome;
use crate::set::{SectionChange, set};
use crate::testing::{FakeNode, OWN_SECTION, id, json, vmid};

fn key(name: &'static str, value: &str) -> SectionChange {
    SectionChange::Keys(vec![KeyChange::Value(name, value.into())])
}

fn running(policy: &str) -> FakeNode {
    let node = FakeNode::guarded("");
    node.state().running.insert(vmid());
    node.state().policy = policy.into();
    node
}

#[test]
fn a_key_is_saved_and_applied() {
    let node = running(OWN_SECTION);
    let change = key("egress", "internet");
    let result = set(&mut node.steps(), vmid(), &change).unwrap();
    assert_eq!(
        node.calls(),
        [
            "write firewall",
            "write policy",
            "enforce plan",
            "write firewall"
        ]
    );
    assert_eq!(
        node.state().policy,
        OWN_SECTION.replace("'none'", "\"internet\"")
    );
    assert_eq!(result.summary(), "updated the policy of CT 101");
    assert_eq!(json(&result), "{}");

    let result = set(&mut node.steps(), vmid(), &change).unwrap();
    assert!(matches!(result.outcome, SetOutcome::Unchanged(_)));
}

#[test]
fn a_dry_run_changes_nothing() {
    for change in [key("egress", "internet"), SectionChange::Reset] {
        let node = running(OWN_SECTION);
        let mut steps = node.dry_run();
        set(&mut steps, vmid(), &change).unwrap();
        assert_eq!(
            steps.done.last().unwrap(),
            "apply it to the running container"
        );
        node.assert_unchanged();
    }
}

#[test]
fn an_impossible_change_is_refused_before_anything_is_written() {
    let node = running("");
    for (change, reason) in [
        (key("id", "101-000000000002"), "--adopt or --reset"),
        (SectionChange::Adopt, "has no section"),
        (SectionChange::CopyFrom(vmid()), "to itself"),
    ] {
        node.assert_refused(set(&mut node.steps(), vmid(), &change), reason);
    }
    node.state().lacks_quorum = true;
    node.assert_refused(
        set(&mut node.steps(), vmid(), &key("egress", "none")),
        "no quorum",
    );
}

#[test]
fn a_section_for_another_hostname_must_be_adopted_first() {
    let node = running("[container.101]\nhostname = 'other'\n");
    node.state().set("hostname", "agent");
    let result = set(&mut node.steps(), vmid(), &key("egress", "none")).unwrap();
    assert!(matches!(result.outcome, SetOutcome::Refused(_)));
    node.assert_unchanged();

    set(&mut node.steps(), vmid(), &SectionChange::Adopt).unwrap();
    assert_eq!(node.policy().section_id(vmid()), Some(id(1)));
}

#[test]
fn an_unguarded_container_is_bound_by_hostname_and_gets_no_rules() {
    let node = FakeNode::with_config("hostname: agent\nunprivileged: 1\n");
    set(&mut node.steps(), vmid(), &key("egress", "none")).unwrap();
    assert_eq!(node.calls(), ["write policy"]);
    assert!(node.state().policy.contains("hostname = \"agent\""));
}

#[test]
fn the_section_of_a_destroyed_container_can_be_removed() {
    let node = FakeNode::default();
    node.state().policy = OWN_SECTION.into();
    let result = set(&mut node.steps(), vmid(), &SectionChange::Reset).unwrap();
    assert!(matches!(result.outcome, SetOutcome::SectionRemoved(_)));
    assert_eq!(node.calls(), ["write policy"]);
    assert!(!node.policy().has_section(vmid()));
}
