use std::net::Ipv4Addr;

use agentguard_pve::container::Config;
use agentguard_pve::firewall::{
    self, GuestFirewall, Inputs, NodeFirewall, ReachState, RuleDirection,
};

use super::without_guard;
use crate::judge::guest_firewall;
use crate::model::mark::Mark;
use crate::model::net::{Protocol, Service};
use crate::model::plan::{Decision, NetworkPlan};
use crate::testing::samples::{
    STATIC, any_address, any_plan, any_port, plan, seeded, vmid, with_guard,
};
use proptest::prelude::*;
use proptest::sample::select;

const HANDWRITTEN: &[u8] = include_bytes!("../../../../../tests/fixtures/handwritten.fw");
const OWN_ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 168, 1, 51);

fn node(nftables: bool) -> NodeFirewall {
    NodeFirewall::read(&Inputs {
        cluster_fw: Some(b"[OPTIONS]\nenable: 1\n".into()),
        host_fw: nftables.then(|| b"[OPTIONS]\nnftables: 1\n".into()),
        nftables_installed: true,
        ..Inputs::default()
    })
}

fn any_file() -> impl Strategy<Value = Option<Vec<u8>>> {
    let lines = [
        "[OPTIONS]",
        "[options]",
        "[RULES]",
        " [rules]\t",
        "[RULES] # no",
        "[RULES]\r",
        "[ALIASES]",
        "[IPSET mine] # x",
        "[group g]",
        "",
        " ",
        "enable: 1",
        "enable: 0",
        "ENABLE:0 ",
        "enable: 0\r",
        "enable: true",
        "policy_out: DROP",
        "# agentguard: mine",
        "# [agentguard] v1 a comment line",
        "IN ACCEPT -p tcp -dport 80 # agentguard test",
        "|OUT DROP",
        "10.0.0.1",
    ];
    let line = prop_oneof![9 => select(lines.to_vec()).prop_map(Vec::from), 1 => any::<Vec<u8>>()];
    prop::option::weighted(
        0.95,
        prop::collection::vec(line, 0..14).prop_map(|lines| lines.join(&b'\n')),
    )
}

fn any_service() -> impl Strategy<Value = Service> {
    prop_oneof![4 => (select(Protocol::BOTH.to_vec()), any_port()).prop_map(|(p, port)| Service::Port(p, port)), 1 => Just(Service::Other)]
}

fn proxmox_verdict(
    guest: &GuestFirewall,
    direction: RuleDirection,
    peer: Ipv4Addr,
    service: Service,
) -> ReachState {
    let (protocol, port) = match service {
        Service::Port(Protocol::Tcp, port) => (firewall::ProbeProtocol::Tcp, port),
        Service::Port(Protocol::Udp, port) => (firewall::ProbeProtocol::Udp, port),
        Service::Other => (firewall::ProbeProtocol::Icmp, 0),
    };
    let (from, to) = if direction == RuleDirection::Out {
        (OWN_ADDRESS, peer)
    } else {
        (peer, OWN_ADDRESS)
    };
    guest
        .decide(direction, "net0", protocol, from.into(), to.into(), port)
        .state
}

/// Returns the verdict of the kernel rules. The peer is treated as the DHCP server, since any host
/// on the subnet could be.
fn kernel_verdict(
    plan: &NetworkPlan,
    direction: RuleDirection,
    peer: Ipv4Addr,
    service: Service,
) -> ReachState {
    let passes = match direction {
        RuleDirection::Out => plan.decide(peer, service, &[peer]).is_allowed(),
        _ => plan.decide_inbound(peer, service).is_some(),
    };
    if passes {
        ReachState::Open
    } else {
        ReachState::Blocked
    }
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn installing_is_idempotent_and_removing_gives_the_file_back(file in any_file(), plan in any_plan(), other in any_plan()) {
        let guarded = with_guard(file.as_deref(), &plan);
        prop_assert_eq!(Mark::find(&guarded).unwrap().map(|mark| mark.vmid), Some(vmid()));
        prop_assert!(GuestFirewall::read(&guarded, &node(false)).enabled());
        prop_assert_eq!(&with_guard(Some(&guarded), &plan), &guarded);
        prop_assert_eq!(&with_guard(Some(&with_guard(file.as_deref(), &other)), &plan), &guarded);
        prop_assert_eq!(without_guard(&guarded), file);
    }

    /// `VMID.fw` is never stricter than the kernel rules, and an admin's accept rules do not make
    /// it looser.
    #[test]
    fn both_renderings_agree(plan in any_plan(), nftables: bool, wide_open: bool, packets in prop::collection::vec((any_address(), any_service()), 30)) {
        let original = wide_open.then_some(&b"[RULES]\nOUT ACCEPT\nIN ACCEPT\n"[..]);
        let guest = GuestFirewall::read(&with_guard(original, &plan), &node(nftables));
        prop_assert_eq!(guest.skipped(), []);
        for (peer, service) in packets {
            for direction in [RuleDirection::Out, RuleDirection::In] {
                let (proxmox, kernel) = (proxmox_verdict(&guest, direction, peer, service), kernel_verdict(&plan, direction, peer, service));
                // Only the kernel rules know the addresses of the allowed names, and only they
                // block other resolvers.
                let kernel_only = direction == RuleDirection::Out && matches!(plan.decide(peer, service, &[]), Decision::ByName | Decision::OtherResolver);
                if plan.decide(peer, service, &[]) == Decision::ByName && kernel_only {
                    prop_assert_eq!(proxmox, ReachState::Open, "{} {:?}", peer, service);
                } else if !kernel_only {
                    prop_assert_eq!(proxmox, kernel, "{:?} {} {:?}", direction, peer, service);
                }
            }
        }
    }
}

