//! Decides where the proxy may connect on behalf of a container.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddrV4};

use agentguard_plan::model::name::DnsName;
use agentguard_plan::model::net::{Protocol, Service};
use agentguard_plan::model::plan::{Egress, NetworkPlan, NicPlan};

/// The destination to which the proxy forwards a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RouteDecision {
    /// The host of a secret, at the address stored with the secret or, without one, at an address
    /// that the node resolves.
    WithSecret(DnsName, Option<Ipv4Addr>),
    /// An allowed name, which the node resolves.
    ToName(DnsName),
    /// The original destination address of the guest's connection.
    ToAddress(Ipv4Addr),
}

/// The network namespace in which the proxy supervisor opens a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SourceNamespace {
    /// The connection takes the same path as one that the guest opens itself.
    Container,
    /// The container's filter blocks the destination, so that the guest cannot bypass the proxy.
    /// The filter cannot make an exception for the proxy either, because root in the guest can
    /// imitate any of its packets.
    Node,
}

impl RouteDecision {
    /// Returns the network namespace to connect from. This is the container's whenever its filter
    /// allows the destination.
    pub fn origin(&self, plan: &NetworkPlan, port: u16) -> SourceNamespace {
        let is_allowed = match self {
            Self::ToAddress(_) => true,
            Self::WithSecret(_, Some(address)) => plan
                .decide(*address, Service::Port(Protocol::Tcp, port), &[])
                .is_allowed(),
            Self::WithSecret(_, None) | Self::ToName(_) => plan.egress == Egress::Internet,
        };
        if is_allowed {
            SourceNamespace::Container
        } else {
            SourceNamespace::Node
        }
    }

    /// Refuses a connection for which the container has no network path. `connected` holds the NICs
    /// that are up.
    pub fn check_path(
        &self,
        plan: &NetworkPlan,
        connected: &BTreeSet<u8>,
        port: u16,
    ) -> Result<(), RouteRefusal> {
        let local = match self {
            Self::WithSecret(_, address) => {
                address.filter(|&address| plan.local_net_of(address).is_some())
            }
            _ => None,
        };
        let is_direct = self.origin(plan, port) == SourceNamespace::Container;
        let has_route = |nic: &&NicPlan| {
            let is_on_link =
                local.is_some_and(|address| nic.subnet.is_none_or(|net| net.contains(address)));
            is_direct || nic.gateway.is_some() || is_on_link
        };
        let usable: Vec<_> = plan.nics.iter().filter(has_route).collect();
        let message = if usable.is_empty() {
            format!(
                "no NIC has a gateway; if there is one, run: agentguard set {} --gateway ADDRESS",
                plan.vmid
            )
        } else if !usable.iter().any(|nic| connected.contains(&nic.index)) {
            "the container's NIC is disconnected".into()
        } else {
            return Ok(());
        };
        Err(RouteRefusal {
            reason: message,
            entry: None,
        })
    }

    /// Returns whether this route allows a connection to `server` on `port`.
    pub fn allows_server(&self, plan: &NetworkPlan, server: Ipv4Addr, port: u16) -> bool {
        match self {
            Self::WithSecret(_, Some(address)) | Self::ToAddress(address) => *address == server,
            Self::WithSecret(_, None) | Self::ToName(_) => may_reach(plan, server, port),
        }
    }
}

/// The reason why the proxy refuses a connection.
#[derive(Debug, PartialEq, Eq)]
pub struct RouteRefusal {
    pub reason: String,
    /// The entry of `domains` that would allow it.
    pub entry: Option<String>,
}

