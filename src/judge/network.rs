//! From a container's NICs, its policy and the node's surroundings to a network plan.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use ipnetwork::IpNetwork;

use super::resolvers::{discovered, forwarders, no_names, no_resolver};
use crate::model::facts::{POLICY_FILE, Surroundings, config_file, ipv4};
use crate::model::finding::{Finding, Id};
use crate::model::net::{Net, Protocol, Service};
use crate::model::plan::{Egress, NetworkPlan, NicPlan, PRIVATE};
use crate::model::text::{join, shell_word};
use crate::policy::Effective;
use crate::pve::container::{Entry, Section};
use crate::pve::id::Vmid;
use crate::pve::property::Nic;

/// SSH and the web UI, where they usually are.
pub const LOGIN_PORTS: [u16; 2] = [22, 8006];

pub struct Input<'a> {
    pub vmid: Vmid,
    pub section: &'a Section,
    pub policy: &'a Effective,
    pub around: &'a Surroundings,
    /// Those of the container's bridges that are Open vSwitch's.
    pub ovs_bridges: &'a BTreeSet<String>,
}

/// A NIC that is refused is left out of the plan, so it passes nothing.
pub fn plan(input: &Input) -> (NetworkPlan, Vec<Finding>) {
    let &Input { vmid, section, policy, around, .. } = input;
    let mut nics = Vec::new();
    let mut findings = Vec::new();
    for entry in section.numbered("net") {
        let nic_findings = match plan_nic(input, entry) {
            Ok((nic, notes)) => {
                nics.push(nic);
                notes
            }
            Err(refusal) => vec![*refusal],
        };
        findings.extend(
            nic_findings.into_iter().map(|f| f.key(&entry.key).at(config_file(vmid), Some(entry.line))),
        );
    }
    nics.sort_by_key(|nic| nic.index);

    let gateways = || nics.iter().filter_map(|nic| nic.gateway);
    let routers = around.routes.iter().filter_map(|route| ipv4(route.via?));
    // Any resolver would carry data out, so only a container that has the whole internet may ask one itself.
    let is_open = policy.egress == Egress::Internet;
    let by_name = policy.egress.is_by_name();
    let resolvers = match &policy.dns {
        _ if !is_open => Vec::new(),
        Some(named) => named.clone(),
        None => discovered(section, around).chain(gateways()).collect(),
    };
    let peers = around.peers.iter().copied().filter_map(ipv4);
    let plan = NetworkPlan {
        vmid,
        egress: policy.egress,
        domains: if by_name { policy.all_domains() } else { Vec::new() },
        forwarders: if by_name { forwarders(section, policy, around) } else { Vec::new() },
        local: public_but_local(&nics, policy, around),
        allow: policy.allow.clone(),
        resolvers: sorted(resolvers),
        dhcp_resolver: is_open && policy.dns.is_none(),
        inbound: policy.inbound.clone(),
        never_leased: sorted(around.own_ipv4().chain(routers).chain(gateways()).chain(peers)),
        quarantined: false,
        nics,
    };
    findings.extend(if is_open {
        no_resolver(section, around, &plan)
    } else {
        no_names(section, around, &plan)
    });
    findings.extend(idle_domains(policy));
    findings.extend(door_to_node(vmid, policy, around));
    if !around.unresolved.is_empty() {
        let message = format!(
            "could not resolve {}; if its address is public, it is not blocked as local",
            join(&around.unresolved)
        );
        findings.push(
            Finding::warn(Id::Unresolved, message)
                .fix(format!("add it to /etc/hosts, or its address to `deny` in {POLICY_FILE}")),
        );
    }
    (plan, findings)
}

fn sorted(addresses: impl IntoIterator<Item = Ipv4Addr>) -> Vec<Ipv4Addr> {
    let unique: BTreeSet<_> = addresses.into_iter().collect();
    unique.into_iter().collect()
}

fn net_of(network: IpNetwork) -> Option<Net> {
    ipv4(network.ip()).map(|address| Net::new(address, network.prefix()))
}

fn plan_nic(input: &Input, entry: &Entry) -> Result<(NicPlan, Vec<Finding>), Box<Finding>> {
    let vmid = input.vmid;
    let key = &entry.key;
    let around = input.around;
    let nic = Nic::parse(entry).map_err(|problem| {
        Finding::refuse(Id::Nic, format!("{key} cannot be filtered: {problem}"))
            .fix(format!("remove it, or set it again: pct set {vmid} --net0 name=eth0,bridge=vmbr0,ip=dhcp"))
    })?;
    if input.ovs_bridges.contains(&nic.bridge) && !nic.firewall {
        let refusal = Finding::refuse(
            Id::UnfilteredNic,
            format!("{key} is on Open vSwitch, where the filter cannot see it"),
        );
        let fix = format!("pct set {vmid} --{key} {}", shell_word(&with_firewall(&entry.value)));
        return Err(refusal.because("only firewall=1 puts a Linux bridge in between").fix(fix).into());
    }
    // On a VLAN the node's own address and gateway on that bridge say nothing about the container's.
    let on_bridge = around.addresses.iter().filter(|address| address.interface == nic.bridge && !nic.tagged);
    let node_subnets = Net::outermost(on_bridge.filter_map(|address| net_of(address.network)));
    let (subnet, gateway) = match (nic.address, &node_subnets[..]) {
        (Some(address), _) => (Some(address.into()), nic.gateway),
        (None, [subnet]) => (Some(*subnet), nic.gateway.or(around.gateway_on(&nic.bridge))),
        (None, _) => (None, nic.gateway),
    };
    let mut notes = Vec::new();
    if nic.address.is_none() && !nic.dhcp {
        let message =
            format!("{key} has no IPv4 address in its config, so it can only use one from a DHCP server");
        notes.push(
            Finding::warn(Id::NoAddress, message).fix(format!("set ip=dhcp or ip=ADDRESS/PREFIX in {key}")),
        );
    }
    if gateway.is_none() && nic.dhcp {
        let message = format!(
            "the gateway of {key} is not known, so packets for the internet can be sent to a neighbour"
        );
        notes.push(Finding::note(Id::GatewayUnknown, message).fix(format!("add gw=ADDRESS to {key}")));
    }
    if nic.ipv6 {
        notes.push(
            Finding::note(Id::Ipv6, format!("{key} is set up for IPv6, which is blocked"))
                .fix(format!("remove ip6 from {key}")),
        );
    }
    let address = nic.address.map(|cidr| cidr.ip());
    Ok((NicPlan { index: nic.index, mac: nic.mac, address, subnet, gateway }, notes))
}

