//! A sample home network, and generators of random policies for it.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use agentguard_pve::container::Config;
use agentguard_pve::id::Vmid;

use crate::judge::network;
use crate::model::container_id::ContainerId;
use crate::model::facts::{NodeAddress, NodeNetwork, NodeRoute};
use crate::model::finding::Finding;
use crate::model::lease::Lease;
use crate::model::plan::NetworkPlan;
use crate::policy::Policy;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config as Runs, RngSeed};

pub const DHCP: &str = "net0: name=eth0,bridge=vmbr0,hwaddr=BC:24:11:00:01:01,ip=dhcp\n";
pub const STATIC: &str =
    "net0: name=eth0,bridge=vmbr0,hwaddr=BC:24:11:00:01:01,ip=192.168.1.51/24,gw=192.168.1.1\n";

pub fn seeded(cases: u32) -> Runs {
    Runs {
        cases,
        rng_seed: RngSeed::Fixed(101),
        failure_persistence: None,
        ..Runs::default()
    }
}

pub fn vmid() -> Vmid {
    "101".parse().unwrap()
}

pub fn id(random: u64) -> ContainerId {
    ContainerId::new(vmid(), random)
}

pub fn home() -> NodeNetwork {
    let route = |to: &str, via: Option<&str>| NodeRoute {
        interface: "vmbr0".into(),
        to: to.parse().unwrap(),
        via: via.map(|via| via.parse().unwrap()),
        main: true,
    };
    NodeNetwork {
        addresses: vec![NodeAddress {
            interface: "vmbr0".into(),
            network: "192.168.1.5/24".parse().unwrap(),
        }],
        routes: vec![
            route("0.0.0.0/0", Some("192.168.1.1")),
            route("192.168.1.0/24", None),
        ],
        resolvers: vec!["192.168.1.2".parse().unwrap()],
        ..NodeNetwork::default()
    }
}

/// Returns the plan and its findings. `ovs0` is treated as an Open vSwitch bridge.
pub fn plan_in(
    environment: &NodeNetwork,
    config: &str,
    policy: &str,
) -> (NetworkPlan, Vec<Finding>) {
    plan_leased(environment, config, policy, &[])
}

pub fn plan_leased(
    environment: &NodeNetwork,
    config: &str,
    policy: &str,
    leases: &[Lease],
) -> (NetworkPlan, Vec<Finding>) {
    let config = Config::parse(config.as_bytes());
    let policy = Policy::parse(policy.as_bytes());
    assert_eq!(policy.errors(vmid()), []);
    let section = &config.next_start();
    let policy = &policy.effective(vmid());
    let ovs_bridges = &BTreeSet::from(["ovs0".into()]);
    network::plan(&network::NetworkInput {
        vmid: vmid(),
        section,
        policy,
        environment,
        ovs_bridges,
        leases,
        follows_leases: false,
    })
}

pub fn plan(config: &str, policy: &str) -> NetworkPlan {
    plan_in(&home(), config, policy).0
}

/// Returns the ids of the findings, as they are serialized in JSON.
pub fn ids(findings: &[Finding]) -> Vec<String> {
    findings
        .iter()
        .map(|finding| {
            serde_json::to_value(finding.id)
                .unwrap()
                .as_str()
                .unwrap()
                .into()
        })
        .collect()
}

const NETS: &[&str] = &[
    "192.168.1.20",
    "192.168.1.1",
    "192.168.1.16/28",
    "192.168.0.0/16",
    "10.1.2.3",
    "203.0.113.0/25",
    "0.0.0.0/0",
];
const PORTS: &[&str] = &[
    "1",
    "22",
    "53",
    "60-70",
    "80",
    "81",
    "8000-8010",
    "8005-65535",
];

/// Generates addresses at and around the boundaries of the networks that the random policies use.
pub fn any_address() -> impl Strategy<Value = Ipv4Addr> {
    let edges = [
        "192.168.1.20",
        "192.168.1.1",
        "192.168.1.16",
        "192.168.1.31",
        "192.168.255.255",
        "10.1.2.3",
        "203.0.113.127",
        "198.51.100.7",
    ];
    (select(edges.to_vec()), -1..=1).prop_map(|(edge, step)| {
        edge.parse::<Ipv4Addr>()
            .unwrap()
            .to_bits()
            .wrapping_add_signed(step)
            .into()
    })
}

pub fn any_port() -> impl Strategy<Value = u16> {
    select(vec![
        1, 2, 21, 22, 23, 53, 59, 60, 70, 71, 80, 81, 82, 443, 8000, 8004, 8010, 8011, 65535,
    ])
}

pub fn any_plan() -> impl Strategy<Value = NetworkPlan> {
    let protocol = || select(vec!["", "/tcp", "/udp"]);
    let allow = (select(NETS), prop::option::of(select(PORTS)), protocol()).prop_map(
        |(net, ports, protocol)| {
            format!(
                "{net}{}{protocol}",
                ports.map(|ports| format!(":{ports}")).unwrap_or_default()
            )
        },
    );
    let inbound = (select(PORTS), protocol(), select(NETS))
        .prop_map(|(ports, protocol, net)| format!("{ports}{protocol} from {net}"));
    let lists = (
        prop::collection::vec(allow, 0..6),
        prop::collection::vec(inbound, 0..4),
        prop::collection::vec(select(NETS), 0..2),
    );
    (
        lists,
        select(vec![DHCP, STATIC]),
        select(vec![
            "",
            "",
            "dns = []",
            "dns = ['10.1.2.3']",
            "egress = 'allowlist'",
            "egress = 'none'",
        ]),
    )
        .prop_map(|((allow, inbound, deny), config, more)| {
            plan(
                config,
                &format!(
                    "[defaults]\nallow = {allow:?}\ninbound = {inbound:?}\ndeny = {deny:?}\n{more}"
                ),
            )
        })
}

/// Returns `VMID.fw` with the rules for this plan.
pub fn with_guard(file: Option<&[u8]>, plan: &NetworkPlan) -> Vec<u8> {
    crate::render::firewall::with_guard(file, plan, &crate::model::mark::Mark::new(id(1), plan))
}
