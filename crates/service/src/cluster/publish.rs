//! Selects the addresses and networks that a node publishes, so that they are also local for
//! containers on the other nodes.

use agentguard_plan::judge::local::net_of;
use agentguard_plan::model::cluster::{
    MAX_PUBLISHED, PublishedNetworks, SHORTEST_PUBLISHED_PREFIX,
};
use agentguard_plan::model::facts::{NodeAddress, NodeRoute, ipv4};
use agentguard_plan::model::net::Net;
use agentguard_plan::model::plan::{FAKE_IP_RANGE, NEVER_PUBLIC, PRIVATE};

fn is_bridge(interface: &str) -> bool {
    interface.starts_with("vmbr")
}

fn should_publish(interface: &str, net: Net) -> bool {
    // A transparent proxy on the node assigns its fake address range to a local device.
    let is_proxy = !is_bridge(interface) && FAKE_IP_RANGE.covers(net);
    let is_local_anywhere = NEVER_PUBLIC.iter().any(|never| never.covers(net));
    !is_proxy && !is_local_anywhere && net.prefix() >= SHORTEST_PUBLISHED_PREFIX
}

/// Returns the node's addresses, their subnets, and the routers and on-link routes of its bridges.
/// Networks behind a tunnel are omitted, because they are local only on the node that has the
/// tunnel.
///
/// Also returns the number of public entries that did not fit. Private entries matter only if the
/// policy sets `public`, so they are dropped first.
pub fn of_node(addresses: &[NodeAddress], routes: &[NodeRoute]) -> (PublishedNetworks, usize) {
    let mut hosts = Vec::new();
    let mut nets = Vec::new();
    for address in addresses {
        let host = ipv4(address.network.ip()).map(Net::from);
        hosts.extend(host.filter(|host| should_publish(&address.interface, *host)));
        nets.extend(net_of(address.network).filter(|net| should_publish(&address.interface, *net)));
    }
    for route in routes.iter().filter(|route| is_bridge(&route.interface)) {
        let net = match route.via {
            Some(router) => ipv4(router).map(Net::from),
            None => net_of(route.to),
        };
        nets.extend(net.filter(|net| should_publish(&route.interface, *net)));
    }
    let mut hosts = Net::remove_nested(hosts);
    let mut nets = Net::remove_nested(nets);
    nets.retain(|net| hosts.binary_search(net).is_err());

    let is_private = |net: &Net| PRIVATE.iter().any(|private| private.covers(*net));
    let mut ranked: Vec<_> = hosts.iter().chain(&nets).copied().collect();
    ranked.sort_by_key(|net| (is_private(net), net.prefix()));
    let mut left_out = ranked.split_off(MAX_PUBLISHED.min(ranked.len()));
    hosts.retain(|host| ranked.contains(host));
    nets.retain(|net| ranked.contains(net));
    left_out.retain(|out| !is_private(out) && !nets.iter().any(|net| net.covers(*out)));
    (
        PublishedNetworks::new(hosts.into_iter().map(Net::first).collect(), nets),
        left_out.len(),
    )
}

#[cfg(test)]
mod tests {
    use agentguard_plan::model::text::join;

    use super::*;

    fn address(interface: &str, network: &str) -> NodeAddress {
        NodeAddress {
            interface: interface.into(),
            network: network.parse().unwrap(),
        }
    }

    fn route(interface: &str, to: &str, via: Option<&str>) -> NodeRoute {
        let via = via.map(|via| via.parse().unwrap());
        NodeRoute {
            interface: interface.into(),
            to: to.parse().unwrap(),
            via,
            main: true,
        }
    }

    #[test]
    fn a_routed_server_publishes_its_address_its_router_and_its_guests() {
        let addresses = [
            address("lo", "127.0.0.1/8"),
            address("vmbr0", "203.0.113.9/32"),
        ];
        let routes = [
            route("vmbr0", "0.0.0.0/0", Some("192.0.2.1")),
            route("vmbr1", "198.51.100.8/29", None),
        ];
        let (published, _) = of_node(&addresses, &routes);
        assert_eq!(join(published.addresses), "203.0.113.9");
        assert_eq!(join(published.networks), "192.0.2.1, 198.51.100.8/29");
    }

    #[test]
    fn tunnel_routes_and_proxy_ranges_are_not_published() {
        let addresses = [
            address("ham0", "192.0.2.7/8"),
            address("tun0", "198.18.0.1/16"),
        ];
        let routes = [
            route("wg0", "203.0.113.0/24", None),
            route("vmbr0", "0.0.0.0/0", None),
        ];
        let (published, _) = of_node(&addresses, &routes);
        assert_eq!(join(published.addresses), "192.0.2.7");
        assert_eq!(published.networks, []);
    }

    #[test]
    fn too_many_entries_lose_the_private_ones_first() {
        let hosts = |net: &str| {
            (0..200)
                .map(|n| address("vmbr0", &format!("{net}.{n}/32")))
                .collect::<Vec<_>>()
        };
        let (published, left_out) = of_node(&[hosts("10.0.0"), hosts("203.0.113")].concat(), &[]);
        assert!(published.addresses.contains(&[203, 0, 113, 199].into()));
        assert_eq!(left_out, 0);
        assert_eq!(
            PublishedNetworks::parse(&serde_json::to_vec(&published).unwrap()),
            Ok(published)
        );
        assert_eq!(
            of_node(&[hosts("192.0.2"), hosts("203.0.113")].concat(), &[]).1,
            400 - MAX_PUBLISHED
        );
    }
}
