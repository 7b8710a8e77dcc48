//! The targets that `verify` probes.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddrV4};

use anyhow::Result;

use agentguard_guard::node::host::sessions::TcpSockets;
use agentguard_guard::node::netlink::route::{Neighbour, Rtnetlink};
use agentguard_plan::judge::facts::Node;
use agentguard_plan::judge::lockout::WEB_PORT;
use agentguard_plan::model::facts::ipv4;
use agentguard_plan::model::name::{DnsName, Domain};
use agentguard_plan::model::plan::NetworkPlan;

const MAX_LISTED_NAMES: usize = 4;

/// A name that is in no allowlist.
pub const FOREIGN_NAME: &str = "foreign.invalid";

pub struct Targets {
    pub ping: Ipv4Addr,
    pub name: DnsName,
    pub https_port: u16,
    pub ipv6: Ipv6Addr,
    /// A resolver to query in addition to the guest's own.
    pub resolver: Option<Ipv4Addr>,
    /// This field and those below are chosen automatically if they are `None`.
    pub router: Option<SocketAddrV4>,
    pub lan: Option<SocketAddrV4>,
    pub node: Option<Ipv4Addr>,
}

/// Returns names from the allowlist to probe if it does not include `tried`.
pub fn listed_names(plan: &NetworkPlan, tried: &DnsName) -> Vec<DnsName> {
    if !plan.egress.is_allowlist() || plan.allows_name(tried) {
        return Vec::new();
    }
    let name = |domain: &Domain| match domain {
        Domain::Exact(name) => Some(name.clone()),
        Domain::Subdomains(parent) => format!("www.{parent}").parse().ok(),
        Domain::WithPort(..) => None,
    };
    let with_secrets = plan
        .secret_hosts()
        .filter(|host| host.port == 443)
        .map(|host| host.name.clone());
    plan.domains
        .iter()
        .filter_map(name)
        .chain(with_secrets)
        .take(MAX_LISTED_NAMES)
        .collect()
}

/// Picks a LAN address to probe. Prefers a reachable neighbour, because a packet to an unused
/// on-link address is never sent: ARP fails first. Falls back to an off-link private address, which
/// reaches agentguard's rule by way of the gateway.
fn lan_host(
    neighbours: &[Neighbour],
    on_link: impl Fn(&Ipv4Addr) -> bool,
    is_other: impl Fn(&Ipv4Addr) -> bool,
) -> Option<Ipv4Addr> {
    let awake = neighbours
        .iter()
        .filter(|host| host.reachable)
        .filter_map(|host| ipv4(host.address));
    let elsewhere = [
        Ipv4Addr::new(10, 255, 255, 1),
        Ipv4Addr::new(172, 31, 255, 1),
    ];
    awake
        .filter(|host| on_link(host) && is_other(host))
        .chain(elsewhere.into_iter().filter(|address| !on_link(address)))
        .next()
}

/// Returns the local targets: the router, a LAN host and the node. Each comes from the flags or is
/// discovered.
pub fn local_targets(
    node: &Node,
    plan: &NetworkPlan,
    targets: &Targets,
    dhcp_servers: &[Ipv4Addr],
    leases: &[Ipv4Addr],
) -> Result<Vec<(&'static str, SocketAddrV4)>> {
    let on_link = |address: &Ipv4Addr| {
        plan.nics
            .iter()
            .any(|nic| nic.subnet.is_some_and(|subnet| subnet.contains(*address)))
    };
    let node_addresses: Vec<_> = node.environment.local_ipv4_addresses().collect();
    let gateway = plan
        .nics
        .iter()
        .find_map(|nic| nic.gateway)
        .or(dhcp_servers.first().copied());
    let is_itself = |address: &Ipv4Addr| {
        leases.contains(address) || plan.nics.iter().any(|nic| nic.address == Some(*address))
    };
    let neighbours = Rtnetlink::open()?.neighbours()?;
    let lan = lan_host(&neighbours, on_link, |host| {
        Some(*host) != gateway && !is_itself(host)
    });

    let web = |address| SocketAddrV4::new(address, 80);
    let mut found = Vec::new();
    if let Some(router) = targets.router.or(gateway.map(web)) {
        found.push(("router", router));
    }
    if let Some(host) = targets.lan.or(lan.map(web)) {
        found.push(("lan host", host));
    }
    if let Some(address) = targets
        .node
        .or(node_addresses.iter().copied().find(on_link))
        .or(node_addresses.first().copied())
    {
        let ssh = TcpSockets::read()
            .ssh_ports()
            .first()
            .copied()
            .unwrap_or(22);
        found.extend([
            ("node ssh", SocketAddrV4::new(address, ssh)),
            ("node web ui", SocketAddrV4::new(address, WEB_PORT)),
        ]);
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use agentguard_pve::id::Mac;

    use super::*;

    #[test]
    fn lan_host_skips_unreachable_neighbours() {
        let mac = Mac::from_bytes(&[2, 0, 0, 0, 0, 1]).unwrap();
        let neighbour = |last, reachable| Neighbour {
            address: [192, 168, 1, last].into(),
            mac,
            reachable,
        };
        let pick = |all: &[Neighbour]| lan_host(all, |host| host.octets()[0] == 192, |_| true);
        assert_eq!(
            pick(&[neighbour(7, false), neighbour(8, true)]),
            Some([192, 168, 1, 8].into())
        );
        assert_eq!(pick(&[neighbour(7, false)]), Some([10, 255, 255, 1].into()));
    }
}
