//! Runs every case in `tests/fixtures/lockout` with both firewall backends.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use agentguard_pve::firewall::testing::{BOTH, attach, inputs, net};
use agentguard_pve::firewall::{Backend, NodeFirewall, ReachState};

use crate::judge::lockout::{Admin, admin_reach};

fn expected(facts: &HashMap<&str, &str>, backend: Backend) -> [ReachState; 2] {
    let labelled = ["tcp_22", "tcp_8006"].map(|key| {
        if facts[key] == "yes" {
            ReachState::Open
        } else {
            ReachState::Blocked
        }
    });
    match facts["under_nftables"].split(':').next().unwrap() {
        _ if backend == Backend::Iptables => labelled,
        "same" => labelled,
        "differs" | "probably differs" => [ReachState::Open; 2],
        "off" => [ReachState::Open; 2],
        "unknown" => [ReachState::Unknown; 2],
        other => panic!("no such label: {other}"),
    }
}

#[test]
fn every_case_is_judged_as_labelled() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/lockout");
    let cases: Vec<_> = fs::read_dir(root)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .filter(|p| p.is_dir())
        .collect();
    assert!(!cases.is_empty());
    for (case, backend) in cases
        .iter()
        .flat_map(|case| BOTH.map(|backend| (case, backend)))
    {
        let read = |name| fs::read_to_string(case.join(name)).unwrap_or_default();
        let text = read("facts.txt");
        let facts: HashMap<&str, &str> = text
            .lines()
            .filter_map(|line| line.split_once(": "))
            .collect();

        let mut node = inputs(backend, &read("cluster.fw"), &read("host.fw"));
        node.interfaces.clear();
        node.routes.clear();
        for address in [facts["node_address"], facts["node_address6"]]
            .into_iter()
            .filter(|&a| a != "-")
        {
            attach(&mut node, facts["bridge"], address);
        }
        node.hostname_addresses = vec![facts["hostname_resolves_to"].parse().unwrap()];
        let firewall = NodeFirewall::read(&node);
        let admin = Admin {
            interface: Some(facts["admin_arrives_on"].into()),
            ..net(facts["admin_source"]).into()
        };
        let report = admin_reach(&firewall, &admin, &[22]);

        // The labels describe the firewall as configured, but the report assumes that it is
        // enabled.
        let now = if firewall.enabled() {
            [report.ssh.state, report.web.state]
        } else {
            [ReachState::Open; 2]
        };
        let ignored = backend == Backend::Nftables && facts["under_nftables"].starts_with("off");
        let context = format!("{} under {backend:?}: {report:?}", case.display());
        assert_eq!(firewall.backend(), backend, "{context}");
        assert_eq!(
            firewall.enabled(),
            facts["firewall_enabled"] == "yes" && !ignored,
            "{context}"
        );
        assert_eq!(now, expected(&facts, backend), "{context}");
    }
}
