use agentguard::judge::switch_on::{Input, judge};
use agentguard::model::finding::{Finding, Severity};
use agentguard::pve::firewall::{Inputs, NodeFirewall};

use crate::vmid;

fn with_rules(rules: &str) -> NodeFirewall {
    NodeFirewall::read(&Inputs {
        cluster_fw: Some(format!("[RULES]\n{rules}\n").into()),
        ..Inputs::default()
    })
}

fn plain(firewall: &NodeFirewall) -> Input<'_> {
    Input {
        firewall,
        peers: &[],
        runs_ceph: false,
        serves_nfs: false,
        mounts_nfs: false,
        waiting_guests: &[],
    }
}

/// The rule that a finding's fix quotes.
fn suggested(finding: &Finding) -> &str {
    finding.fix.as_ref().unwrap().split('\'').nth(1).unwrap()
}

#[test]
fn a_plain_node_gets_no_warning() {
    assert_eq!(judge(&plain(&with_rules(""))), []);
}

#[test]
fn the_rule_suggested_for_ceph_ends_the_warning_once_it_covers_every_peer() {
    let peers = ["10.0.0.2", "10.0.1.2"].map(|peer| peer.parse().unwrap());
    let findings =
        |rules: &str| judge(&Input { runs_ceph: true, peers: &peers, ..plain(&with_rules(rules)) });
    let rule = |network| suggested(&findings("")[0]).replace("CEPH-NETWORK", network);
    assert_eq!(findings(&rule("10.0.0.0/24"))[0].id, "ceph");
    assert_eq!(findings(&rule("10.0.0.0/16")), []);
}

#[test]
fn nfs_and_waiting_guests_only_warn() {
    let firewall = with_rules("");
    let only = |input| {
        let [finding] = <[Finding; 1]>::try_from(judge(&input)).unwrap();
        assert_eq!(finding.severity, Severity::Warn);
        finding.message
    };
    assert!(only(Input { serves_nfs: true, ..plain(&firewall) }).contains("serves NFS"));
    assert!(only(Input { mounts_nfs: true, ..plain(&firewall) }).contains("mounts NFS"));
    let guests = [vmid()];
    assert!(only(Input { waiting_guests: &guests, ..plain(&firewall) }).ends_with("101"));
}
