use agentguard::model::facts::{Address, Route};
use agentguard::model::net::{Protocol, Service};
use agentguard::model::plan::NetworkPlan;

use crate::samples::{DHCP, STATIC, home, ids, plan, plan_in};

fn reaches(plan: &NetworkPlan, address: &str, port: u16) -> bool {
    plan.decide(address.parse().unwrap(), Service::Port(Protocol::Tcp, port), &[]).passes()
}

#[test]
fn what_the_node_knows_to_be_local_is_denied_even_when_public() {
    let mut around = home();
    around.addresses.push(Address { interface: "vmbr1".into(), network: "203.0.113.10/26".parse().unwrap() });
    let on_link =
        |to: &str| Route { interface: "wg0".into(), to: to.parse().unwrap(), via: None, main: false };
    around.routes.extend([on_link("192.0.2.128/25"), on_link("128.0.0.0/1")]);
    around.peers.push("198.51.100.1".parse().unwrap());
    around.storage_servers.push("198.51.100.2".parse().unwrap());
    let (plan, _) = plan_in(&around, STATIC, "[defaults]\ndeny = ['198.51.100.3']");
    for local in [
        "203.0.113.63",
        "192.0.2.200",
        "198.51.100.1",
        "198.51.100.2",
        "198.51.100.3",
        "100.64.0.1",
        "240.0.0.1",
    ] {
        assert!(!reaches(&plan, local, 443), "{local}");
    }
    for public in ["203.0.113.64", "192.0.2.1", "198.51.100.4"] {
        assert!(reaches(&plan, public, 443), "{public}");
    }
}

#[test]
fn resolvers_are_discovered_unless_the_policy_names_them() {
    let config = format!("{STATIC}nameserver: 10.0.0.53 2001:db8::53\n");
    let discovered = plan(&config, "");
    assert!(["10.0.0.53", "192.168.1.1", "192.168.1.2"].iter().all(|resolver| reaches(
        &discovered,
        resolver,
        53
    )));
    assert!(!reaches(&discovered, "192.168.1.3", 53) && !reaches(&discovered, "192.168.1.1", 80));
    let named = plan(&config, "[defaults]\ndns = ['10.0.0.53']");
    assert!(reaches(&named, "10.0.0.53", 53) && !reaches(&named, "192.168.1.1", 53));
}

#[test]
fn an_unusable_resolver_gets_the_pct_line() {
    for resolver in ["127.0.0.53", "100.100.100.100", "2001:db8::53"] {
        let mut around = home();
        around.resolvers = vec![resolver.parse().unwrap()];
        let (_, findings) = plan_in(&around, STATIC, "");
        assert_eq!(ids(&findings), ["no-resolver"]);
        assert_eq!(findings[0].fix.as_deref(), Some("pct set 101 --nameserver 192.168.1.1"));
    }
}

#[test]
fn a_dhcp_gateway_is_the_nodes_only_on_the_same_wire() {
    assert_eq!(plan(DHCP, "").nics[0].gateway, Some("192.168.1.1".parse().unwrap()));
    let (tagged, findings) = plan_in(&home(), &DHCP.replace("ip=", "tag=30,ip="), "");
    assert_eq!((tagged.nics[0].gateway, ids(&findings)), (None, vec!["gateway-unknown"]));
}

#[test]
fn a_door_to_the_nodes_login_is_warned_of() {
    let warnings = |door: &str| plan_in(&home(), STATIC, &format!("[defaults]\nallow = ['{door}']")).1;
    for door in ["0.0.0.0/0", "192.168.1.0/24:22", "192.168.1.5:8000-9000/tcp"] {
        assert_eq!(ids(&warnings(door)), ["door-to-node"], "{door}");
    }
    assert_eq!([warnings("192.168.1.5:11434"), warnings("192.168.1.20")], [[], []]);
}
