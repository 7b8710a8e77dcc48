//! Evaluates every firewall layer for one connection, or for all connections to a network and port
//! range.

use std::net::Ipv4Addr;

use agentguard_plan::model::entries::AllowEntry;
use agentguard_plan::model::facts::NodeNetwork;
use agentguard_plan::model::finding::Finding;
use agentguard_plan::model::learned::LearnedAddress;
use agentguard_plan::model::name::DnsName;
use agentguard_plan::model::net::{Net, Protocol, Service};
use agentguard_plan::model::plan::{NetworkPlan, NicPlan, RESOLVER_PORTS};
use agentguard_plan::model::text::join;
use agentguard_pve::firewall::{GuestFirewall, NodeFirewall, Reach, ReachState, RuleBoundaries};
use agentguard_pve::property::Nic;

use super::decision::{self, Flow, Layer, LayerVerdict, deciding_layer};

/// Limits the evaluation time: a broad query against a long policy can have very many distinct
/// flows.
const MAX_FLOWS: usize = 20_000;
const LOOPBACK: Net = Net::new(Ipv4Addr::LOCALHOST, 8);
const MULTICAST: Net = Net::new(Ipv4Addr::new(224, 0, 0, 0), 4);

/// All the state that determines what a container can reach.
pub struct NetworkState {
    pub node_name: String,
    pub environment: NodeNetwork,
    /// The plan as it applies at the time in question.
    pub plan: NetworkPlan,
    /// The same plan with its temporary entries kept apart.
    pub stored_plan: NetworkPlan,
    pub nics: Vec<Nic>,
    /// Whether the container is running without the plan's rules.
    pub is_unconfined: bool,
    pub service_down: Option<Finding>,
    pub proxy_down: Option<Finding>,
    pub admitted_ports: Vec<(Ipv4Addr, u16)>,
    pub dhcp_servers: Vec<Ipv4Addr>,
    pub leases: Vec<Ipv4Addr>,
    /// The learned addresses that the kernel rules currently allow.
    pub admitted: Vec<Ipv4Addr>,
    /// The addresses to which the container's DNS lookups recently resolved.
    pub admissions: Vec<LearnedAddress>,
    /// None while Proxmox's firewall is off.
    pub proxmox: Option<(NodeFirewall, GuestFirewall)>,
}

/// One connection that represents all connections matched by the same rules.
pub struct FlowVerdict {
    pub flow: Flow,
    pub layers: Vec<LayerVerdict>,
}

impl FlowVerdict {
    pub fn state(&self) -> ReachState {
        deciding_layer(&self.layers).map_or(ReachState::Unknown, |layer| layer.reach.state)
    }
}

impl NetworkState {
    /// Returns the container's address on this NIC. Before its first lease, the first address of
    /// the subnet is used instead.
    pub fn container_address(&self, nic: &NicPlan) -> Ipv4Addr {
        let leased = self
            .leases
            .iter()
            .rfind(|lease| nic.subnet.is_none_or(|subnet| subnet.contains(**lease)));
        nic.address
            .or(leased.copied())
            .or(nic.subnet.map(Net::first))
            .unwrap_or(Ipv4Addr::UNSPECIFIED)
    }

    /// Returns whether the address refers to the container itself.
    pub fn is_itself(&self, address: Ipv4Addr) -> bool {
        address.is_loopback()
            || address.is_unspecified()
            || self
                .plan
                .nics
                .iter()
                .any(|nic| nic.address == Some(address))
    }

    fn is_valid_peer(&self, address: Ipv4Addr) -> bool {
        let mut subnets = self.plan.nics.iter().filter_map(|nic| nic.subnet);
        let is_broadcast = subnets.any(|subnet| subnet.prefix() < 31 && subnet.last() == address);
        !(self.is_itself(address)
            || address.is_multicast()
            || address.is_broadcast()
            || is_broadcast)
    }

    fn unless_unconfined(&self, layer: LayerVerdict) -> LayerVerdict {
        if !self.is_unconfined {
            return layer;
        }
        let because = format!(
            "the container runs without its rules; run: agentguard enable {}",
            self.plan.vmid
        );
        LayerVerdict {
            reach: Reach::new(ReachState::Open, because),
            ..layer
        }
    }

