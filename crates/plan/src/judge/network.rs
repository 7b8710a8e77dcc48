//! Computes a network plan from a container's NICs, its policy and the node's network environment.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use agentguard_pve::container::{ConfigEntry, ConfigSection};
use agentguard_pve::id::Vmid;
use agentguard_pve::property::Nic;

use super::fixes;
use super::local::{self, net_of};
use super::resolvers::{discovered, forwarders, no_names, no_resolver};
use crate::command;
use crate::model::facts::{NodeNetwork, SERVICE, config_file, ipv4};
use crate::model::finding::{Finding, Id};
use crate::model::fix::Fix;
use crate::model::lease::{DhcpReply, Lease};
use crate::model::net::{Net, Protocol, Service};
use crate::model::plan::{Egress, NetworkPlan, NicPlan};
use crate::model::secret::SecretName;
use crate::model::text::{join, join_commas};
use crate::policy::EffectivePolicy;

/// The default ports of SSH and the web UI.
pub const LOGIN_PORTS: [u16; 2] = [22, 8006];

/// The input of [`plan`].
pub struct NetworkInput<'a> {
    pub vmid: Vmid,
    pub section: &'a ConfigSection,
    pub policy: &'a EffectivePolicy,
    pub environment: &'a NodeNetwork,
    /// The container's bridges that are Open vSwitch bridges.
    pub ovs_bridges: &'a BTreeSet<String>,
    pub leases: &'a [Lease],
    /// Whether the service is running, and therefore learns leases from DHCP replies.
    pub follows_leases: bool,
}

/// Computes the network plan and its findings. A refused NIC is left out of the plan, so all of its
/// traffic is blocked.
pub fn plan(input: &NetworkInput) -> (NetworkPlan, Vec<Finding>) {
    let &NetworkInput {
        vmid,
        section,
        policy,
        environment,
        ..
    } = input;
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
            nic_findings
                .into_iter()
                .map(|f| f.key(&entry.key).at(config_file(vmid), Some(entry.line))),
        );
    }
    nics.sort_by_key(|nic| nic.index);

    let gateways = || nics.iter().filter_map(|nic| nic.gateway);
    let routers = environment
        .routes
        .iter()
        .filter_map(|route| ipv4(route.via?));
    let leases = Nic::all_in(section).filter_map(|nic| lease_of(&nic, input.leases));
    let leased: Vec<_> = leases
        .flat_map(|lease| lease.resolvers.iter().copied())
        .collect();
    let public = local::public(policy);
    // Any resolver can be used to exfiltrate data, so only a container with full internet access
    // may query one directly.
    let is_open = policy.egress == Egress::Internet;
    let by_name = policy.egress.is_by_name();
    let resolvers = match &policy.dns {
        _ if !is_open => Vec::new(),
        Some(named) => named.clone(),
        None => discovered(section, environment)
            .chain(gateways())
            .chain(leased.iter().copied())
            .collect(),
    };
    let peers = environment.peers.iter().copied().filter_map(ipv4);
    let plan = NetworkPlan {
        vmid,
        egress: policy.egress,
        rejects: policy.rejects,
        domains: if by_name {
            policy.all_domains()
        } else {
            Vec::new()
        },
        secrets: if policy.egress == Egress::None {
            Vec::new()
        } else {
            policy.secrets.clone()
        },
        forwarders: if by_name || (is_open && !policy.secrets.is_empty()) {
            forwarders(section, policy, environment, &leased)
        } else {
            Vec::new()
        },
        local: local::local(&nics, policy, &public, environment),
        public,
        allow: policy.allow.clone(),
        resolvers: sorted(resolvers),
        dhcp_resolver: is_open && policy.dns.is_none(),
        inbound: policy.inbound.clone(),
        temporary: policy
            .temporary
            .iter()
            .filter(|grant| by_name || !grant.entry().is_name())
            .cloned()
            .collect(),
        ended_inbound: Vec::new(),
        never_leased: sorted(
            environment
                .local_ipv4_addresses()
                .chain(routers)
                .chain(gateways())
                .chain(peers),
        ),
        quarantined: false,
        nics,
    };
    findings.extend(if is_open {
        no_resolver(section, environment, &plan, &leased)
    } else {
        no_names(section, environment, &plan)
    });
    findings.extend(ineffective_domains(vmid, policy));
    findings.extend(node_login_exposed(vmid, policy, environment));
    findings.extend(unusable_secrets(vmid, policy));
    if !environment.unresolved.is_empty() {
        let message = format!(
            "could not resolve {}; if its address is public, it is not blocked as local",
            join(&environment.unresolved)
        );
        findings.push(Finding::warn(Id::Unresolved, message).fix(Fix::run(
            "make the name resolve on this node; or, with its address",
            command!["agentguard", "set", "defaults", "--deny", "ADDRESS"],
        )));
    }
    findings.extend(environment.cluster.damaged.iter().map(local::damaged));
    (plan, findings)
}

