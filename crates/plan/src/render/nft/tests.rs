//! Snapshot tests of the rendered nftables rules.

use super::{Layout, LoadTransaction, LoadedObjects};
use crate::model::learned::{LearnedAddress, LearnedState};
use crate::model::plan::NetworkPlan;
use crate::render::nft;
use crate::testing::samples::{DHCP, STATIC, plan, vmid};
use insta::assert_snapshot;

/// Returns the script for a first load. Lists of all 32 veth names are truncated after the second
/// name.
fn script(plan: &NetworkPlan) -> String {
    script_in(Layout::Netdev, plan)
}

fn script_in(layout: Layout, plan: &NetworkPlan) -> String {
    let load = LoadTransaction {
        layout,
        plan,
        present: LoadedObjects::default(),
        previous_plan: None,
        plugged: vec![0],
        remembered: Default::default(),
    };
    let shorten = |line: &str| match line.split_once(", \"veth101i2\"") {
        Some((head, _)) => format!("{head}, ... }}\n"),
        None => format!("{line}\n"),
    };
    load.script().lines().map(shorten).collect()
}

/// Returns the lines that a policy adds to (+) and removes from (-) the default rules.
fn effect_of(config: &str, policy: &str) -> String {
    difference(
        &script(&plan(STATIC, "")),
        &script(&plan(config, &format!("[defaults]\n{policy}"))),
    )
}

/// Returns the lines in which a layout differs from the `Netdev` layout.
fn effect_of_layout(layout: Layout) -> String {
    let whole = |layout| nft::shared(layout) + &script_in(layout, &plan(STATIC, ""));
    difference(&whole(Layout::Netdev), &whole(layout))
}

fn difference(before: &str, after: &str) -> String {
    let only_in = |sign: char, one: &str, other: &str| -> String {
        let lines = one
            .lines()
            .filter(|line| other.lines().all(|known| known != *line));
        lines
            .map(|line| format!("{sign} {}\n", line.trim()))
            .collect()
    };
    only_in('-', before, after) + &only_in('+', after, before)
}

#[test]
fn shared_tables() {
    assert_snapshot!(nft::shared(Layout::Netdev));
}

#[test]
fn bridge_layout() {
    assert_snapshot!(effect_of_layout(Layout::Bridge));
}

#[test]
fn only_base_chains_are_recognised_as_hook_chains() {
    let hooks = [0, 31].map(|nic| nft::hook_chains(vmid(), nic));
    assert!(hooks.iter().flatten().all(|name| nft::is_hook_chain(name)));
    assert!(!nft::chain_names(&plan(DHCP, "")).any(|name| nft::is_hook_chain(&name)));
}

#[test]
fn static_address() {
    assert_snapshot!(script(&plan(STATIC, "")));
}

#[test]
fn dhcp() {
    assert_snapshot!(script(&plan(DHCP, "")));
}

#[test]
fn cut_off() {
    assert_snapshot!(script(&NetworkPlan::block_all(vmid())));
}

#[test]
fn allow() {
    let policy = "allow = ['10.0.0.1', '10.0.0.2:11434', '10.0.5.0/24:8000-8010/tcp']";
    assert_snapshot!(effect_of(STATIC, policy));
}

#[test]
fn deny() {
    assert_snapshot!(effect_of(STATIC, "deny = ['203.0.113.7']"));
}

#[test]
fn inbound() {
    assert_snapshot!(effect_of(
        STATIC,
        "inbound = ['3000 from 192.168.1.0/24', '60000-60010/udp']"
    ));
}

#[test]
fn allowlist() {
    assert_snapshot!(effect_of(
        STATIC,
        "egress = 'allowlist'\ndomains = ['example.org']"
    ));
}

#[test]
fn no_internet() {
    assert_snapshot!(effect_of(STATIC, "egress = 'none'"));
}

#[test]
fn second_nic() {
    let config =
        format!("{STATIC}net1: name=eth1,bridge=vmbr1,hwaddr=BC:24:11:00:01:02,ip=10.77.0.51/24\n");
    assert_snapshot!(effect_of(&config, ""));
}

#[test]
fn a_reload_restores_only_the_public_addresses_of_allowed_names() {
    let plan = plan(
        STATIC,
        "[defaults]\negress = 'allowlist'\ndomains = ['kept.example']\ndeny = ['203.0.113.4']",
    );
    let admissions = [
        ("203.0.113.1", "kept.example", 130),
        ("203.0.113.2", "kept.example", 90),
        ("203.0.113.3", "revoked.example", 130),
        ("203.0.113.4", "kept.example", 130),
        ("192.168.1.20", "kept.example", 130),
    ]
    .map(|(address, name, until)| LearnedAddress {
        address: address.parse().unwrap(),
        name: name.parse().unwrap(),
        until,
    });
    let remembered = LearnedState {
        addresses: admissions.into(),
        now: 100,
        ..LearnedState::default()
    };
    let script = LoadTransaction {
        layout: Layout::Netdev,
        plan: &plan,
        present: LoadedObjects::default(),
        previous_plan: Some(&plan),
        plugged: vec![],
        remembered,
    }
    .script();
    let elements = |set: &str| {
        script
            .lines()
            .find(|line| line.contains(&format!("set {set} ")))
            .unwrap()
            .split_once("elements = ")
            .unwrap()
            .1
    };
    assert_eq!(elements("c101_admitted"), "{ 203.0.113.1 timeout 30s }; }");
    assert_eq!(elements("c101_busy"), "{ 203.0.113.1, 203.0.113.2 }; }");
}

