//! Determines which addresses are local for a container, and which belong to the internet.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use ipnetwork::IpNetwork;

use crate::command;
use crate::model::cluster::{NetworkOrigin, UnreadableNetworksFile};
use crate::model::facts::{NodeNetwork, ipv4};
use crate::model::finding::{Finding, Id};
use crate::model::fix::Fix;
use crate::model::net::Net;
use crate::model::plan::{FAKE_IP_RANGE, NEVER_PUBLIC, NicPlan, PRIVATE};
use crate::model::text::sanitize;
use crate::policy::EffectivePolicy;

/// An interface whose routes cover more public addresses than this is treated as a tunnel to the
/// internet.
const LARGEST_LOCAL: u64 = 1 << 24;

pub fn net_of(network: IpNetwork) -> Option<Net> {
    ipv4(network.ip()).map(|address| Net::new(address, network.prefix()))
}

/// Returns the policy's `public` ranges, without the addresses that can never be public.
pub fn public(policy: &EffectivePolicy) -> Vec<Net> {
    Net::remove_nested(
        policy
            .public
            .iter()
            .flat_map(|net| net.without(&NEVER_PUBLIC)),
    )
}

/// Returns the node's subnets, and the other networks that it reaches without a router.
fn on_link(nics: &[NicPlan], environment: &NodeNetwork) -> Vec<Net> {
    let is_bridge = |interface: &str| {
        interface.starts_with("vmbr")
            || nics
                .iter()
                .any(|nic| nic.segment.as_deref() == Some(interface))
    };
    let mut by_interface: BTreeMap<&str, Vec<Net>> = BTreeMap::new();
    for route in environment
        .routes
        .iter()
        .filter(|route| route.via.is_none())
    {
        by_interface
            .entry(&route.interface)
            .or_default()
            .extend(net_of(route.to));
    }
    let mut nets: Vec<_> = environment
        .addresses
        .iter()
        .filter_map(|address| Some((&*address.interface, net_of(address.network)?)))
        .collect();
    for (interface, routes) in by_interface {
        let public_parts = Net::remove_nested(routes.iter().copied())
            .into_iter()
            .flat_map(|net| net.without(&PRIVATE));
        if is_bridge(interface) || public_parts.map(Net::size).sum::<u64>() <= LARGEST_LOCAL {
            nets.extend(
                routes
                    .into_iter()
                    .filter(|net| net.size() <= LARGEST_LOCAL)
                    .map(|net| (interface, net)),
            );
        }
    }
    // A transparent proxy on the node assigns its fake address range to a local device.
    nets.retain(|(interface, net)| is_bridge(interface) || !FAKE_IP_RANGE.covers(*net));
    nets.into_iter().map(|(_, net)| net).collect()
}

/// Returns the networks of the other nodes and of SDN. Very large ones are skipped, because a
/// subnet such as 0.0.0.0/0 would block the whole internet.
fn cluster_networks(environment: &NodeNetwork) -> impl Iterator<Item = &(Net, NetworkOrigin)> {
    environment
        .cluster
        .nets
        .iter()
        .filter(|(net, _)| net.size() <= LARGEST_LOCAL)
}

/// Describes why an address is local. Returns None if that is obvious (a private range or this
/// node's own address), or if the reason is unknown.
pub fn origin(address: Ipv4Addr, environment: &NodeNetwork) -> Option<String> {
    if PRIVATE.iter().any(|private| private.contains(address))
        || environment.is_node_address(address.into())
    {
        return None;
    }
    let known = cluster_networks(environment).filter(|(net, _)| net.contains(address));
    let narrowest = known.min_by_key(|(net, _)| net.size());
    match narrowest {
        Some((_, origin @ NetworkOrigin::NodeAddress(_))) => Some(origin.to_string()),
        _ if environment.peers.contains(&address.into()) => {
            Some("an address of another node".into())
        }
        _ if environment.storage_servers.contains(&address.into()) => {
            Some("a storage server".into())
        }
        _ => narrowest.map(|(_, origin)| origin.to_string()),
    }
}

/// Builds the warning for a cluster file whose networks cannot be read.
pub fn damaged(file: &UnreadableNetworksFile) -> Finding {
    let path = &file.path;
    let fix = if path.starts_with("/etc/pve/sdn/") {
        Fix::run(
            "apply the SDN config again",
            command!["pvesh", "set", "/cluster/sdn"],
        )
    } else {
        Fix::run(
            "delete it, and agentguard on that node writes it again",
            command!["rm", path],
        )
    };
    let message =
        format!("{path} cannot be used, so public addresses in it are not blocked as local");
    Finding::warn(Id::ClusterFile, message)
        .because(sanitize(&file.reason))
        .fix(fix)
}

