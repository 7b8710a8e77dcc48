use std::net::{IpAddr, Ipv4Addr};

use agentguard_plan::model::finding::{Finding, Id};
use agentguard_plan::testing::samples::{DHCP, STATIC, home, plan};
use agentguard_pve::container::Config;

use super::*;
use crate::guest_network::{GuestNetwork, GuestRoute};
use crate::host_firewall::forwarding::Forwarding;

fn lan(last: u8) -> Ipv4Addr {
    Ipv4Addr::new(192, 168, 1, last)
}

fn guest(address: Option<u8>, gateway: Option<u8>) -> GuestNetwork {
    GuestNetwork {
        addresses: [(0, address.map(lan).into_iter().collect())].into(),
        route: gateway.map(|via| GuestRoute {
            nic: Some(0),
            via: Some(lan(via)),
            source: address.map(lan),
        }),
        resolvers: vec![lan(20).into()],
        upstreams: Vec::new(),
    }
}

fn link<T>(
    config: &str,
    guest: &GuestNetwork,
    asked_for_lease: bool,
    ask: impl Fn(LinkFacts) -> T,
) -> T {
    ask(LinkFacts {
        plan: &plan(config, ""),
        section: &Config::parse(config.as_bytes()).current,
        environment: &home(),
        guest,
        leases: &[lan(100)],
        requested_lease: asked_for_lease,
        service_is_up: true,
    })
}

fn fix(finding: Option<Finding>) -> String {
    finding.unwrap().fix.unwrap().to_string()
}

#[test]
fn each_fault_of_address_and_route_has_its_own_finding() {
    for (config, guest, asked, expected) in [
        (STATIC, guest(Some(51), Some(1)), true, None),
        (DHCP, guest(Some(100), Some(1)), false, None),
        (
            STATIC,
            guest(Some(77), Some(1)),
            false,
            Some(Id::GuestAddress),
        ),
        (STATIC, guest(None, None), true, Some(Id::DhcpOnStatic)),
        (DHCP, guest(None, None), false, Some(Id::NoAddress)),
        (DHCP, guest(Some(77), Some(1)), false, Some(Id::NoLease)),
        (STATIC, guest(Some(51), None), false, Some(Id::NoRoute)),
        (
            STATIC,
            guest(Some(51), Some(20)),
            false,
            Some(Id::OtherGateway),
        ),
    ] {
        let found = link(config, &guest, asked, |facts| facts.in_guest(true));
        assert_eq!(found.map(|finding| finding.id), expected, "{guest:?}");
    }
    assert_eq!(
        link(STATIC, &guest(Some(51), Some(20)), false, |facts| facts
            .in_guest(false)),
        None
    );
}

#[test]
fn a_fix_keeps_the_rest_of_the_nic() {
    let nic = "pct set 101 --net0 name=eth0,bridge=vmbr0,hwaddr=BC:24:11:00:01:01";
    let found = link(STATIC, &guest(None, None), true, |facts| {
        facts.in_guest(true)
    });
    assert_eq!(fix(found), format!("{nic},ip=dhcp\npct reboot 101"));
    let config = STATIC.replace(",gw=192.168.1.1", "");
    let found = link(&config, &guest(Some(51), None), false, |facts| {
        facts.in_guest(true)
    });
    assert_eq!(
        fix(found),
        format!("{nic},ip=192.168.1.51/24,gw=192.168.1.1\npct reboot 101")
    );
}

#[test]
fn nat_is_blamed_only_behind_a_firewall_bridge_that_the_node_routes_for() {
    let forwarding = Forwarding {
        filters_bridges: true,
        ..Forwarding::default()
    };
    let blames = |gateway: &str| {
        let config = STATIC.replace("gw=192.168.1.1", gateway);
        !link(&config, &guest(Some(51), Some(5)), false, |facts| {
            facts.on_node(&forwarding, Some("zone".into()))
        })
        .is_empty()
    };
    assert!(blames("gw=192.168.1.5,firewall=1"));
    assert!(!blames("gw=192.168.1.5") && !blames("gw=192.168.1.1,firewall=1"));
}

fn names(
    policy: &str,
    resolution: Resolution,
    blocked: &[Ipv4Addr],
    answer_node: &[IpAddr],
) -> Option<Finding> {
    let facts = NameFacts {
        plan: &plan(&format!("{STATIC}nameserver: 192.168.1.1\n"), policy),
        guest: &guest(Some(51), Some(1)),
        name: &"www.example.org".parse().unwrap(),
        resolution,
        blocked,
        responsive_resolvers: answer_node,
        public: &["10.9.0.0/16".parse().unwrap()],
    };
    facts.fault()
}

#[test]
fn a_blocked_resolver_fails_only_if_no_other_answers() {
    let failed = names("", Resolution::Failed, &[lan(20)], &[]).unwrap();
    assert!(failed.refuses());
    assert_eq!(
        failed.fix.unwrap().to_string(),
        "agentguard set 101 --dns 192.168.1.1,192.168.1.2,192.168.1.20"
    );
    let answer = Resolution::Address([198, 51, 100, 10].into());
    assert!(!names("", answer, &[lan(20)], &[]).unwrap().refuses());
    assert_eq!(names("", answer, &[], &[]), None);
}

#[test]
fn a_silent_resolver_is_replaced_by_one_that_answers() {
    let learn = "[defaults]\negress = 'learn'";
    let works = [lan(2).into()];
    assert_eq!(
        fix(names(learn, Resolution::Failed, &[], &works)),
        "agentguard set 101 --dns 192.168.1.2"
    );
    assert!(
        fix(names("", Resolution::Failed, &[], &works))
            .starts_with("pct set 101 --nameserver 192.168.1.2")
    );
}

#[test]
fn fake_addresses_are_added_to_public() {
    let found = names("", Resolution::Address([198, 19, 0, 7].into()), &[], &[]);
    assert_eq!(
        fix(found),
        "agentguard set 101 --public 10.9.0.0/16,198.18.0.0/15"
    );
    assert_eq!(
        names("", Resolution::Address(lan(9)), &[], &[]).unwrap().id,
        Id::NameUnusable
    );
}