/// Decides how to route a connection to `original`. `name` is the host name that the client
/// requested, if any.
pub fn decide_route(
    plan: &NetworkPlan,
    name: Option<&DnsName>,
    original: SocketAddrV4,
) -> Result<RouteDecision, RouteRefusal> {
    let port = original.port();
    let refusal = |why: &str| {
        Err(RouteRefusal {
            reason: why.into(),
            entry: None,
        })
    };
    if !plan.is_proxied() {
        return refusal("the container has no proxy");
    }
    if let Some(host) = plan
        .secret_hosts()
        .find(|host| Some(&host.name) == name && host.port == port)
    {
        return Ok(RouteDecision::WithSecret(host.name.clone(), host.address));
    }
    // The client may want another site that shares its LAN address with a secret's host.
    let is_shared = plan
        .secret_hosts()
        .any(|host| host.address == Some(*original.ip()) && host.port == port);
    if is_shared
        && plan.local_net_of(*original.ip()).is_some()
        && may_reach(plan, *original.ip(), port)
    {
        return Ok(RouteDecision::ToAddress(*original.ip()));
    }
    if plan.egress == Egress::Internet {
        let is_diverted = plan.secret_hosts().any(|host| host.port == port);
        if !is_diverted || !may_reach(plan, *original.ip(), port) {
            return refusal("the policy does not allow that address");
        }
        return Ok(RouteDecision::ToAddress(*original.ip()));
    }
    match name {
        _ if !plan.proxied_ports().contains(&port) => {
            refusal("the connection does not name the host of a secret")
        }
        None => refusal("the connection names no host"),
        Some(name) if plan.allows_passthrough(name, port) => {
            Ok(RouteDecision::ToName(name.clone()))
        }
        Some(name) if plan.has_secret_for(name) => {
            refusal("that host has a secret, and is reachable only over HTTPS")
        }
        Some(name) => {
            let entry = if [80, 443].contains(&port) {
                name.to_string()
            } else {
                format!("{name}:{port}")
            };
            Err(RouteRefusal {
                reason: "the host is not in `domains`".into(),
                entry: Some(entry),
            })
        }
    }
}

/// Returns whether the proxy may connect to this address. A local address needs an `allow` entry
/// regardless of DNS. Loopback is never allowed, because it would be the node's and not the
/// container's.
pub fn may_reach(plan: &NetworkPlan, address: Ipv4Addr, port: u16) -> bool {
    let is_named = plan
        .allow
        .iter()
        .any(|entry| entry.admits(address, Service::Port(Protocol::Tcp, port)));
    let is_the_node_itself = address.is_loopback() || address.is_unspecified();
    !is_the_node_itself && (is_named || plan.local_net_of(address).is_none())
}

#[cfg(test)]
mod tests {
    use agentguard_plan::model::secret::{PlannedSecret, SecretHost};
    use agentguard_plan::testing::samples::{STATIC, plan};

    use super::*;

    fn with_secret(egress: &str) -> NetworkPlan {
        let policy = format!(
            "[defaults]\negress = '{egress}'\ndomains = ['a.example', 'api.example', 'b.example:22']"
        );
        let hosts = vec![SecretHost {
            name: "api.example".parse().unwrap(),
            port: 443,
            address: None,
        }];
        let secrets = vec![PlannedSecret {
            name: "api".parse().unwrap(),
            hosts,
            variables: Vec::new(),
            ca: None,
        }];
        NetworkPlan {
            secrets,
            ..plan(STATIC, &policy)
        }
    }

    fn route_to(plan: &NetworkPlan, name: &str, to: &str) -> Option<RouteDecision> {
        decide_route(plan, name.parse().ok().as_ref(), to.parse().unwrap()).ok()
    }

    #[test]
    fn a_secrets_host_is_reachable_only_through_the_proxy() {
        for plan in ["strict", "allowlist", "learn"].map(with_secret) {
            let host = "api.example".parse().unwrap();
            assert!(matches!(
                route_to(&plan, "API.example.", "203.0.113.1:443"),
                Some(RouteDecision::WithSecret(..))
            ));
            assert_eq!(route_to(&plan, "api.example", "203.0.113.1:80"), None);
            assert_eq!(route_to(&plan, "", "203.0.113.1:443"), None);
            assert!(!plan.opens_all_ports(&host) && plan.proxied_ports().contains(&443));
        }
    }

