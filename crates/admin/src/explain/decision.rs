//! Explains whether a connection would pass, and which rule in which firewall layer decides.

use std::fmt;
use std::net::Ipv4Addr;

use serde::Serialize;

use agentguard_plan::judge::local;
use agentguard_plan::model::facts::NodeNetwork;
use agentguard_plan::model::name::{DnsName, Domain};
use agentguard_plan::model::net::{Protocol, Service};
use agentguard_plan::model::plan::{Decision, Egress, NetworkPlan, NicPlan, RESOLVER_PORTS};
use agentguard_pve::firewall::{
    self, GuestFirewall, NodeFirewall, Probe, Reach, ReachState, RuleDirection,
};

const NO_INTERNET: &str = "with egress = \"none\" the container has no internet";

/// A connection between the container and a peer.
#[derive(Clone, Copy, Debug)]
pub struct Flow {
    /// True if the peer connects to the container.
    pub inbound: bool,
    pub peer: Ipv4Addr,
    pub service: Service,
}

impl fmt::Display for Flow {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let peer = self.peer;
        match self.service {
            Service::Port(protocol, port) if self.inbound => {
                write!(f, "inbound {port}/{protocol} from {peer}")
            }
            Service::Port(protocol, port) => write!(f, "{peer}:{port}/{protocol}"),
            Service::Other => write!(f, "ping to {peer}"),
        }
    }
}

/// A firewall layer that a connection passes through.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Layer {
    /// The kernel rules and the proxy of agentguard.
    Agentguard,
    /// The Proxmox rules in `VMID.fw`.
    Guest,
    /// The Proxmox rules in `host.fw`.
    Host,
}

/// The verdict of one firewall layer on a connection.
#[derive(Clone, Debug, Serialize)]
pub struct LayerVerdict {
    pub layer: Layer,
    #[serde(flatten)]
    pub reach: Reach,
}

impl LayerVerdict {
    pub fn is_agentguard(&self) -> bool {
        self.layer == Layer::Agentguard
    }
}

/// Returns the NIC that the container would use to reach `peer`.
pub fn nic_for(plan: &NetworkPlan, peer: Ipv4Addr) -> Option<&NicPlan> {
    let on_link = plan
        .nics
        .iter()
        .find(|nic| nic.subnet.is_some_and(|subnet| subnet.contains(peer)));
    on_link
        .or(plan.nics.iter().find(|nic| nic.gateway.is_some()))
        .or(plan.nics.first())
}

fn agentguard_layer(passes: bool, because: String) -> LayerVerdict {
    LayerVerdict {
        layer: Layer::Agentguard,
        reach: Reach::new(
            if passes {
                ReachState::Open
            } else {
                ReachState::Blocked
            },
            because,
        ),
    }
}

/// Explains whether a name may be resolved and its public addresses reached, on `port` if one is
/// given.
pub fn name(plan: &NetworkPlan, name: &DnsName, port: Option<u16>) -> LayerVerdict {
    let secret_host = plan
        .secret_hosts()
        .find(|host| host.name == *name && port.is_none_or(|port| port == host.port));
    let is_open_on = |port| match port {
        _ if plan.proxied_ports().contains(&port) => plan.allows_passthrough(name, port),
        _ => {
            !RESOLVER_PORTS.contains(&port)
                && (plan.opens_all_ports(name) || plan.ports_opened_by(name).contains(&port))
        }
    };
    if plan.nics.is_empty() {
        return agentguard_layer(false, format!("the container has {}", plan.summary()));
    }
    if let Some(host) = secret_host {
        let others = if plan.allows_without_secret(host) {
            ", and other reads without credentials"
        } else {
            ""
        };
        return agentguard_layer(
            true,
            format!(
                "{host} has a secret, so the proxy forwards the requests that the secret applies to{others}"
            ),
        );
    }
    match (plan.egress, plan.domain_of(name), port) {
        (Egress::None, ..) => agentguard_layer(false, NO_INTERNET.into()),
        (Egress::Internet, ..) | (Egress::Learn, _, None) => agentguard_layer(
            true,
            format!(
                "with egress = \"{}\", every name's public addresses are open",
                plan.egress
            ),
        ),
        (_, _, Some(port)) if is_open_on(port) => {
            agentguard_layer(true, format!("the policy allows {name} on port {port}"))
        }
        (_, _, Some(port)) if plan.allows_name(name) => agentguard_layer(
            false,
            format!("no `domains` entry allows port {port} of that name"),
        ),
        (_, None, _) => agentguard_layer(false, "no `domains` entry matches the name".into()),
        (_, Some(domain @ Domain::WithPort(..)), _) => agentguard_layer(
            true,
            format!("`domains` has {domain}, so that port is open"),
        ),
        (Egress::Strict, Some(domain), _) => agentguard_layer(
            true,
            format!("`domains` has {domain}, so the proxy connects to its ports 80 and 443"),
        ),
        (_, Some(domain), _) => agentguard_layer(
            true,
            format!("`domains` has {domain}, so its public addresses are open"),
        ),
    }
}

