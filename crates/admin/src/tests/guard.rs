//! Tests of `enable` and `disable`.

use anyhow::Result;

use agentguard_plan::model::finding::Id;
use agentguard_plan::testing::samples::STATIC;

use crate::change::steps::Steps;
use crate::disable::disable;
use crate::enable::{EnableOutcome, EnableResult, attach_guard};
use crate::platform::{FactSource, PolicyStore};
use crate::testing::{FakeNode, OWN_SECTION, error, finding_ids, json, vmid};

fn unguarded(extra: &str) -> FakeNode {
    let node = FakeNode::with_config(&format!(
        "hostname: box\nunprivileged: 1\nrootfs: tank:subvol-101-disk-0\n{STATIC}{extra}"
    ));
    node.state().running.insert(vmid());
    node
}

fn enable(steps: &mut Steps<FakeNode>) -> Result<EnableResult> {
    attach_guard(steps, vmid(), None::<fn(&mut Steps<FakeNode>) -> _>)
}

#[test]
fn enable_confines_a_running_container_before_it_calls_pct() {
    let node = unguarded("");
    let result = enable(&mut node.steps()).unwrap();
    let nic = STATIC.trim().strip_prefix("net0: ").unwrap();
    assert_eq!(
        node.calls(),
        [
            "enforce plan",
            "write firewall",
            &format!(
                "pct set 101 --hookscript=local:snippets/agentguard --tags=agentguard --net0={nic},firewall=1"
            ),
            "pct set 101 --description",
            "pct snapshot 101 agentguard-base --description",
            "enforce plan",
            "write firewall",
            "record policy history"
        ]
    );
    assert_eq!(json(&result), r#"{"snapshot":"agentguard-base"}"#);
}

#[test]
fn enable_refuses_before_anything_changes() {
    let node = unguarded("dev0: /dev/kvm\n");
    let mut steps = node.steps();
    let result = enable(&mut steps).unwrap();
    assert!(matches!(
        result.outcome,
        EnableOutcome::Refused { has_changed: false }
    ));
    assert_eq!(finding_ids(&steps), [Id::Device]);
    assert_eq!(json(&result), r#"{"snapshot":null}"#);
    node.assert_unchanged();
}

#[test]
fn enable_stops_if_the_profile_is_refused() {
    let node = unguarded("");
    let refuse = |_: &mut Steps<FakeNode>| Ok(false);
    let result = attach_guard(&mut node.steps(), vmid(), Some(refuse)).unwrap();
    assert!(matches!(result.outcome, EnableOutcome::Refused { .. }));
    node.assert_unchanged();
}

#[test]
fn enable_leaves_the_config_alone_if_the_rules_cannot_be_loaded() {
    let node = unguarded("");
    node.fail("enforce");
    assert_eq!(
        error(enable(&mut node.steps())),
        "cannot confine the running container: injected failure"
    );
    assert_eq!(node.calls(), ["enforce plan"]);
}

#[test]
fn dry_runs_change_nothing() {
    let node = unguarded("hookscript: local:snippets/mine\n");
    let mut steps = node.dry_run();
    enable(&mut steps).unwrap();
    assert_eq!(steps.done.last().unwrap(), "take snapshot agentguard-base");
    node.assert_unchanged();

    let node = FakeNode::guarded("");
    node.state().policy = OWN_SECTION.into();
    let mut steps = node.dry_run();
    disable(&mut steps, vmid()).unwrap();
    assert_eq!(steps.done.len(), 3);
    node.assert_unchanged();
}

#[test]
fn disable_restores_what_enable_replaced() {
    let node = unguarded("hookscript: local:snippets/mine\ntags: web\n");
    enable(&mut node.steps()).unwrap();
    assert!(node.policy().effective(vmid()).chain.is_some());
    disable(&mut node.steps(), vmid()).unwrap();

    let container = node.container(vmid()).unwrap();
    let config = &container.config.current;
    assert!(!container.is_guarded());
    assert_eq!(config.get("hookscript"), Some("local:snippets/mine"));
    assert_eq!(config.get("tags"), Some("web"));
    assert_eq!(config.notes, b"");
    assert_eq!(node.policy().effective(vmid()).chain, None);
}

#[test]
fn disable_removes_the_hookscript_before_the_rules() {
    let node = FakeNode::guarded("");
    let result = disable(&mut node.steps(), vmid()).unwrap();
    assert_eq!(
        node.calls(),
        ["pct set 101 --delete=hookscript", "remove guard"]
    );
    assert_eq!(json(&result), "{}");

    let node = FakeNode::guarded("");
    node.fail("pct set");
    assert!(disable(&mut node.steps(), vmid()).is_err());
    assert_eq!(node.calls(), ["pct set 101 --delete=hookscript"]);
}

#[test]
fn disable_never_ends_a_quarantine() {
    let node = FakeNode::guarded("");
    node.state().quarantine_flags.insert(vmid());
    node.assert_refused(disable(&mut node.steps(), vmid()), "is quarantined");

    let node = FakeNode::guarded("");
    node.state().before_lock = Some(|state| state.quarantine_flags.extend([vmid()]));
    assert!(error(disable(&mut node.steps(), vmid())).contains("is quarantined"));
    assert_eq!(
        node.calls(),
        [
            "pct set 101 --delete=hookscript",
            "pct set 101 --hookscript=local:snippets/agentguard"
        ]
    );
}