fn sorted(addresses: impl IntoIterator<Item = Ipv4Addr>) -> Vec<Ipv4Addr> {
    let unique: BTreeSet<_> = addresses.into_iter().collect();
    unique.into_iter().collect()
}

fn plan_nic(
    input: &NetworkInput,
    entry: &ConfigEntry,
) -> Result<(NicPlan, Vec<Finding>), Box<Finding>> {
    let vmid = input.vmid;
    let key = &entry.key;
    let environment = input.environment;
    let nic = Nic::parse(entry).map_err(|problem| {
        Finding::refuse(Id::Nic, format!("{key} cannot be filtered: {problem}")).fix(
            Fix::from(fixes::delete_config(vmid, key))
                .and("then add a NIC again, as net0 to net31"),
        )
    })?;
    if input.ovs_bridges.contains(&nic.bridge) && !nic.firewall {
        let refusal = Finding::refuse(
            Id::UnfilteredNic,
            format!("{key} is on Open vSwitch, where the filter cannot see it"),
        );
        let fix = fixes::set_config(vmid, key, with_firewall(&entry.value));
        return Err(refusal
            .because("only firewall=1 puts a Linux bridge in between")
            .fix(fix)
            .into());
    }
    let segment = segment_of(&nic);
    let lease = lease_of(&nic, input.leases);
    // For a NIC on a VLAN, the node's address and gateway on the untagged bridge do not apply.
    let on_bridge = environment
        .addresses
        .iter()
        .filter(|address| address.interface == segment);
    let node_subnet =
        match Net::remove_nested(on_bridge.filter_map(|address| net_of(address.network)))[..] {
            [subnet] if nic.address.is_none() => Some(subnet),
            _ => None,
        };
    let subnet = nic
        .address
        .map(Net::from)
        .or(lease.and_then(|lease| lease.subnet))
        .or(node_subnet);
    let is_on_link = |gateway: &Ipv4Addr| subnet.is_none_or(|subnet| subnet.contains(*gateway));
    let gateway = nic
        .gateway
        .or(lease.and_then(|lease| lease.router))
        .or(input.policy.gateway.filter(is_on_link))
        .or(node_subnet
            .filter(|net| subnet == Some(*net))
            .and(environment.gateway_on(&segment)));

    let mut notes = Vec::new();
    let set_nic = |value: String| fixes::set_config(vmid, key, value);
    if nic.address.is_none() && !nic.dhcp {
        let message = format!(
            "{key} has no IPv4 address in its config, so it can only use one from a DHCP server"
        );
        let fix = set_nic(without(&entry.value, &["ip"]) + ",ip=dhcp");
        notes.push(Finding::warn(Id::NoAddress, message).fix(fix));
    }
    // If the service is running, it will learn the gateway from the first lease.
    if gateway.is_none() && nic.dhcp && (lease.is_some() || !input.follows_leases) {
        let message = format!(
            "the gateway of {key} is not known, so packets for the internet can be sent to a neighbour"
        );
        let fix = match lease {
            Some(_) => Fix::run(
                "if the NIC has a gateway",
                fixes::set(vmid, ["--gateway", "ADDRESS"]),
            ),
            None => command!["systemctl", "start", SERVICE].into(),
        };
        notes.push(Finding::note(Id::GatewayUnknown, message).fix(fix));
    }
    if nic.ipv6 {
        let fix = set_nic(without(&entry.value, &["ip6", "gw6"]));
        notes.push(
            Finding::note(
                Id::Ipv6,
                format!("{key} is set up for IPv6, which is blocked"),
            )
            .fix(fix),
        );
    }
    let gateway_is_leased =
        nic.gateway.is_none() && lease.is_some_and(|lease| lease.router.is_some());
    let address = nic.address.map(|cidr| cidr.ip());
    Ok((
        NicPlan {
            index: nic.index,
            mac: nic.mac,
            address,
            subnet,
            gateway,
            gateway_is_leased,
            segment: Some(segment),
        },
        notes,
    ))
}

/// Returns whether the node itself is the router for a NIC on this bridge.
pub fn is_routed(bridge: &str, gateway: Option<Ipv4Addr>, environment: &NodeNetwork) -> bool {
    match gateway {
        Some(gateway) => environment.is_node_address(gateway.into()),
        None => {
            environment
                .addresses
                .iter()
                .any(|address| address.interface == bridge)
                && environment.gateway_on(bridge).is_none()
        }
    }
}

