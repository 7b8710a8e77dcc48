use proptest::prelude::*;

use agentguard_plan::model::finding::Finding;
use agentguard_plan::model::net::{Protocol, Service};
use agentguard_plan::model::plan::NetworkPlan;
use agentguard_plan::policy::{AccessEntry, Policy};
use agentguard_plan::testing::samples::{
    STATIC, any_address, any_plan, any_port, home, plan, seeded, vmid, with_guard,
};
use agentguard_pve::container::Config;
use agentguard_pve::firewall::{GuestFirewall, Inputs, NodeFirewall, ReachState};
use agentguard_pve::property::Nic;

use super::*;
use crate::explain::decision::{Flow, deciding_layer};
use crate::explain::network_state::NetworkState;

/// Builds a test fixture. If `rules` is given, the Proxmox firewall is enabled and `101.fw`
/// contains them as the admin's rules.
fn situation(plan: NetworkPlan, rules: Option<&str>) -> NetworkState {
    let config = Config::parse(STATIC.replace("ip=", "firewall=1,ip=").as_bytes());
    let proxmox = rules.map(|rules| {
        let node = NodeFirewall::read(&Inputs {
            cluster_fw: Some("[OPTIONS]\nenable: 1\n".into()),
            ..Inputs::default()
        });
        let file = with_guard(
            Some(format!("[OPTIONS]\nenable: 1\n[RULES]\n{rules}\n").as_bytes()),
            &plan,
        );
        let guest = GuestFirewall::read(&file, &node);
        (node, guest)
    });
    NetworkState {
        stored_plan: plan.clone(),
        node_name: "pve1".into(),
        environment: home(),
        plan,
        nics: vec![Nic::parse(&config.current.keys["net0"]).unwrap()],
        is_unconfined: false,
        service_down: None,
        proxy_down: None,
        admitted_ports: Vec::new(),
        dhcp_servers: Vec::new(),
        leases: Vec::new(),
        admitted: Vec::new(),
        admissions: Vec::new(),
        proxmox,
    }
}

fn refusals(findings: Vec<Finding>) -> Vec<String> {
    findings
        .into_iter()
        .filter(Finding::refuses)
        .filter_map(|finding| Some(finding.fix?.to_string()))
        .collect()
}

fn allow(entry: &str, more: &str, rules: Option<&str>) -> Vec<String> {
    let plan = plan(STATIC, &format!("[defaults]\nallow = ['{entry}']\n{more}"));
    refusals(after_allow(
        &situation(plan, rules),
        &[entry.parse().unwrap()],
    ))
}

fn revoke(entry: &str, policy: &str) -> Vec<String> {
    let file = Policy::parse(policy.as_bytes());
    let situation = &situation(plan(STATIC, policy), None);
    let revocation = Revocation {
        situation,
        file: &file,
        policy: &file.effective(vmid()),
        has_changed: true,
    };
    refusals(revocation.still_open(&entry.parse().unwrap()))
}

#[test]
fn what_can_never_pass_is_not_called_allowed() {
    for entry in [
        "224.0.0.251:5353/udp",
        "127.0.0.1:11434",
        "192.168.1.255",
        "192.168.1.1:67/udp",
        "239.0.0.0/8",
    ] {
        assert_eq!(
            allow(entry, "", None),
            [format!("agentguard revoke 101 {entry}")]
        );
    }
    assert!(
        allow("192.168.1.20:53", "egress = 'learn'", None)[0]
            .starts_with("agentguard set 101 --dns 192.168.1.20")
    );
    for entry in ["192.168.1.0/24", "192.168.1.20", "192.168.1.20:1-1024"] {
        assert_eq!(allow(entry, "egress = 'learn'", None), [""; 0], "{entry}");
    }
}

#[test]
fn a_rule_of_the_admins_is_found_anywhere_in_a_range() {
    let rules = Some("OUT REJECT -dest 192.168.1.77 -p tcp -dport 8005");
    let fix = "pvesh create /nodes/pve1/lxc/101/firewall/rules --type out --dest 192.168.1.64/26 \
               --proto tcp --dport 8000:8010 --action ACCEPT --enable 1";
    assert_eq!(allow("192.168.1.64/26:8000-8010", "", rules), [fix]);
    assert_eq!(allow("192.168.1.64/26:8006-8010", "", rules), [""; 0]);
    assert!(
        allow("192.168.1.5:11434/tcp", "", rules)[0]
            .contains("/nodes/pve1/firewall/rules --type in")
    );
    assert_eq!(allow("192.168.1.0/24:11434", "", rules), [""; 0]);
}