/// Whether the node itself is the router of a NIC on this bridge.
pub fn is_routed(bridge: &str, gateway: Option<Ipv4Addr>, around: &Surroundings) -> bool {
    match gateway {
        Some(gateway) => around.is_own(gateway.into()),
        None => {
            around.addresses.iter().any(|own| own.interface == bridge) && around.gateway_on(bridge).is_none()
        }
    }
}

/// A `netN` value with `firewall=1`.
pub fn with_firewall(value: &str) -> String {
    let others = value.split(',').filter(|part| !part.is_empty() && !part.starts_with("firewall="));
    others.chain(["firewall=1"]).collect::<Vec<_>>().join(",")
}

fn public_but_local(nics: &[NicPlan], policy: &Effective, around: &Surroundings) -> Vec<Net> {
    let subnets = around.addresses.iter().filter_map(|address| net_of(address.network));
    // A VPN claims the whole internet with routes such as 0.0.0.0/1, which are not local networks.
    let on_link = around.routes.iter().filter(|route| route.via.is_none() && route.to.prefix() >= 8);
    let routers = around.routes.iter().filter_map(|route| route.via);
    let hosts = routers.chain(around.peers.iter().copied()).chain(around.storage_servers.iter().copied());
    let nets = subnets
        .chain(on_link.filter_map(|route| net_of(route.to)))
        .chain(hosts.filter_map(ipv4).map(Net::from))
        .chain(nics.iter().flat_map(|nic| nic.subnet.into_iter().chain(nic.gateway.map(Net::from))))
        .chain(policy.deny.iter().copied());
    Net::outermost(nets.filter(|net| !PRIVATE.iter().any(|private| private.covers(*net))))
}

pub fn door_to_node(vmid: Vmid, policy: &Effective, around: &Surroundings) -> Option<Finding> {
    let nodes: Vec<_> = around.own_ipv4().chain(around.peers.iter().copied().filter_map(ipv4)).collect();
    let logins = LOGIN_PORTS.map(|port| Service::Port(Protocol::Tcp, port));
    let entry = policy
        .allow
        .iter()
        .find(|entry| nodes.iter().any(|&node| logins.iter().any(|&login| entry.admits(node, login))))?;
    let finding = Finding::warn(
        Id::DoorToNode,
        format!("the `allow` entry {entry} lets it reach SSH or the web UI of Proxmox itself"),
    );
    Some(finding.key("allow").fix(format!("if that is not intended: agentguard revoke {vmid} {entry}")))
}

pub fn idle_domains(policy: &Effective) -> Option<Finding> {
    if policy.egress.is_by_name() || policy.domains.is_empty() {
        return None;
    }
    let message = format!("`domains` has no effect while its egress is \"{}\"", policy.egress);
    let fix = format!(
        "set egress = \"allowlist\" in its section of {POLICY_FILE}\n\
         for a host on the LAN, allow its ADDR:PORT instead"
    );
    Some(Finding::note(Id::DomainsIdle, message).key("egress").fix(fix))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::facts::{Address, Route};
    use crate::tests::samples::{DHCP, STATIC, home, ids, plan, plan_in};

    fn reaches(plan: &NetworkPlan, address: &str, port: u16) -> bool {
        plan.decide(address.parse().unwrap(), Service::Port(Protocol::Tcp, port), &[]).passes()
    }

    #[test]
    fn what_the_node_knows_to_be_local_is_denied_even_when_public() {
        let mut around = home();
        around
            .addresses
            .push(Address { interface: "vmbr1".into(), network: "203.0.113.10/26".parse().unwrap() });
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
        for resolver in ["10.0.0.53", "192.168.1.1", "192.168.1.2"] {
            assert!(reaches(&discovered, resolver, 53), "{resolver}");
        }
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
        assert_eq!((tagged.nics[0].gateway, ids(&findings)), (None, vec!["gateway-unknown".into()]));
    }

    #[test]
    fn allowing_the_nodes_login_gives_a_warning() {
        let warnings = |entry: &str| plan_in(&home(), STATIC, &format!("[defaults]\nallow = ['{entry}']")).1;
        for entry in ["0.0.0.0/0", "192.168.1.0/24:22", "192.168.1.5:8000-9000/tcp"] {
            assert_eq!(ids(&warnings(entry)), ["door-to-node"], "{entry}");
        }
        assert_eq!([warnings("192.168.1.5:11434"), warnings("192.168.1.20")], [[], []]);
    }
}
