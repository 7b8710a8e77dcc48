//! Tests of `clone`.

use anyhow::Result;

use agentguard_admin::platform::{FactSource, PolicyStore};
use agentguard_admin::testing::{FakeNode, FakeState, GUARDED, OWN_SECTION, error, json, vmid};
use agentguard_plan::judge::snapshots::BASE;
use agentguard_pve::container::Config;
use agentguard_pve::id::Vmid;

use crate::copies::clone::{CloneResult, clone};
use crate::copies::make::CopyOptions;

fn ct(number: u32) -> Vmid {
    number.to_string().parse().unwrap()
}

fn source(extra: &str) -> FakeNode {
    let node = FakeNode::guarded(&format!("hostname: agent\n{extra}"));
    node.state().policy = OWN_SECTION.into();
    node
}

fn template() -> FakeNode {
    source("template: 1\n")
}

fn with_base(storage: &str) -> FakeNode {
    source(&format!("[{BASE}]\n{}", GUARDED.replace("tank", storage)))
}

fn clone_on(node: &FakeNode) -> Result<CloneResult> {
    clone(&mut node.steps(), vmid(), &CopyOptions::default())
}

fn calls_of(node: &FakeNode, prefix: &str) -> Vec<String> {
    let mut calls = node.calls();
    calls.retain(|call| call.starts_with(prefix));
    calls
}

fn take_vmid_200(state: &mut FakeState) {
    state
        .configs
        .insert(ct(200), Config::parse(b"hostname: other\n"));
}

#[test]
fn a_copy_is_recorded_first_and_gets_its_own_address_id_and_section() {
    let node = template();
    let result = clone_on(&node).unwrap();
    assert_eq!(
        json(&result),
        r#"{"vmid":200,"linked":true,"hostname":"agent-200"}"#
    );
    let copy = node.container(ct(200)).unwrap();
    let nic = copy.config.current.get("net0").unwrap();
    assert!(
        nic.starts_with("name=eth0,bridge=vmbr0,ip=dhcp,hwaddr="),
        "{nic}"
    );
    assert!(!GUARDED.contains(nic.rsplit('=').next().unwrap()));
    assert_eq!(
        node.calls(),
        [
            "save record",
            "pct clone 101 200 --full=0 --hostname=agent-200",
            "reset identity",
            "copy firewall",
            "clear flag",
            &format!("pct set 200 --net0={nic}"),
            "save record",
            "write firewall",
            "write policy",
            "delete record"
        ]
    );
    assert!(copy.is_guarded());
    assert_eq!(node.policy().section_id(ct(200)), Some(copy.spare_id));
    assert_eq!(
        node.policy().effective(ct(200)).egress,
        node.policy().effective(vmid()).egress
    );
    assert!(node.state().policy.starts_with(OWN_SECTION));
}

#[test]
fn copies_on_zfs_share_one_template() {
    let node = with_base("tank");
    clone_on(&node).unwrap();
    clone_on(&node).unwrap();
    assert_eq!(
        calls_of(&node, "pct clone"),
        [
            &format!("pct clone 101 200 --snapname={BASE} --full=1 --hostname=agent-base"),
            "pct clone 200 201 --full=0 --hostname=agent-201",
            "pct clone 200 202 --full=0 --hostname=agent-202"
        ]
    );
    assert_eq!(calls_of(&node, "pct template"), ["pct template 200"]);
    assert!(node.state().copy_records.keys().eq([&ct(200)]));
}

#[test]
fn a_storage_that_cannot_link_gets_a_full_copy() {
    let node = with_base("local");
    assert!(!clone_on(&node).unwrap().linked);
    assert_eq!(
        calls_of(&node, "pct clone"),
        [format!(
            "pct clone 101 200 --snapname={BASE} --full=1 --hostname=agent-200"
        )]
    );
}

#[test]
fn a_source_that_cannot_be_copied_is_refused_before_any_change() {
    let node = source("");
    node.assert_refused(clone_on(&node), "no base snapshot");
    let refuses = |arrange: fn(&mut FakeState), reason| {
        let node = template();
        arrange(&mut node.state());
        node.assert_refused(clone_on(&node), reason);
    };
    refuses(|state| state.set("lock", "backup"), "is locked");
    refuses(|state| state.lacks_quorum = true, "no quorum");
    refuses(|state| state.lacks_space = true, "no space");
    refuses(
        |state| state.quarantine_flags.extend([vmid()]),
        "is quarantined",
    );
    refuses(
        |state| state.policy.push_str("unknown = 1\n"),
        "would not start",
    );
}

#[test]
fn a_dry_run_skips_vmids_with_a_section_and_changes_nothing() {
    let node = with_base("tank");
    node.state().policy.push_str("[container.200]\n");
    let result = clone(&mut node.dry_run(), vmid(), &CopyOptions::default()).unwrap();
    assert_eq!(json(&result), r#"{"vmid":201,"linked":true}"#);
    node.assert_unchanged();
}

#[test]
fn a_failure_leaves_no_container_record_or_section() {
    for call in [
        "pct clone",
        "reset identity",
        "copy firewall",
        "pct set",
        "write policy",
        "pct template",
    ] {
        let node = with_base("tank");
        node.fail(call);
        assert!(
            error(clone_on(&node)).contains("injected failure"),
            "{call}"
        );
        let state = node.state();
        assert!(state.configs.keys().eq([&vmid()]), "{call}");
        assert!(state.copy_records.is_empty(), "{call}");
        assert_eq!(state.policy.trim(), OWN_SECTION.trim(), "{call}");
    }
}

#[test]
fn the_record_stays_if_the_cleanup_also_fails() {
    let node = template();
    node.fail("pct set");
    node.fail("pct destroy");
    assert!(error(clone_on(&node)).contains("the service will remove CT 200"));
    assert!(node.state().copy_records.contains_key(&ct(200)));
}

#[test]
fn a_vmid_that_was_taken_meanwhile_is_left_alone_and_the_next_is_used() {
    let node = template();
    node.state().before_clone = Some(take_vmid_200);
    assert_eq!(clone_on(&node).unwrap().vmid, ct(201));
    assert_eq!(calls_of(&node, "pct destroy"), [""; 0]);
    assert!(node.state().copy_records.is_empty());
}

#[test]
fn a_requested_vmid_is_never_replaced() {
    let node = template();
    node.state().before_clone = Some(take_vmid_200);
    let options = CopyOptions {
        vmid: Some(ct(200)),
        ..CopyOptions::default()
    };
    assert!(error(clone(&mut node.steps(), vmid(), &options)).contains("already exists"));
    assert!(error(clone(&mut node.steps(), vmid(), &options)).contains("is in use"));
    assert_eq!(calls_of(&node, "pct").len(), 1);
}
