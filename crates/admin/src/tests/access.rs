//! Tests of `allow` and `revoke`.

use agentguard_plan::model::finding::Id;
use agentguard_plan::model::temporary::format_deadline;
use agentguard_plan::policy::{AccessEntry, arguments};

use crate::access::allow::{AccessOutcome, allow, allow_for, revoke};
use crate::change::summary::Summary;
use crate::testing::{FakeNode, OWN_SECTION, error, finding_ids, json, vmid};

const SERVER: &str = "192.168.1.20:443";
const APPLIED: [&str; 3] = ["write policy", "enforce plan", "write firewall"];

fn entry(text: &str) -> [AccessEntry; 1] {
    [arguments::target(text).unwrap()]
}

fn running(keys: &str) -> FakeNode {
    let node = FakeNode::guarded("");
    node.state().running.insert(vmid());
    node.state().policy = format!("{OWN_SECTION}{keys}");
    node
}

fn with_server() -> FakeNode {
    running(&format!("allow = ['{SERVER}']\n"))
}

#[test]
fn an_entry_is_saved_before_it_is_applied_even_if_the_config_is_locked() {
    let node = running("");
    node.state().set("lock", "backup");
    let result = allow(&mut node.steps(), vmid(), &entry(SERVER)).unwrap();
    assert_eq!(node.calls(), APPLIED);
    assert_eq!(
        node.state().policy,
        format!("{OWN_SECTION}allow = [\"{SERVER}\"]\n")
    );
    assert_eq!(result.summary(), format!("CT 101: {SERVER} is allowed"));
    assert_eq!(json(&result), "{}");
}

#[test]
fn nothing_changes_without_quorum_or_a_guard() {
    let no_quorum = with_server();
    no_quorum.state().lacks_quorum = true;
    let unguarded = FakeNode::with_config("unprivileged: 1\n");
    for (node, reason) in [(no_quorum, "no quorum"), (unguarded, "not guarded")] {
        node.assert_refused(allow(&mut node.steps(), vmid(), &entry(SERVER)), reason);
        node.assert_refused(revoke(&mut node.steps(), vmid(), &entry(SERVER)), reason);
    }
}

#[test]
fn an_invalid_policy_refuses_allow_but_not_revoke() {
    let node = running(&format!("allow = ['{SERVER}']\nunknown = 1\n"));
    let result = allow(&mut node.steps(), vmid(), &entry("192.168.1.21")).unwrap();
    assert!(matches!(result.outcome, AccessOutcome::Refused));
    node.assert_unchanged();

    revoke(&mut node.steps(), vmid(), &entry(SERVER)).unwrap();
    assert!(!node.state().policy.contains(SERVER));
    assert!(node.state().policy.contains("unknown = 1"));
}

#[test]
fn a_dry_run_reports_the_result_and_changes_nothing() {
    let node = with_server();
    let allowed = allow(&mut node.dry_run(), vmid(), &entry("192.168.1.21:443")).unwrap();
    let revoked = revoke(&mut node.dry_run(), vmid(), &entry(SERVER)).unwrap();
    assert!(matches!(allowed.outcome, AccessOutcome::Allowed));
    assert!(matches!(revoked.outcome, AccessOutcome::Closed));
    node.assert_unchanged();
}

#[test]
fn repeating_an_interrupted_allow_updates_the_rules() {
    let node = with_server();
    allow(&mut node.steps(), vmid(), &entry(SERVER)).unwrap();
    assert_eq!(node.calls(), APPLIED[1..]);
}

#[test]
fn an_entry_that_cannot_be_saved_is_not_applied() {
    let node = running("");
    node.fail("write policy");
    assert!(error(allow(&mut node.steps(), vmid(), &entry(SERVER))).contains("injected failure"));
    assert_eq!(node.calls(), ["write policy"]);
}

#[test]
fn allow_does_not_lift_a_quarantine() {
    let node = running("");
    node.state().quarantine_flags.insert(vmid());
    let result = allow(&mut node.steps(), vmid(), &entry(SERVER)).unwrap();
    assert!(matches!(result.outcome, AccessOutcome::AllowedAfterRelease));
    assert_eq!(node.calls()[..2], ["write policy", "enforce quarantine"]);
}

#[test]
fn a_result_that_cannot_be_checked_is_not_called_allowed() {
    let node = running("");
    node.state().hides_network = true;
    let mut steps = node.steps();
    let result = allow(&mut steps, vmid(), &entry(SERVER)).unwrap();
    assert!(matches!(result.outcome, AccessOutcome::PartlyAllowed));
    assert_eq!(finding_ids(&steps), [Id::Unchecked]);
}

#[test]
fn revoke_removes_the_entry_once() {
    let node = with_server();
    let result = revoke(&mut node.steps(), vmid(), &entry(SERVER)).unwrap();
    assert!(matches!(result.outcome, AccessOutcome::Closed));
    assert_eq!(node.calls(), APPLIED);
    assert!(!node.state().policy.contains(SERVER));

    let result = revoke(&mut node.steps(), vmid(), &entry(SERVER)).unwrap();
    assert!(matches!(result.outcome, AccessOutcome::NoMatch));
}

#[test]
fn an_address_that_needs_no_entry_is_not_called_closed() {
    let node = FakeNode::guarded("");
    let result = revoke(&mut node.steps(), vmid(), &entry("198.51.100.7:443")).unwrap();
    assert!(matches!(result.outcome, AccessOutcome::PartlyClosed));
}

#[test]
fn a_temporary_entry_reports_its_deadline_and_can_be_revoked() {
    let node = running("");
    let result = allow_for(&mut node.steps(), vmid(), &entry(SERVER), Some(3600)).unwrap();
    assert!(matches!(result.outcome, AccessOutcome::Allowed));
    let deadline = format_deadline(result.expires.unwrap());
    assert_eq!(
        result.summary(),
        format!("CT 101: {SERVER} is allowed; it expires at {deadline}")
    );
    assert_eq!(
        node.state().policy,
        format!("{OWN_SECTION}temporary = [\"{SERVER} until {deadline}\"]\n")
    );
    let result = revoke(&mut node.steps(), vmid(), &entry(SERVER)).unwrap();
    assert!(matches!(result.outcome, AccessOutcome::Closed));
    assert_eq!(node.state().policy, OWN_SECTION);
}

#[test]
fn a_duration_does_not_shorten_a_permanent_entry_and_says_so() {
    let node = with_server();
    let before = node.state().policy.clone();
    let result = allow_for(&mut node.steps(), vmid(), &entry(SERVER), Some(60)).unwrap();
    assert_eq!(node.state().policy, before);
    assert_eq!(result.expires, None);
    assert!(result.summary().contains("already allowed permanently"));
}

#[test]
fn revoke_reports_a_wider_temporary_entry_until_it_has_expired() {
    for (year, is_open) in [(2199, true), (2001, false)] {
        let node = running(&format!(
            "allow = ['{SERVER}']\ntemporary = ['192.168.1.0/24 until {year}-01-01T00:00:00Z']\n"
        ));
        let result = revoke(&mut node.steps(), vmid(), &entry(SERVER)).unwrap();
        assert_eq!(
            matches!(result.outcome, AccessOutcome::PartlyClosed),
            is_open
        );
    }
}
