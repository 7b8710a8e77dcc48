//! Property tests on generated files, randomly corrupted files and files of the maximum size.

use agentguard_pve::firewall::edit::{add_management, enable_value, set_enable};
use agentguard_pve::firewall::testing::{BOTH, REMOTE, inputs, net, probe, ssh};
use agentguard_pve::firewall::{
    GuestFirewall, Inputs, NodeFirewall, ProbeProtocol, ReachState, RuleDirection,
};

use super::agreement::firewall_files::{FirewallGenerator, PEERS, TestRng};
use crate::judge::lockout::{Admin, Admins, admin_reach, judge};
use crate::model::finding::Id;
use ipnetwork::IpNetwork;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn any_node(rng: &mut TestRng, allow_fatal: bool) -> Inputs {
    let mut node = FirewallGenerator::new(rng, allow_fatal).node();
    if rng.one_in(2) {
        node.host_fw
            .get_or_insert_default()
            .extend(b"\n[OPTIONS]\nnftables: 1\n");
        node.nftables_installed = true;
        node.nftables_version = rng.one_in(3).then_some([0, 7, 1]);
    }
    node
}

fn any_network(rng: &mut TestRng) -> IpNetwork {
    let address = IpNetwork::from(rng.address(PEERS));
    IpNetwork::new(
        address.ip(),
        address.prefix() - [0, 0, 3, 8, 16][rng.below(5)],
    )
    .unwrap()
}

fn exercise(node: &Inputs, guest_fw: &[u8]) {
    let firewall = NodeFirewall::read(node);
    for admins in [
        Admins::Nobody,
        Admins::Configured(vec![
            net("0.0.0.0/0").into(),
            net("::/0").into(),
            net(REMOTE).into(),
        ]),
    ] {
        judge(&firewall, &admins, &[22], true);
    }
    let guest = GuestFirewall::read(guest_fw, &firewall);
    guest.decide(
        RuleDirection::Out,
        "net0",
        ProbeProtocol::Icmp,
        net("10.0.0.1").ip(),
        net("::1").ip(),
        0,
    );
    guest.rules().for_each(drop);
    set_enable(
        node.cluster_fw.as_deref().unwrap_or_default(),
        Some(u64::MAX),
    )
    .ok();
}