    /// Returns the verdict for a peer that is reachable only through disconnected NICs. `None`
    /// stands for a host name.
    ///
    /// This is separate from `layers`, because `allow` and `revoke` judge the rules, which outlast
    /// a disconnection.
    pub fn disconnection(&self, peer: Option<Ipv4Addr>) -> Option<LayerVerdict> {
        let is_on_link = |nic: &Nic| {
            nic.address
                .zip(peer)
                .is_some_and(|(subnet, peer)| subnet.contains(peer))
        };
        let routes: Vec<_> = self
            .nics
            .iter()
            .filter(|nic| nic.may_have_gateway() || is_on_link(nic))
            .collect();
        let first = routes
            .first()
            .filter(|_| routes.iter().all(|nic| nic.link_down))?;
        let because = format!("net{} is disconnected (link_down=1)", first.index);
        Some(LayerVerdict {
            layer: Layer::Agentguard,
            reach: Reach::new(ReachState::Blocked, because),
        })
    }

    /// Returns the addresses from the latest lookup of a name, if they are all local and blocked.
    pub fn local_addresses_of(&self, name: &DnsName) -> Option<Vec<Ipv4Addr>> {
        let lookups = || {
            self.admissions
                .iter()
                .filter(|admission| admission.name == *name)
        };
        let latest = lookups().map(|admission| admission.until).max()?;
        let addresses: Vec<_> = lookups()
            .filter(|admission| admission.until == latest)
            .map(|admission| admission.address)
            .collect();
        let is_closed = |address: &Ipv4Addr| {
            self.plan.local_net_of(*address).is_some()
                && !self
                    .plan
                    .allow
                    .iter()
                    .any(|entry| entry.net.contains(*address))
        };
        addresses.iter().all(is_closed).then_some(addresses)
    }

    fn needs_proxy(&self, name: &DnsName, port: Option<u16>) -> bool {
        self.plan.has_secret_for(name) || self.plan.proxied_ports().contains(&port.unwrap_or(443))
    }

    /// Returns whether a DNS lookup has opened the flow's address, or its specific TCP port.
    fn is_admitted(&self, flow: Flow) -> bool {
        let Service::Port(Protocol::Tcp, port) = flow.service else {
            return self.admitted.contains(&flow.peer);
        };
        self.admitted.contains(&flow.peer) || self.admitted_ports.contains(&(flow.peer, port))
    }

    /// Returns the verdict for a host name, without resolving it. Only agentguard's layer filters
    /// by name.
    pub fn name(&self, name: &DnsName, port: Option<u16>) -> LayerVerdict {
        let mut layer = decision::name(&self.plan, name, port);
        if let Some(because) = self
            .service_down
            .as_ref()
            .and_then(|finding| finding.because.clone())
        {
            layer.reach = Reach::new(ReachState::Blocked, because);
        } else if let Some(down) = self
            .proxy_down
            .as_ref()
            .filter(|_| self.needs_proxy(name, port))
        {
            layer.reach = Reach::new(ReachState::Blocked, down.message.clone());
        } else if self.plan.allows_name(name)
            && !self.plan.has_secret_for(name)
            && let Some(addresses) = self.local_addresses_of(name)
        {
            let because = format!(
                "the name last resolved to {}, which is blocked as local",
                join(addresses)
            );
            layer.reach = Reach::new(ReachState::Blocked, because);
        }
        self.unless_unconfined(layer)
    }

    /// Returns the verdict of each layer that the connection traverses, starting with agentguard's.
    pub fn layers(&self, flow: Flow) -> Vec<LayerVerdict> {
        let mut kernel = decision::kernel(
            &self.plan,
            &self.environment,
            flow,
            &self.dhcp_servers,
            self.is_admitted(flow),
        );
        if self.is_itself(flow.peer) {
            let because = "that address is the container itself, not another host";
            kernel.reach = Reach::new(ReachState::Blocked, because);
        } else if flow.inbound && !self.is_valid_peer(flow.peer) {
            kernel.reach = Reach::new(
                ReachState::Blocked,
                "no host sends from a broadcast or multicast address",
            );
        }
        let mut layers = vec![self.unless_unconfined(kernel)];
        let Some((node, guest)) = &self.proxmox else {
            return layers;
        };
        let Some(nic) = decision::nic_for(&self.plan, flow.peer) else {
            return layers;
        };
        let Some(config) = self.nics.iter().find(|config| config.index == nic.index) else {
            return layers;
        };
        let container_ip = self.container_address(nic);
        if config.firewall {
            layers.push(decision::guest(guest, nic, container_ip, flow));
        }
        if !flow.inbound && self.environment.is_node_address(flow.peer.into()) {
            layers.push(decision::host(node, &config.bridge, container_ip, flow));
        }
        layers
    }