#[test]
fn every_rule_that_a_temporary_entry_adds_to_a_nic_has_its_deadline() {
    let base = "[container.101]\negress = 'allowlist'\ninbound = [22, '22/udp']\n";
    let before = script(&plan(STATIC, base));
    for entry in [
        "192.168.1.20",
        "192.168.1.20:11434",
        "a.example",
        "a.example:22",
        "inbound 3000",
        "inbound 3000/udp from 192.168.1.0/24",
    ] {
        let policy = format!("{base}temporary = ['{entry} until 2026-03-01T14:30:00Z']");
        let added = difference(&before, &script(&plan(STATIC, &policy)));
        let rules: Vec<_> = added
            .lines()
            .filter(|it| !it.starts_with("+ set ") && !it.contains("_ended_"))
            .filter(|it| *it != "+ tcp dport 22 return" && *it != "+ tcp sport 22 return")
            .collect();
        assert!(rules.len() >= 2, "{entry}");
        for rule in rules {
            assert!(
                rule.starts_with('+') && rule.contains("meta time < 1772375400 "),
                "{rule}"
            );
        }
    }
}

#[test]
fn a_reload_restores_the_addresses_of_a_temporary_name_only_under_its_deadline() {
    let policy = "[container.101]\negress = 'allowlist'\n\
        temporary = ['a.example until 2026-03-01T14:30:00Z']";
    let plan = plan(STATIC, policy);
    let load = LoadTransaction {
        layout: Layout::Netdev,
        plan: &plan,
        present: LoadedObjects::default(),
        previous_plan: Some(&plan),
        plugged: vec![0],
        remembered: LearnedState {
            addresses: vec![LearnedAddress {
                address: [203, 0, 113, 7].into(),
                name: "a.example".parse().unwrap(),
                until: 60,
            }],
            ..LearnedState::default()
        },
    };
    let script = load.script();
    let sets = script.lines().filter(|line| line.contains("203.0.113.7"));
    let names: Vec<_> = sets.filter_map(|it| it.split_whitespace().nth(1)).collect();
    assert_eq!(
        names,
        [
            "c101_admitted_until_1772375400",
            "c101_busy_until_1772375400"
        ]
    );
}

#[test]
fn an_entry_with_a_port_keeps_only_that_port_in_use() {
    let policy = "[container.101]\negress = 'allowlist'\ndomains = ['a.example:22']\n\
        temporary = ['a.example:5432 until 2026-03-01T14:30:00Z']";
    let plan = plan(STATIC, policy);
    let load = LoadTransaction {
        layout: Layout::Netdev,
        plan: &plan,
        present: LoadedObjects::default(),
        previous_plan: Some(&plan),
        plugged: vec![0],
        remembered: LearnedState {
            addresses: vec![LearnedAddress {
                address: [203, 0, 113, 7].into(),
                name: "a.example".parse().unwrap(),
                until: 0,
            }],
            ..LearnedState::default()
        },
    };
    let script = load.script();
    let lines_with = |text| script.lines().filter(move |line| line.contains(text));
    let sets: Vec<_> = lines_with("203.0.113.7").collect();
    assert_eq!(sets.len(), 2);
    assert!(sets[0].contains("c101_busy_ports ") && sets[0].contains("{ 203.0.113.7 . 22 }"));
    assert!(
        sets[1].contains("c101_busy_ports_until") && sets[1].contains("{ 203.0.113.7 . 5432 }")
    );
    let updates_port =
        lines_with("@c101_admitted_ports").map(|it| it.contains("update @c101_busy_ports"));
    assert_eq!(updates_port.collect::<Vec<_>>(), [true; 2]);
}

#[test]
fn the_connections_of_a_temporary_inbound_entry_stay_cut_until_it_is_allowed_again() {
    let with = |entry: &str| {
        plan(
            STATIC,
            &format!("[container.101]\ntemporary = ['inbound {entry} until 2026-03-01T14:30:00Z']"),
        )
    };
    let first_rule = |plan: &NetworkPlan| {
        let script = script(plan);
        let mut lines = script
            .lines()
            .skip_while(|it| !it.contains("chain c101_0_sent"));
        lines.nth(1).unwrap().trim().to_owned()
    };
    let cut = "tcp flags & (syn | ack) != syn jump c101_ended_sent";
    let [timed, plain] = [with("3000"), plan(STATIC, "")];
    assert_eq!(
        first_rule(&timed),
        format!("tcp sport 3000 meta time >= 1772375400 {cut}")
    );
    assert_eq!(first_rule(&with("40000")), first_rule(&plain));

    let after = |old: &NetworkPlan, new: &NetworkPlan| {
        let mut new = new.clone();
        new.succeed(old);
        new
    };
    let pruned = after(&timed, &plain);
    assert_eq!(first_rule(&pruned), format!("tcp sport 3000 {cut}"));
    assert!(!pruned.differs_at(&plain, 0));
    assert_eq!(after(&pruned, &plain), pruned);
    assert_eq!(after(&pruned, &timed), timed);
}