fn is_subsequence(part: &[u8], whole: &[u8]) -> bool {
    let mut rest = whole.iter();
    part.iter().all(|byte| rest.any(|other| other == byte))
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 500,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn damaged_files_never_panic(seed: u64, damage: Vec<(usize, u8)>) {
        let rng = &mut TestRng::new(seed);
        let mut node = any_node(rng, true);
        let mut guest_fw = FirewallGenerator::new(rng, true).guest_fw().into_bytes();
        for file in node.cluster_fw.iter_mut().chain(&mut node.host_fw).chain([&mut guest_fw]) {
            for &(offset, byte) in damage.iter().take(rng.below(30)) {
                let offset = offset % (file.len() + 1);
                let text = if byte % 2 == 0 { vec![byte] } else { rng.pick("é|\u{a0}|[|]|/|-|:|#|+|(|,|\n| |99999").into() };
                file.splice(offset..(offset + rng.below(3)).min(file.len()), text);
            }
        }
        exercise(&node, &guest_fw);
    }

    #[test]
    fn allowing_only_adds_and_is_idempotent(seed: u64) {
        let rng = &mut TestRng::new(seed);
        let node = any_node(rng, true);
        let address = any_network(rng);
        let before = NodeFirewall::read(&node);
        let text = node.cluster_fw.clone().unwrap_or_default();
        if let Ok(Some(edited)) = add_management(&text, address, before.local_network()) {
            prop_assert!(is_subsequence(&text, &edited));
            prop_assert!(add_management(&edited, address, before.local_network()).unwrap().is_none());
            let after = NodeFirewall::read(&Inputs { cluster_fw: Some(edited), ..node });
            let loads = |firewall: &NodeFirewall| !firewall.skipped().iter().any(|line| line.stops_updates);
            prop_assert!(loads(&after) || !loads(&before), "{:?}", after.skipped());
            prop_assert_eq!(after.enabled(), before.enabled());
        }
    }

    #[test]
    fn setting_enable_changes_nothing_else_and_is_idempotent(seed: u64, value in proptest::option::of(0..2u64)) {
        let rng = &mut TestRng::new(seed);
        let node = FirewallGenerator::new(rng, false).node();
        let text = node.cluster_fw.clone().unwrap_or_default();
        if let Ok(edited) = set_enable(&text, value) {
            let edited = edited.unwrap_or(text);
            prop_assert_eq!(enable_value(&edited), value);
            prop_assert!(set_enable(&edited, value).unwrap().is_none());
            let before = NodeFirewall::read(&node);
            let after = NodeFirewall::read(&Inputs { cluster_fw: Some(edited), ..node });
            prop_assert!(PEERS.split('|').all(|peer| ssh(&before, peer) == ssh(&after, peer)));
        }
    }

    #[test]
    fn a_network_agrees_with_each_of_its_addresses(seed: u64) {
        let rng = &mut TestRng::new(seed);
        let firewall = NodeFirewall::read(&any_node(rng, false));
        let network = net(rng.pick("192.168.20.0/27|192.168.20.28/30|192.168.20.128/28|10.0.0.8/29"));
        let each: Vec<ReachState> = network.iter().map(|address| ssh(&firewall, &address.to_string())).collect();
        let expected = if each.iter().all(|&state| state == each[0]) { each[0] } else { ReachState::Unknown };
        prop_assert_eq!(firewall.reach(&probe(&network.to_string(), 22)).state, expected);
    }

    #[test]
    fn the_fix_ends_the_lockout(seed: u64) {
        let rng = &mut TestRng::new(seed);
        let mut node = any_node(rng, false);
        let admin = Admin::from(any_network(rng));
        let ports = [rng.pick("22|22|2222").parse().unwrap()];
        let firewall = NodeFirewall::read(&node);
        let findings = judge(&firewall, &Admins::Configured(vec![admin.clone()]), &ports, true);
        let lockouts = [Id::Lockout, Id::LockoutPartial, Id::LockoutUnknown, Id::LockoutEveryone];
        let lockout = findings.iter().find(|finding| lockouts.contains(&finding.id));
        let fix = lockout.and_then(|finding| finding.fix.as_ref());
        let mut commands = fix.into_iter().flat_map(|fix| fix.commands());
        if let Some(allow) = commands.find(|command| command.starts_with(&["agentguard", "datacenter", "allow"])) {
            let address = &allow.0[3];
            let text = node.cluster_fw.unwrap_or_default();
            node.cluster_fw = add_management(&text, net(address), firewall.local_network()).unwrap();
        } else if let Some(rule) = fix.and_then(|fix| fix.steps[0].label.split('\'').nth(1)) {
            node.host_fw = Some([format!("[RULES]\n{rule}\n").into_bytes(), node.host_fw.unwrap_or_default()].concat());
        } else {
            return Ok(());
        }
        let report = admin_reach(&NodeFirewall::read(&node), &admin, &ports);
        prop_assert_eq!([report.ssh.state, report.web.state], [ReachState::Open; 2], "{:?} {:?}", fix, report);
    }
}

/// Checks files of the maximum size. At this size, a quadratic algorithm would take minutes.
#[test]
fn the_largest_files_are_judged_without_a_panic() {
    let many = |line: &dyn Fn(u32) -> String| (0..20_000).map(line).collect::<String>();
    let address = |n: u32| std::net::Ipv4Addr::from_bits(0x0b00_0000 + 2 * n);
    let files = [
        format!(
            "[IPSET big]\n{}[RULES]\n{}",
            many(&|n| format!("{}\n", address(n))),
            many(&|_| "IN DROP -source +big\n".into())
        ),
        format!(
            "[group big]\n{}[RULES]\n{}",
            many(&|n| format!("IN DROP -source {}\n", address(n))),
            many(&|n| format!("GROUP big -i net{}\n", n % 2))
        ),
        format!("[RULES]\nIN DROP{}", " -log info".repeat(100_000)),
        format!("[IPSET {} x", "]".repeat(1_000_000)),
    ];
    for (file, backend) in files
        .iter()
        .flat_map(|file| BOTH.map(|backend| (file, backend)))
    {
        exercise(
            &inputs(backend, file, ""),
            b"[OPTIONS]\nenable: 1\n[RULES]\nGROUP big\n",
        );
    }
}