fn segment_of(nic: &Nic) -> String {
    match &nic.tag {
        Some(tag) => format!("{}.{tag}", nic.bridge),
        None => nic.bridge.clone(),
    }
}

fn lease_of<'a>(nic: &Nic, leases: &'a [Lease]) -> Option<&'a DhcpReply> {
    let lease = leases
        .iter()
        .find(|lease| nic.address.is_none() && lease.is_for(nic.mac, &segment_of(nic)))?;
    Some(&lease.reply)
}

/// Returns a `netN` value without the named properties.
pub fn without(value: &str, names: &[&str]) -> String {
    let is_named = |part: &str| {
        part.split_once('=')
            .is_some_and(|(name, _)| names.contains(&name))
    };
    value
        .split(',')
        .filter(|part| !part.is_empty() && !is_named(part))
        .collect::<Vec<_>>()
        .join(",")
}

/// Returns a `netN` value with `firewall=1` set.
pub fn with_firewall(value: &str) -> String {
    without(value, &["firewall"]) + ",firewall=1"
}

fn unusable_secrets(vmid: Vmid, policy: &EffectivePolicy) -> Vec<Finding> {
    let others = join_commas(policy.secrets.iter().map(|secret| &secret.name));
    let missing = |name: &SecretName| {
        let message = format!("the policy lists the secret `{name}`, which is not set");
        let removal = Fix::run(
            "or remove it from the list",
            fixes::set(vmid, ["--secrets", &others]),
        );
        Finding::warn(Id::NoSecret, message)
            .fix(Fix::from(command!["agentguard", "secret", "set", name]).and(removal))
    };
    let mut findings: Vec<_> = policy.missing_secrets.iter().map(missing).collect();
    if let Some(clash) = &policy.secret_clash {
        let mut kept = policy.listed_secrets();
        kept.retain(|name| *name != clash.second);
        let message = format!("{clash}, so only {} is sent in those", clash.first);
        let fix = fixes::set(vmid, ["--secrets", &join_commas(kept)]);
        findings.push(Finding::warn(Id::SecretClash, message).fix(fix));
    }
    if policy.egress == Egress::None && !policy.secrets.is_empty() {
        let finding = Finding::warn(
            Id::SecretsIdle,
            "with egress = \"none\", the container cannot use its secrets",
        );
        findings.push(finding.fix(fixes::set(vmid, ["--egress", "strict"])));
    }
    findings
        .into_iter()
        .map(|finding| finding.key("secrets"))
        .collect()
}

/// Warns if a permanent or temporary `allow` entry gives access to SSH or the web UI of a Proxmox
/// node.
pub fn node_login_exposed(
    vmid: Vmid,
    policy: &EffectivePolicy,
    environment: &NodeNetwork,
) -> Option<Finding> {
    let nodes: Vec<_> = environment.node_addresses().collect();
    let logins = LOGIN_PORTS.map(|port| Service::Port(Protocol::Tcp, port));
    let widest = policy.at(i64::MIN);
    let entry = widest.allow.iter().find(|entry| {
        nodes
            .iter()
            .any(|&node| logins.iter().any(|&login| entry.admits(node, login)))
    })?;
    let finding = Finding::warn(
        Id::DoorToNode,
        format!(
            "the `allow` entry {entry} lets the container reach SSH or the web UI of Proxmox itself"
        ),
    );
    let key = if policy.allow.contains(entry) {
        "allow"
    } else {
        "temporary"
    };
    Some(finding.key(key).fix(Fix::run(
        "if that is not intended",
        command!["agentguard", "revoke", vmid, entry],
    )))
}