/// Returns the networks that are local in addition to the private ranges. `public` overrides
/// neither the cluster's networks nor `deny`.
pub fn local(
    nics: &[NicPlan],
    policy: &EffectivePolicy,
    public: &[Net],
    environment: &NodeNetwork,
) -> Vec<Net> {
    let routers = environment.routes.iter().filter_map(|route| route.via);
    let servers = routers
        .chain(environment.peers.iter().copied())
        .chain(environment.storage_servers.iter().copied());
    let hosts = servers
        .filter_map(ipv4)
        .chain(environment.local_ipv4_addresses())
        .chain(nics.iter().filter_map(|nic| nic.gateway));
    let all = on_link(nics, environment)
        .into_iter()
        .chain(hosts.map(Net::from))
        .chain(cluster_networks(environment).map(|(net, _)| *net))
        .chain(nics.iter().filter_map(|nic| nic.subnet))
        .chain(policy.deny.iter().copied());
    let is_private = |net: Net| {
        PRIVATE.iter().any(|private| private.covers(net))
            && !public.iter().any(|open| open.overlaps(net))
    };
    Net::remove_nested(all.filter(|net| !is_private(*net)))
}

#[cfg(test)]
mod tests {
    use agentguard_pve::sdn::SdnRole;

    use crate::model::cluster::NetworkOrigin;
    use crate::model::facts::{NodeNetwork, NodeRoute};
    use crate::testing::samples::{STATIC, home, plan_in};

    fn is_local(environment: &NodeNetwork, policy: &str, address: &str) -> bool {
        plan_in(environment, STATIC, policy)
            .0
            .local_net_of(address.parse().unwrap())
            .is_some()
    }

    fn with_routes(interface: &str, nets: &[&str]) -> NodeNetwork {
        let route = |to: &&str| NodeRoute {
            interface: interface.into(),
            to: to.parse().unwrap(),
            via: None,
            main: true,
        };
        let mut environment = home();
        environment.routes.extend(nets.iter().map(route));
        environment
    }

    #[test]
    fn a_tunnel_to_more_than_a_slash_8_of_public_space_is_not_local() {
        assert!(is_local(
            &with_routes("wg0", &["192.0.0.0/9", "10.0.0.0/8"]),
            "",
            "192.0.2.1"
        ));
        assert!(!is_local(
            &with_routes("wg0", &["192.0.0.0/9", "193.0.0.0/8"]),
            "",
            "192.0.2.1"
        ));
        let bridge = with_routes("vmbr1", &["192.0.2.0/29", "0.0.0.0/0"]);
        assert!(is_local(&bridge, "", "192.0.2.1") && !is_local(&bridge, "", "192.0.2.9"));
    }

    #[test]
    fn the_clusters_networks_are_local_whatever_public_says() {
        let mut environment = home();
        environment.cluster.nets = vec![
            (
                "0.0.0.0/0".parse().unwrap(),
                NetworkOrigin::Sdn(SdnRole::Subnet("all".into())),
            ),
            (
                "100.64.0.6".parse().unwrap(),
                NetworkOrigin::NodeAddress("pve2".into()),
            ),
            (
                "203.0.113.0/28".parse().unwrap(),
                NetworkOrigin::NodeNetwork("pve2".into()),
            ),
            (
                "203.0.113.6".parse().unwrap(),
                NetworkOrigin::NodeAddress("pve2".into()),
            ),
        ];
        let local = |address| {
            is_local(
                &environment,
                "[defaults]\npublic = ['100.64.0.0/10']",
                address,
            )
        };
        assert!(local("100.64.0.6") && local("203.0.113.15"));
        assert!(!local("100.64.0.7") && !local("203.0.113.16"));
        let origin = |address: &str| super::origin(address.parse().unwrap(), &environment);
        assert_eq!(origin("203.0.113.6").unwrap(), "an address of node pve2");
        assert_eq!(origin("203.0.113.7").unwrap(), "on a network of node pve2");
        assert_eq!(origin("203.0.113.16"), None);
    }

    #[test]
    fn public_opens_neither_the_lan_nor_what_is_denied() {
        let policy =
            "[defaults]\npublic = ['198.18.0.0/15', '192.168.0.0/16']\ndeny = ['198.18.0.9']";
        let local = |address| is_local(&with_routes("tun0", &["198.18.0.0/16"]), policy, address);
        assert!(is_local(
            &with_routes("vmbr1", &["198.18.5.0/24"]),
            policy,
            "198.18.5.7"
        ));
        assert!(!local("198.18.0.7") && !local("192.168.2.1"));
        assert!(
            local("198.18.0.9")
                && local("192.168.1.20")
                && local("10.0.0.1")
                && local("169.254.1.1")
        );
    }
}