    fn edges(&self) -> RuleBoundaries {
        let plan = &self.plan;
        let mut edges = RuleBoundaries::default();
        let entries: Vec<_> = plan
            .allowed_destinations()
            .chain(plan.inbound.iter().map(|entry| entry.as_allow_entry()))
            .collect();
        let subnets = || plan.nics.iter().filter_map(|nic| nic.subnet);
        let hosts = [Ipv4Addr::UNSPECIFIED, Ipv4Addr::BROADCAST]
            .into_iter()
            .chain(self.dhcp_servers.iter().chain(&self.admitted).copied())
            .chain(self.environment.local_ipv4_addresses())
            .chain(plan.nics.iter().filter_map(|nic| nic.address))
            .chain(subnets().map(Net::last));
        let nets = entries
            .iter()
            .map(|entry| entry.net)
            .chain(plan.local_nets())
            .chain(subnets());
        for net in nets
            .chain(hosts.map(Net::from))
            .chain([LOOPBACK, MULTICAST])
        {
            edges.add_addresses(net.first()..=net.last());
        }
        for ports in entries.iter().filter_map(|entry| entry.ports) {
            edges.add_ports(ports.first()..=ports.last());
        }
        for port in RESOLVER_PORTS {
            edges.add_ports(port..=port);
        }
        edges.add_ports(67..=68);
        if let Some((node, guest)) = &self.proxmox {
            node.add_boundaries(&mut edges);
            guest.add_boundaries(&mut edges);
        }
        edges
    }

    /// Returns representative addresses for a whole network. Addresses that cannot be peers, such
    /// as the broadcast address, are skipped.
    fn peers_in(&self, net: Net, edges: &RuleBoundaries) -> Vec<Ipv4Addr> {
        let within = edges.addresses.range(net.first()..=net.last()).copied();
        let mut peers: Vec<_> = [net.first()]
            .into_iter()
            .chain(within)
            .filter(|peer| self.is_valid_peer(*peer))
            .collect();
        peers.dedup();
        if peers.is_empty() {
            vec![net.first()]
        } else {
            peers
        }
    }

    fn judge(&self, inbound: bool, peers: &[Ipv4Addr], services: &[Service]) -> Vec<FlowVerdict> {
        let flows = peers.iter().flat_map(|&peer| {
            services.iter().map(move |&service| Flow {
                inbound,
                peer,
                service,
            })
        });
        let mut parts = Vec::new();
        for flow in flows {
            if parts.len() == MAX_FLOWS {
                let reach = Reach::new(
                    ReachState::Unknown,
                    "too many rules apply; ask about a smaller network or range",
                );
                parts.push(FlowVerdict {
                    flow,
                    layers: vec![LayerVerdict {
                        layer: Layer::Agentguard,
                        reach,
                    }],
                });
                break;
            }
            parts.push(FlowVerdict {
                flow,
                layers: self.layers(flow),
            });
        }
        parts
    }

    /// Evaluates a ping to each representative address of the network.
    pub fn pings(&self, net: Net) -> Vec<FlowVerdict> {
        self.judge(false, &self.peers_in(net, &self.edges()), &[Service::Other])
    }

    /// Evaluates representative flows that cover every connection described by the entry. The
    /// result is never empty.
    pub fn flow_verdicts(&self, entry: AllowEntry, inbound: bool) -> Vec<FlowVerdict> {
        let edges = self.edges();
        let range = entry
            .ports
            .map_or(1..=u16::MAX, |ports| ports.first()..=ports.last());
        let mut ports: Vec<_> = [*range.start()]
            .into_iter()
            .chain(edges.ports.range(range).copied())
            .collect();
        ports.dedup();
        let of_protocol = |protocol| ports.iter().map(move |&port| Service::Port(protocol, port));
        let mut services: Vec<_> = entry.protocols().flat_map(of_protocol).collect();
        if entry.allows_all_protocols() {
            services.push(Service::Other);
        }
        self.judge(inbound, &self.peers_in(entry.net, &edges), &services)
    }
}