/// Returns a note if `domains` is set but the egress mode ignores it.
pub fn ineffective_domains(vmid: Vmid, policy: &EffectivePolicy) -> Option<Finding> {
    if policy.egress.is_by_name() || policy.domains.is_empty() {
        return None;
    }
    let message = format!(
        "`domains` has no effect while egress is \"{}\"",
        policy.egress
    );
    let fix = Fix::advice("for a host on the LAN, allow its ADDR:PORT instead").and(Fix::run(
        "to block all of the internet but these names",
        fixes::set(vmid, ["--egress", "allowlist"]),
    ));
    Some(
        Finding::note(Id::DomainsIdle, message)
            .key("egress")
            .fix(fix),
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::facts::{NodeAddress, NodeRoute};
    use crate::testing::samples::{DHCP, STATIC, home, ids, plan, plan_in, plan_leased};

    fn reaches(plan: &NetworkPlan, address: &str, port: u16) -> bool {
        plan.decide(
            address.parse().unwrap(),
            Service::Port(Protocol::Tcp, port),
            &[],
        )
        .is_allowed()
    }

    #[test]
    fn what_the_node_knows_to_be_local_is_denied_even_when_public() {
        let mut environment = home();
        environment.addresses.push(NodeAddress {
            interface: "vmbr1".into(),
            network: "203.0.113.10/26".parse().unwrap(),
        });
        let on_link = |to: &str| NodeRoute {
            interface: "wg0".into(),
            to: to.parse().unwrap(),
            via: None,
            main: false,
        };
        environment.routes.push(on_link("192.0.2.128/25"));
        environment.peers.push("198.51.100.1".parse().unwrap());
        environment
            .storage_servers
            .push("198.51.100.2".parse().unwrap());
        let (plan, _) = plan_in(&environment, STATIC, "[defaults]\ndeny = ['198.51.100.3']");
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
        assert!(
            !reaches(&discovered, "192.168.1.3", 53) && !reaches(&discovered, "192.168.1.1", 80)
        );
        let named = plan(&config, "[defaults]\ndns = ['10.0.0.53']");
        assert!(reaches(&named, "10.0.0.53", 53) && !reaches(&named, "192.168.1.1", 53));
    }

    #[test]
    fn an_unusable_resolver_gets_the_pct_line() {
        for resolver in ["127.0.0.53", "100.100.100.100", "2001:db8::53"] {
            let mut environment = home();
            environment.resolvers = vec![resolver.parse().unwrap()];
            let (_, findings) = plan_in(&environment, STATIC, "");
            assert_eq!(ids(&findings), ["no-resolver"]);
            assert_eq!(
                findings[0].fix,
                Some(command!["pct", "set", 101, "--nameserver", "192.168.1.1"].into())
            );
        }
    }

    #[test]
    fn a_dhcp_gateway_is_the_nodes_only_on_the_same_segment() {
        assert_eq!(
            plan(DHCP, "").nics[0].gateway,
            Some("192.168.1.1".parse().unwrap())
        );
        let (tagged, findings) = plan_in(&home(), &DHCP.replace("ip=", "tag=30,ip="), "");
        assert_eq!(
            (tagged.nics[0].gateway, ids(&findings)),
            (None, vec!["gateway-unknown".into()])
        );
    }

    fn leased(config: &str, policy: &str) -> NetworkPlan {
        let reply = DhcpReply {
            is_acknowledgement: true,
            sender: [10, 0, 30, 1].into(),
            address: [10, 0, 30, 9].into(),
            subnet: "10.0.30.0/24".parse().ok(),
            router: Some([10, 0, 30, 254].into()),
            resolvers: vec![[10, 0, 0, 53].into()],
        };
        let lease = Lease {
            mac: plan(DHCP, "").nics[0].mac,
            segment: "vmbr0".into(),
            reply,
        };
        plan_leased(&home(), config, policy, &[lease]).0
    }

    #[test]
    fn the_gateway_is_the_nics_else_the_leases_else_the_policys() {
        let gateway = |config: &str| {
            leased(config, "[defaults]\ngateway = '10.0.30.2'").nics[0]
                .gateway
                .unwrap()
                .to_string()
        };
        assert_eq!(
            gateway(&DHCP.replace("ip=", "gw=10.0.30.3,ip=")),
            "10.0.30.3"
        );
        assert_eq!(gateway(DHCP), "10.0.30.254");
        // The lease belongs to another VLAN.
        assert_eq!(gateway(&DHCP.replace("ip=", "tag=30,ip=")), "10.0.30.2");
    }

    #[test]
    fn the_resolvers_of_a_lease_count_unless_the_policy_names_others() {
        assert!(reaches(&leased(DHCP, ""), "10.0.0.53", 53));
        assert!(!reaches(&leased(DHCP, ""), "10.0.0.53", 80));
        assert!(!reaches(
            &leased(DHCP, "[defaults]\ndns = ['10.0.0.1']"),
            "10.0.0.53",
            53
        ));
        assert!(!reaches(&leased(STATIC, ""), "10.0.0.53", 53));
        assert_eq!(
            join(leased(DHCP, "[defaults]\negress = 'learn'").forwarders),
            "10.0.0.53, 192.168.1.2"
        );
    }

    #[test]
    fn allowing_the_nodes_login_gives_a_warning() {
        let warnings =
            |entry: &str| plan_in(&home(), STATIC, &format!("[defaults]\nallow = ['{entry}']")).1;
        for entry in [
            "0.0.0.0/0",
            "192.168.1.0/24:22",
            "192.168.1.5:8000-9000/tcp",
        ] {
            assert_eq!(ids(&warnings(entry)), ["door-to-node"], "{entry}");
        }
        assert_eq!(
            [warnings("192.168.1.5:11434"), warnings("192.168.1.20")],
            [[], []]
        );
    }
}