#[test]
fn narrowing_an_inbound_port_keeps_the_rest_of_a_range() {
    let situation = situation(plan(STATIC, "[defaults]\ninbound = ['20-30', '80']"), None);
    let asked = [AccessEntry::Inbound(
        "22 from 192.168.1.20".parse().unwrap(),
    )];
    let fix = "agentguard set 101 --inbound '22 from 192.168.1.20,20-21,23-30,80'";
    assert_eq!(refusals(after_allow(&situation, &asked)), [fix]);
}

#[test]
fn what_needs_no_entry_is_not_called_closed() {
    assert_eq!(
        revoke("198.51.100.7:443", ""),
        ["agentguard set 101 --deny 198.51.100.7"]
    );
    assert_eq!(
        revoke("192.168.0.0/15", ""),
        ["agentguard set 101 --deny 192.168.0.0/15"]
    );
    assert_eq!(
        revoke("192.168.1.1:53", ""),
        ["agentguard set 101 --dns 192.168.1.2"]
    );
    assert_eq!(revoke("192.168.1.0/24", ""), [""; 0]);
    assert_eq!(
        revoke("198.51.100.7", "[defaults]\negress = 'none'"),
        [""; 0]
    );
}

#[test]
fn an_overlapping_preset_keeps_a_name_open() {
    let presets = "[presets]\na = ['x.example', 'y.example']\nb = ['y.example']\n";
    let policy = |section| {
        format!("{presets}[{section}]\negress = 'allowlist'\ndomains = ['@b', 'z.example']")
    };
    assert_eq!(
        revoke("@a", &policy("container.101")),
        ["agentguard revoke 101 @b"]
    );
    assert!(
        revoke("@a", &policy("defaults"))[0]
            .starts_with("agentguard set defaults --domains z.example\n")
    );
}

#[test]
fn an_entry_of_a_profile_is_removed_where_it_is_defined() {
    let policy = "[profile.ci]\nallow = ['10.0.0.1', '10.0.0.2']\n[container.101]\nprofile = 'ci'";
    assert!(
        revoke("10.0.0.1", policy)[0].starts_with("agentguard set profile.ci --allow 10.0.0.2\n")
    );
    let shipped = "[container.101]\nprofile = 'claude'\ndomains = ['a.example']";
    let fix = "agentguard set 101 --delete profile --egress strict --blocked reject --domains a.example \
               && agentguard allow 101 mcp-proxy.anthropic.com claude.ai ";
    assert!(revoke("api.anthropic.com", shipped)[0].starts_with(fix));
    let tightened = format!("[profile.claude]\ninbound = []\ndeny = ['203.0.113.7']\n{shipped}");
    assert!(
        revoke("api.anthropic.com", &tightened)[0]
            .contains("--deny 203.0.113.7 --inbound '' --domains")
    );
}

#[test]
fn only_services_that_were_closed_are_named() {
    let tcp = [22, 5355, 18789].map(|port| (Protocol::Tcp, port));
    let udp = [68, 22, 40000].map(|port| (Protocol::Udp, port));
    let finding = closed_ports(&plan(STATIC, ""), &tcp.into_iter().chain(udp).collect()).unwrap();
    assert!(finding.message.ends_with(": 18789, 22/udp"));
    assert_eq!(closed_ports(&plan(STATIC, ""), &[tcp[0]].into()), None);
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn every_connection_has_a_representative_with_the_same_verdict(plan in any_plan(), peer in any_address(), port in any_port()) {
        let situation = situation(plan, None);
        let entry = format!("{}/tcp", agentguard_plan::model::net::Net::new(peer, 20)).parse().unwrap();
        let flow = Flow { inbound: false, peer, service: Service::Port(Protocol::Tcp, port) };
        let state = deciding_layer(&situation.layers(flow)).unwrap().reach.state;
        let before = situation.flow_verdicts(entry, false).into_iter().rfind(|part| {
            part.flow.peer <= peer && matches!(part.flow.service, Service::Port(_, first) if first <= port)
        });
        prop_assert_ne!(state, ReachState::Unknown);
        prop_assert_eq!(before.map(|part| part.state()), Some(state));
    }
}