    #[test]
    fn an_entry_with_a_port_opens_only_that_port() {
        let plan = with_secret("strict");
        assert!(route_to(&plan, "a.example", "203.0.113.1:443").is_some());
        assert_eq!(route_to(&plan, "a.example", "203.0.113.1:22"), None);
        assert_eq!(route_to(&plan, "b.example", "203.0.113.1:443"), None);
        assert_eq!(
            plan.ports_opened_by(&"b.example".parse().unwrap()),
            [22].into()
        );
    }

    #[test]
    fn a_connection_starts_in_the_container_whenever_its_filter_allows_that() {
        let origin = |egress, name| {
            let plan = with_secret(egress);
            route_to(&plan, name, "203.0.113.1:443")
                .unwrap()
                .origin(&plan, 443)
        };
        for name in ["api.example", "a.example"] {
            assert_eq!(origin("internet", name), SourceNamespace::Container);
            assert_eq!(origin("strict", name), SourceNamespace::Node);
        }
        let on_lan = RouteDecision::WithSecret(
            "api.example".parse().unwrap(),
            Some([192, 168, 1, 20].into()),
        );
        assert_eq!(
            on_lan.origin(&with_secret("internet"), 443),
            SourceNamespace::Node
        );
    }

    #[test]
    fn the_internet_needs_a_connected_nic_with_a_gateway() {
        let isolated = "net1: name=eth1,bridge=vmbr9,hwaddr=BC:24:11:00:01:02,ip=10.77.0.51/24\n";
        let policy = "[defaults]\negress = 'strict'\ndomains = ['a.example']";
        let mut plan = plan(&format!("{STATIC}{isolated}"), policy);
        let public = RouteDecision::ToName("a.example".parse().unwrap());
        let on_link =
            RouteDecision::WithSecret("git.example".parse().unwrap(), Some([10, 77, 0, 9].into()));
        assert_eq!(public.check_path(&plan, &[0].into(), 443), Ok(()));
        assert_eq!(on_link.check_path(&plan, &[1].into(), 443), Ok(()));
        for connected in [[].into(), [1].into()] {
            assert!(
                public
                    .check_path(&plan, &connected, 443)
                    .unwrap_err()
                    .reason
                    .contains("disconnected")
            );
        }
        plan.nics.remove(0);
        assert!(
            public
                .check_path(&plan, &[1].into(), 443)
                .unwrap_err()
                .reason
                .contains("--gateway")
        );
    }

    #[test]
    fn a_secret_opens_no_host_for_requests_without_credentials() {
        let lan = Some([192, 168, 1, 20].into());
        for (settings, port, address, expected) in [
            ("egress = 'internet'", 443, None, true),
            ("egress = 'learn'", 443, None, true),
            ("egress = 'strict'", 443, None, false),
            ("egress = 'allowlist'", 443, None, false),
            (
                "egress = 'strict'",
                443,
                Some([203, 0, 113, 1].into()),
                false,
            ),
            (
                "egress = 'strict'\ndomains = ['api.example']",
                443,
                None,
                true,
            ),
            (
                "egress = 'strict'\ndomains = ['api.example']",
                3000,
                None,
                false,
            ),
            (
                "egress = 'strict'\ndomains = ['api.example']",
                443,
                lan,
                false,
            ),
            ("egress = 'internet'", 443, lan, false),
            ("allow = ['192.168.1.20:443']", 443, lan, true),
            ("allow = ['192.168.1.20:443']", 3000, lan, false),
        ] {
            let host = SecretHost {
                name: "api.example".parse().unwrap(),
                port,
                address,
            };
            let plan = plan(STATIC, &format!("[defaults]\n{settings}"));
            assert_eq!(
                plan.allows_without_secret(&host),
                expected,
                "{settings} {host}"
            );
        }
    }

    #[test]
    fn no_local_address_is_reached() {
        let plan = with_secret("internet");
        assert!(route_to(&plan, "", "203.0.113.1:443").is_some());
        for to in [
            "192.168.1.20:443",
            "127.0.0.1:443",
            "0.0.0.0:443",
            "203.0.113.1:25",
        ] {
            assert_eq!(route_to(&plan, "a.example", to), None, "{to}");
        }
    }
}