#[test]
fn a_handwritten_file_keeps_its_rules_between_ours() {
    let plan = plan(
        STATIC,
        "[defaults]\nallow = ['10.0.0.20:11434/tcp']\ndns = ['192.168.1.1']",
    );
    insta::assert_snapshot!(String::from_utf8(with_guard(Some(HANDWRITTEN), &plan)).unwrap());
}

#[test]
fn an_admin_drop_rule_overrides_an_allow_entry() {
    let plan = plan(STATIC, "[defaults]\nallow = ['192.168.1.20', '10.0.0.20']");
    let guest = GuestFirewall::read(&with_guard(Some(HANDWRITTEN), &plan), &node(false));
    let state = |peer: &str| {
        proxmox_verdict(
            &guest,
            RuleDirection::Out,
            peer.parse().unwrap(),
            Service::Port(Protocol::Tcp, 80),
        )
    };
    assert_eq!(
        [
            state("192.168.1.20"),
            state("10.0.0.20"),
            state("10.0.0.21")
        ],
        [ReachState::Blocked, ReachState::Open, ReachState::Blocked]
    );
}

#[test]
fn an_accept_that_cannot_take_effect_is_reported() {
    let original = b"[RULES]\nOUT ACCEPT -dest 10.0.0.9\nOUT ACCEPT -dest 10.0.0.20\nOUT ACCEPT -p tcp -dport 443\nIN ACCEPT -p tcp -dport 80\n";
    let plan = plan(STATIC, "[defaults]\nallow = ['10.0.0.20:80']");
    let guest = GuestFirewall::read(&with_guard(Some(original), &plan), &node(false));
    let findings = guest_firewall::judge(&plan, &Config::default().current, &guest, &node(false));
    let messages: Vec<_> = findings
        .iter()
        .map(|finding| finding.message.as_str())
        .collect();
    assert_eq!(
        messages,
        [
            "the rule `OUT ACCEPT -dest 10.0.0.9` cannot take effect",
            "the rule `IN ACCEPT -p tcp -dport 80` cannot take effect"
        ]
    );
}

#[test]
fn an_allow_command_is_suggested_only_if_it_is_no_wider_than_the_rule() {
    let plan = plan(STATIC, "");
    for (rule, arguments) in [
        (
            "OUT ACCEPT -dest 10.0.0.0/24 -p udp -dport 5,7:9",
            Some("10.0.0.0/24:5/udp 10.0.0.0/24:7-9/udp"),
        ),
        (
            "IN HTTP(ACCEPT) -source 10.0.0.9",
            Some("--inbound '80 from 10.0.0.9'"),
        ),
        ("OUT ACCEPT -dest 10.0.0.9 -p icmp", None),
        ("OUT ACCEPT -dest 10.0.0.9 -p tcp -sport 80", None),
        ("OUT ACCEPT -dest 10.0.0.1-10.0.0.9", None),
    ] {
        let guest = GuestFirewall::read(format!("[RULES]\n{rule}\n").as_bytes(), &node(false));
        let findings =
            guest_firewall::judge(&plan, &Config::default().current, &guest, &node(false));
        let mut commands = findings[0].fix.iter().flat_map(|fix| fix.commands());
        let offered = commands.find(|command| command.starts_with(&["agentguard", "allow"]));
        assert_eq!(
            offered.map(ToString::to_string),
            arguments.map(|arguments| format!("agentguard allow 101 {arguments}")),
            "{rule}"
        );
    }
}

#[test]
fn rules_added_in_the_web_ui_survive_removal() {
    let guarded = String::from_utf8(with_guard(None, &plan(STATIC, ""))).unwrap();
    let rewritten = guarded
        .replace("[OPTIONS]\n", "[OPTIONS]\n\n")
        .replace("[RULES]\n", "\n[RULES]\n\nOUT DROP -p tcp -dport 25\n")
        + "\n";
    assert_eq!(
        without_guard(rewritten.as_bytes()).unwrap(),
        b"[RULES]\n\nOUT DROP -p tcp -dport 25\n\n"
    );
}

#[test]
fn a_mark_from_a_newer_version_still_guards() {
    assert!(
        Mark::find(b"OUT DROP # [agentguard] v3 vmid=101")
            .unwrap_err()
            .contains("newer")
    );
}

#[test]
fn a_nic_that_would_stop_the_nftables_back_end_is_refused_only_there() {
    let refusals = |config: &str, nftables| {
        let (plan, node) = (plan(config, ""), node(nftables));
        let guest = GuestFirewall::read(&with_guard(None, &plan), &node);
        let findings = guest_firewall::judge(
            &plan,
            &Config::parse(config.as_bytes()).current,
            &guest,
            &node,
        );
        findings.iter().filter(|finding| finding.refuses()).count()
    };
    let typed = STATIC.replace('\n', ",type=veth\n");
    assert_eq!(
        [
            refusals(STATIC, true),
            refusals(&typed.replace("net0", "net31"), true)
        ],
        [1, 1]
    );
    assert_eq!([refusals(STATIC, false), refusals(&typed, true)], [0, 0]);
}
