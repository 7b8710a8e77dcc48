//! Tests for a guest's `VMID.fw`.

use crate::firewall::ReachState::{self, Blocked, Open, Unknown};
use crate::firewall::testing::{BOTH, firewall, net};
use crate::firewall::{Addresses, GuestFirewall, ProbeProtocol, RuleDirection};

const CLUSTER: &str = "[ALIASES]\nnas 192.168.10.20\n[IPSET blacklist]\n203.0.113.7\n\
                       [group web]\nOUT Web(ACCEPT) -dest dc/nas # backups\n";

fn guests(text: &str) -> [GuestFirewall; 2] {
    BOTH.map(|backend| GuestFirewall::read(text.as_bytes(), &firewall(backend, CLUSTER)))
}

fn out(
    guest: &GuestFirewall,
    nic: &str,
    protocol: ProbeProtocol,
    to: &str,
    port: u16,
) -> ReachState {
    guest
        .decide(
            RuleDirection::Out,
            nic,
            protocol,
            net("192.168.10.101").ip(),
            net(to).ip(),
            port,
        )
        .state
}

#[test]
fn rules_groups_and_the_policy_decide_in_order() {
    let text = "[OPTIONS]\nenable: 1\npolicy_out: DROP\n[RULES]\nGROUP web -i net0\n\
                OUT DROP -dest 192.168.0.0/16\nOUT Ping(ACCEPT)\n|OUT ACCEPT\n";
    for guest in guests(text) {
        assert_eq!(
            out(&guest, "net0", ProbeProtocol::Tcp, "192.168.10.20", 443),
            Open
        );
        assert_eq!(
            out(&guest, "net1", ProbeProtocol::Tcp, "192.168.10.20", 443),
            Blocked
        );
        assert_eq!(
            out(&guest, "net0", ProbeProtocol::Icmp, "192.168.10.20", 0),
            Blocked
        );
        assert_eq!(
            out(&guest, "net0", ProbeProtocol::Icmp, "198.51.100.1", 0),
            Open
        );
        assert_eq!(
            out(&guest, "net0", ProbeProtocol::Tcp, "198.51.100.1", 443),
            Blocked
        );
        assert_eq!(
            out(&guest, "net0", ProbeProtocol::Udp, "192.168.10.1", 67),
            Unknown
        );

        // The defaults: the dhcp option is on, and policy_in is DROP.
        let guest_ip = net("192.168.10.101").ip();
        let router = net("192.168.10.1").ip();
        let dhcp = guest.decide(
            RuleDirection::Out,
            "net0",
            ProbeProtocol::Udp,
            guest_ip,
            router,
            67,
        );
        assert!(
            dhcp.because
                .starts_with("the dhcp option lets DHCP through"),
            "{dhcp:?}"
        );
        let inbound = guest.decide(
            RuleDirection::In,
            "net0",
            ProbeProtocol::Tcp,
            router,
            guest_ip,
            22,
        );
        assert_eq!(inbound.because, "no rule matches, and policy_in is DROP");

        let rules: Vec<_> = guest.rules().collect();
        let places: Vec<_> = rules
            .iter()
            .map(|rule| (rule.line, rule.called_at, rule.enabled))
            .collect();
        assert_eq!(
            places,
            [
                (6, Some(5), true),
                (6, None, true),
                (7, None, true),
                (8, None, false)
            ]
        );
        assert_eq!(
            (rules[0].comment.as_deref(), rules[0].interface.as_deref()),
            (Some("backups"), Some("net0"))
        );
        assert!(
            matches!(&rules[0].destination, Addresses::Only(set) if set.to_string() == "192.168.10.20")
        );
    }
}

#[test]
fn a_guest_alias_shadows_a_datacenter_alias() {
    let text = "[OPTIONS]\nenable: 1\n[ALIASES]\nnas 10.0.0.20\n[RULES]\nOUT DROP -dest nas\n";
    for guest in guests(text) {
        assert_eq!(
            ["10.0.0.20", "192.168.10.20"].map(|to| out(
                &guest,
                "net0",
                ProbeProtocol::Tcp,
                to,
                80
            )),
            [Blocked, Open]
        );
    }
}

#[test]
fn with_its_firewall_off_only_the_blacklist_of_iptables_applies() {
    let from = |source: &str| {
        guests("[RULES]\nIN DROP\n").map(|guest| {
            guest
                .decide(
                    RuleDirection::In,
                    "net0",
                    ProbeProtocol::Tcp,
                    net(source).ip(),
                    net("192.168.10.101").ip(),
                    22,
                )
                .state
        })
    };
    assert_eq!(
        (from("198.51.100.1"), from("203.0.113.7")),
        ([Open, Open], [Blocked, Open])
    );
}

#[test]
fn a_bad_line_is_skipped_by_iptables_and_stops_nftables() {
    let guests = guests("[OPTIONS]\nenable: 1\n[RULES]\nOUT DROP -i eth0\n");
    assert!(guests.iter().all(|guest| guest.skipped()[0].line == 4));
    assert_eq!(
        guests.map(|guest| out(&guest, "net0", ProbeProtocol::Tcp, "198.51.100.1", 80)),
        [Open, Unknown]
    );
}
