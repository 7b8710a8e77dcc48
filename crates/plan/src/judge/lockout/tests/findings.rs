//! Tests when the lockout check refuses a start, and the text of its findings.

use agentguard_pve::firewall::Backend::{Iptables, Nftables};
use agentguard_pve::firewall::testing::{NEIGHBOUR, REMOTE, firewall, net};

use crate::command;
use crate::judge::lockout::{Admin, Admins, admin_reach, judge};
use crate::model::finding::{Finding, Id, Severity};
use serde_json::json;

fn admins(addresses: &[&str]) -> Vec<Admin> {
    addresses
        .iter()
        .map(|address| net(address).into())
        .collect()
}

fn findings(cluster_fw: &str, admins: &Admins) -> Vec<Finding> {
    judge(&firewall(Iptables, cluster_fw), admins, &[22], true)
}

fn kinds(findings: &[Finding]) -> Vec<(Id, Severity)> {
    findings
        .iter()
        .map(|finding| (finding.id, finding.severity))
        .collect()
}

#[test]
fn an_admin_on_another_subnet_is_told_what_to_run() {
    let expected = Finding::refuse(
        Id::Lockout,
        "the datacenter firewall would lock you out: 192.168.20.30 could reach neither ssh (22) nor the web UI (8006)",
    )
    .at("/etc/pve/firewall/cluster.fw", None)
    .because("only 192.168.10.0/24 is allowed by default, and no rule in /etc/pve/firewall/cluster.fw allows your address")
    .fix(command!["agentguard", "datacenter", "allow", "192.168.20.30"]);
    assert_eq!(
        findings("", &Admins::LoggedIn(admins(&[REMOTE, REMOTE]))),
        [expected]
    );
}

#[test]
fn every_configured_admin_must_get_in_but_only_one_who_is_logged_in() {
    let two = admins(&[NEIGHBOUR, REMOTE]);
    assert_eq!(
        kinds(&findings("", &Admins::Configured(two.clone()))),
        [(Id::Lockout, Severity::Refuse)]
    );
    assert_eq!(
        kinds(&findings("", &Admins::LoggedIn(two.clone()))),
        [(Id::Lockout, Severity::Warn)]
    );
    let lenient = judge(
        &firewall(Iptables, ""),
        &Admins::Configured(two),
        &[22],
        false,
    );
    assert_eq!(kinds(&lenient), [(Id::Lockout, Severity::Warn)]);
}

#[test]
fn with_nobody_known_only_a_running_firewall_that_admits_no_one_refuses() {
    let shut = "[OPTIONS]\nenable: 1\n[RULES]\nIN DROP\n";
    for nobody in [Admins::Nobody, Admins::LoggedIn(Vec::new())] {
        let found = findings(shut, &nobody);
        assert_eq!(
            (kinds(&found), found[0].line),
            (vec![(Id::LockoutEveryone, Severity::Refuse)], Some(4))
        );
    }
    assert_eq!(findings("[RULES]\nIN DROP\n", &Admins::Nobody), []);
    assert_eq!(findings("[OPTIONS]\nenable: 1\n", &Admins::Nobody), []);
}

#[test]
fn one_way_in_or_part_of_a_network_only_warns() {
    let partial = findings(
        "[RULES]\nIN SSH(DROP)\n",
        &Admins::Configured(admins(&[NEIGHBOUR])),
    );
    assert_eq!(kinds(&partial), [(Id::LockoutPartial, Severity::Warn)]);
    let wide = findings("", &Admins::Configured(admins(&["192.168.0.0/16"])));
    assert_eq!(kinds(&wide), [(Id::LockoutUnknown, Severity::Warn)]);
    assert_eq!(
        wide[0].fix,
        Some(command!["agentguard", "datacenter", "allow", "192.168.0.0/16"].into())
    );
}

#[test]
fn allow_is_offered_only_where_it_helps() {
    let fix = |backend, cluster_fw, ports: &[u16]| {
        judge(
            &firewall(backend, cluster_fw),
            &Admins::LoggedIn(admins(&[REMOTE])),
            ports,
            true,
        )[0]
        .fix
        .clone()
        .unwrap()
        .to_string()
    };
    assert!(
        fix(Iptables, "[RULES]\nIN DROP\n", &[22])
            .starts_with("make 'IN ACCEPT -source 192.168.20.30 ")
    );
    assert!(fix(Nftables, "[RULES]\nIN DROP\n", &[22]).starts_with("agentguard datacenter allow"));
    assert!(fix(Iptables, "", &[2222]).contains("-dport 2222,8006"));
    assert!(
        fix(Iptables, "[IPSET blacklist]\n192.168.20.0/24\n", &[22]).contains("[IPSET blacklist]")
    );
}

#[test]
fn skipped_lines_say_how_to_write_them_and_do_not_flood_the_log() {
    let found = findings(
        "[RULES]\nIN ACCEPT -source 192.168.20.1/24\n|IN nonsense\n",
        &Admins::Nobody,
    );
    assert_eq!(
        (kinds(&found), found[0].line),
        (vec![(Id::FirewallLineSkipped, Severity::Warn)], Some(2))
    );
    assert_eq!(
        found[0].fix,
        Some("write 192.168.20.0/24 for the network, or 192.168.20.1 for the host".into())
    );

    let dos = findings("[OPTIONS]\r\nenable: 1\r\n[RULES]\r\n", &Admins::Nobody);
    assert_eq!(
        (dos.len(), dos[0].because.as_deref()),
        (2, Some("the file has DOS line endings"))
    );
    let many: String = (0..500).map(|n| format!("IN ACCEPT -p x{n}\n")).collect();
    assert_eq!(
        findings(&format!("[RULES]\n{many}"), &Admins::Nobody).len(),
        11
    );
}

#[test]
fn the_report_as_json() {
    let firewall = firewall(Iptables, "[RULES]\nIN DROP # all\n");
    let file = "/etc/pve/firewall/cluster.fw";
    let because = format!("'IN DROP' on line 2 of {file} drops it");
    let reach = json!({"state": "blocked", "because": because, "file": file, "line": 2});
    assert_eq!(
        json!(admin_reach(&firewall, &net(REMOTE).into(), &[22])),
        json!({"address": REMOTE, "locked_out": true, "ssh": reach, "web": reach})
    );
    assert_eq!(json!(firewall.backend()), "iptables");
}