/// Returns the verdict of agentguard's kernel rules. `admitted` is whether an allowed name
/// currently resolves to the peer's address.
pub fn kernel(
    plan: &NetworkPlan,
    node_network: &NodeNetwork,
    flow: Flow,
    dhcp_servers: &[Ipv4Addr],
    admitted: bool,
) -> LayerVerdict {
    let Flow {
        inbound,
        peer,
        service,
    } = flow;
    if inbound && !plan.nics.is_empty() {
        return match plan.decide_inbound(peer, service) {
            Some(entry) => agentguard_layer(true, format!("the `inbound` entry {entry} allows it")),
            None => agentguard_layer(false, "no `inbound` entry allows it".into()),
        };
    }
    let decision = plan.decide(peer, service, dhcp_servers);
    let passes = decision.is_allowed() || (decision == Decision::ByName && admitted);
    let because = match decision {
        Decision::Allowed(entry) => format!("the `allow` entry {entry} allows it"),
        Decision::Resolver => "the address is one of the container's resolvers".into(),
        Decision::Internet => "the address is on the internet".into(),
        Decision::ByName if admitted => "an allowed name currently resolves to this address".into(),
        Decision::ByName => "no recent lookup of an allowed name returned this address".into(),
        Decision::OnlyProxied => {
            "that port is open only through the proxy, to an allowed name; ask about NAME:PORT"
                .into()
        }
        Decision::OtherResolver => {
            "other DNS servers are blocked; agentguard answers the container's DNS".into()
        }
        Decision::NoInternet => NO_INTERNET.into(),
        Decision::Local(net) => match local::origin(peer, node_network) {
            Some(origin) => {
                format!("{peer} is local, as it is {origin}, and no `allow` entry allows it")
            }
            None => format!("{net} is local, and no `allow` entry allows it"),
        },
        Decision::DhcpPort => "only the container's own DHCP requests may use that port".into(),
        Decision::NotUnicast => "broadcast and multicast are always blocked".into(),
        Decision::NoNic if plan.quarantined => "the container is quarantined".into(),
        Decision::NoNic => "the container has no NIC that is allowed to send traffic".into(),
    };
    agentguard_layer(passes, because)
}

fn to_proxmox_service(service: Service) -> (firewall::ProbeProtocol, u16) {
    match service {
        Service::Port(Protocol::Tcp, port) => (firewall::ProbeProtocol::Tcp, port),
        Service::Port(Protocol::Udp, port) => (firewall::ProbeProtocol::Udp, port),
        Service::Other => (firewall::ProbeProtocol::Icmp, 0),
    }
}

/// Returns the verdict of `VMID.fw`, for a NIC to which Proxmox applies it. `container_ip` is the
/// container's address.
pub fn guest(
    firewall: &GuestFirewall,
    nic: &NicPlan,
    container_ip: Ipv4Addr,
    flow: Flow,
) -> LayerVerdict {
    let (protocol, port) = to_proxmox_service(flow.service);
    let (direction, from, to) = if flow.inbound {
        (RuleDirection::In, flow.peer, container_ip)
    } else {
        (RuleDirection::Out, container_ip, flow.peer)
    };
    let reach = firewall.decide(
        direction,
        &format!("net{}", nic.index),
        protocol,
        from.into(),
        to.into(),
        port,
    );
    LayerVerdict {
        layer: Layer::Guest,
        reach,
    }
}

/// Returns the verdict of `host.fw` and `cluster.fw` on a connection to the node itself.
pub fn host(
    firewall: &NodeFirewall,
    bridge: &str,
    container_ip: Ipv4Addr,
    flow: Flow,
) -> LayerVerdict {
    let (protocol, port) = to_proxmox_service(flow.service);
    let source = std::net::IpAddr::from(container_ip).into();
    let destination = Some(flow.peer.into());
    LayerVerdict {
        layer: Layer::Host,
        reach: firewall.reach(&Probe {
            source,
            destination,
            interface: Some(bridge.into()),
            protocol,
            port,
        }),
    }
}

/// Returns the deciding layer: the first that blocks, otherwise the first whose verdict is unknown,
/// otherwise the first.
pub fn deciding_layer(layers: &[LayerVerdict]) -> Option<&LayerVerdict> {
    let first = |state| layers.iter().find(|layer| layer.reach.state == state);
    first(ReachState::Blocked)
        .or(first(ReachState::Unknown))
        .or(layers.first())
}
