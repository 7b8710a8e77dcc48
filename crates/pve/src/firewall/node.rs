//! Evaluates who can reach this node when the datacenter firewall is enabled.

use std::net::IpAddr;

use ipnetwork::IpNetwork;
use serde::Serialize;

use super::addresses::{AddressSet, IpFamily, canonical};
use super::boundaries::RuleBoundaries;
use super::edit;
use super::file::{Backend, FirewallFile, Skipped};
use super::guest_chain::{DatacenterContext, GuestChain};
use super::host_chain::HostChain;
use super::inputs::{Inputs, is_tailscale};
use super::names::Services;
use super::node_files::NodeFiles;
use super::resolve::{Groups, Resolved, RuleResolver};
use super::rule::{ProbeProtocol, RuleDirection, Step};
use super::sets::{self, Names, Scopes};
use super::walk::{Packet, Reach, ReachState, WalkOutcome};

/// The maximum number of (interface, destination address) pairs to try. Above this limit, both are
/// treated as unknown.
const MAX_PACKET_VARIANTS: usize = 256;

/// A new connection to the node. A field left as `None` is unknown.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Probe {
    /// An address or a network. A network is open or blocked only if all of its addresses are.
    pub source: IpNetwork,
    pub destination: Option<IpAddr>,
    pub interface: Option<String>,
    pub protocol: ProbeProtocol,
    pub port: u16,
}

/// Whether any other machine can connect to the node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum RemoteAccess {
    Yes,
    No,
    Unknown,
}

/// The node's Proxmox firewall, built from `cluster.fw` and `host.fw`.
#[derive(Clone, Debug)]
pub struct NodeFirewall {
    inputs: Inputs,
    services: Services,
    cluster: FirewallFile,
    names: Names,
    groups: Groups,
    backend: Backend,
    enabled: bool,
    local_network: Vec<IpNetwork>,
    chain: Vec<Step>,
    /// The result for every probe, if the node's own traffic is not filtered.
    unfiltered: Option<Reach>,
    skipped: Vec<Skipped>,
}

fn unfiltered(backend: Backend, host: &FirewallFile) -> Option<Reach> {
    let path = &host.path;
    if !host.bool_option("enable", true) {
        let because = format!("the node's own firewall is switched off in {path}");
        Some(Reach::new(ReachState::Open, because).at(path, host.line_of("enable")))
    } else if backend == Backend::Nftables && !host.bool_option("nftables", false) {
        let because = format!(
            "neither back end runs: only pve-firewall understands the nftables option in {path}"
        );
        Some(Reach::new(ReachState::Open, because).at(path, None))
    } else {
        None
    }
}

impl NodeFirewall {
    pub fn read(inputs: &Inputs) -> Self {
        let services = Services::parse(&inputs.services);
        let NodeFiles {
            backend,
            enabled,
            enabled_in_pve_firewall: is_handed_over,
            cluster,
            host,
            mut skipped,
        } = NodeFiles::read(inputs, &services);
        let release = inputs.release(backend);
        skipped.extend(
            [&cluster, &host]
                .into_iter()
                .flat_map(|file| release.refused_lines(file)),
        );

        let detected = inputs.detect_local_network(backend);
        let mut local = if release.merges_local_network() {
            sets::ResolvedMember::local_network(&cluster, &detected)
        } else {
            sets::ResolvedMember::detected(&detected)
        };
        let local_network: Vec<IpNetwork> = local
            .iter()
            .filter_map(sets::ResolvedMember::network)
            .collect();
        if !release.merges_local_network() && cluster.sets.contains_key("management") {
            local.clear();
        }
        let mut resolved = Resolved::default();
        let names = Names::resolve(backend, &cluster, None, &local, &mut resolved.skipped);
        let groups = RuleResolver::groups(
            backend,
            &cluster,
            &names,
            &inputs.altnames,
            &mut resolved.skipped,
        );

        let unfiltered = unfiltered(backend, &host);
        if unfiltered.is_none() {
            // Proxmox never creates the sets of host.fw, so only its aliases are used.
            let own = Names {
                sets: Default::default(),
                ..Names::resolve(backend, &host, Some(&names), &[], &mut Vec::new())
            };
            let scopes = Scopes {
                own: Some(&own),
                cluster: &names,
            };
            let resolver = RuleResolver {
                backend,
                scopes,
                altnames: &inputs.altnames,
            };
            resolver.rules(&host, &groups, &mut resolved);
            resolver.rules(&cluster, &groups, &mut resolved);
            skipped.extend(
                host.sets
                    .iter()
                    .map(|(name, set)| set.never_created(name, &host.path)),
            );
        }
        release.mark_fatal(&mut resolved.skipped);
        skipped.append(&mut resolved.skipped);
        let allowed_local = if local.is_empty() {
            &[][..]
        } else {
            &local_network
        };
        let chain = HostChain {
            cluster: &cluster,
            host: &host,
            names: &names,
            local_network: allowed_local,
        }
        .build(backend, resolved.steps);

        let inputs = inputs.clone();
        let mut node = Self {
            inputs,
            services,
            cluster,
            names,
            groups,
            backend,
            enabled,
            local_network,
            chain,
            unfiltered,
            skipped,
        };
        let mut from_guests = node.fatal_guest_lines();
        // proxmox-firewall reads the guests' files before it checks the `enable` option. If that
        // fails, the loaded rules stay active.
        node.enabled |= is_handed_over && !from_guests.is_empty();
        node.skipped.append(&mut from_guests);
        node.skipped
            .sort_by(|a, b| (&a.file, a.line, &a.reason).cmp(&(&b.file, b.line, &b.reason)));
        node
    }

    /// Returns the first fatal line of each guest's file. proxmox-firewall loads the rules of the
    /// node and all of its guests together, or not at all.
    fn fatal_guest_lines(&self) -> Vec<Skipped> {
        if self.backend != Backend::Nftables {
            return Vec::new();
        }
        let mut fatal_lines = Vec::new();
        for (path, bytes) in &self.inputs.guest_fws {
            let guest = GuestChain::build(path, bytes, self.datacenter());
            fatal_lines.extend(guest.fatal_line().cloned());
        }
        fatal_lines
    }

    pub(super) fn datacenter(&self) -> DatacenterContext<'_> {
        DatacenterContext {
            backend: self.backend,
            release: self.inputs.release(self.backend),
            services: &self.services,
            file: &self.cluster,
            names: &self.names,
            groups: &self.groups,
        }
    }

    /// Returns whether the datacenter firewall is currently enabled.
    pub fn enabled(&self) -> bool {
        self.enabled
    }

    pub fn add_boundaries(&self, edges: &mut RuleBoundaries) {
        edges.add_chain(&self.chain);
    }

    pub fn backend(&self) -> Backend {
        self.backend
    }

    /// Returns the local network. The iptables back end always has exactly one, which is
    /// 127.0.0.0/8 if detection fails. The nftables back end can have any number.
    pub fn local_network(&self) -> &[IpNetwork] {
        &self.local_network
    }

    pub fn skipped(&self) -> &[Skipped] {
        &self.skipped
    }

    /// Returns a network attached to the node: the local network unless that is loopback, and
    /// otherwise the network of an interface.
    pub fn attached_network(&self) -> Option<IpNetwork> {
        let attached = self
            .inputs
            .interfaces
            .iter()
            .map(|interface| canonical(interface.address));
        self.local_network
            .iter()
            .copied()
            .chain(attached)
            .find(|network| !network.ip().is_loopback())
    }

    pub fn host_fw_path(&self) -> &str {
        &self.inputs.host_fw_path
    }

    /// Returns the first line that stops Proxmox from loading any rules.
    pub(super) fn fatal_line(&self) -> Option<&Skipped> {
        self.skipped.iter().find(|line| line.stops_updates)
    }

    /// Returns the firewall as it would be after [`edit::add_management`], or `None` if that edit
    /// fails or changes nothing.
    pub fn with_management(&self, address: IpNetwork) -> Option<Self> {
        let before = self.inputs.cluster_fw.as_deref().unwrap_or_default();
        let after = edit::add_management(before, address, &self.local_network).ok()??;
        Some(Self::read(&Inputs {
            cluster_fw: Some(after),
            ..self.inputs.clone()
        }))
    }

    /// Evaluates a probe, assuming that the datacenter firewall is enabled.
    pub fn reach(&self, probe: &Probe) -> Reach {
        let source = canonical(probe.source);
        let interface = probe.interface.as_deref();
        if interface.map_or_else(|| self.inputs.is_node_address(source), |name| name == "lo") {
            return Reach::new(
                ReachState::Open,
                "the node's connections to itself are never filtered",
            );
        }
        if let Some(line) = self.fatal_line() {
            return Reach::not_loaded(line);
        }
        if let Some(reach) = &self.unfiltered {
            return reach.clone();
        }
        let family = IpFamily::of(source.ip());
        let destination = probe
            .destination
            .map(|ip| ip.to_canonical())
            .filter(|&ip| IpFamily::of(ip) == family);
        let packet = Packet {
            protocol: probe.protocol,
            destination,
            interface,
            ..tcp(family, probe.port)
        };
        let reach = self.reach_over_variants(source, packet);
        let over_tailscale =
            interface.map_or_else(|| self.inputs.may_be_tailnet(source), is_tailscale);
        if over_tailscale && reach.state != ReachState::Open {
            return Reach::new(
                ReachState::Unknown,
                "Tailscale's own rules may accept it ahead of Proxmox's",
            );
        }
        reach
    }

    /// Evaluates a packet. If the result is unknown, tries every possible interface and destination
    /// address, in case they all agree.
    fn reach_over_variants(&self, source: IpNetwork, packet: Packet<'_>) -> Reach {
        let sources = AddressSet::of([source]);
        let reach = WalkOutcome::of(&self.chain, packet, &sources).reach();
        if reach.state != ReachState::Unknown {
            return reach;
        }
        let approaches = self.packet_variants(packet, &self.inputs.destinations_for(source));
        let mut answers = approaches
            .into_iter()
            .map(|packet| WalkOutcome::of(&self.chain, packet, &sources).reach());
        match answers.next() {
            Some(first) if answers.all(|other| other.state == first.state) => first,
            _ => reach,
        }
    }

    /// Returns one copy of the packet for each interface and destination address that it could have
    /// on this node.
    fn packet_variants<'a>(
        &'a self,
        packet: Packet<'a>,
        destinations: &[IpAddr],
    ) -> Vec<Packet<'a>> {
        fn choices<T: Copy>(given: Option<T>, possible: &[T]) -> Vec<Option<T>> {
            if given.is_some() || possible.is_empty() {
                vec![given]
            } else {
                possible.iter().copied().map(Some).collect()
            }
        }
        let interfaces = choices(packet.interface, &self.inputs.ingress_interfaces());
        let destinations = choices(packet.destination, destinations);
        if interfaces.len().saturating_mul(destinations.len()) > MAX_PACKET_VARIANTS {
            return vec![packet];
        }
        let on = |interface| {
            destinations.iter().map(move |&destination| Packet {
                interface,
                destination,
                ..packet
            })
        };
        interfaces.into_iter().flat_map(on).collect()
    }

    /// Returns whether any other machine could reach one of these TCP ports, assuming that the
    /// datacenter firewall is enabled.
    pub fn remote_access(&self, ports: &[u16]) -> RemoteAccess {
        if self.fatal_line().is_some() {
            return RemoteAccess::Unknown;
        } else if self.unfiltered.is_some() {
            return RemoteAccess::Yes;
        }
        let mut possible = self.inputs.has_tailscale();
        for family in [IpFamily::V4, IpFamily::V6] {
            let sources = self.inputs.external_sources(family);
            let destinations = self.inputs.destinations(family, true);
            for packet in ports
                .iter()
                .flat_map(|&port| self.packet_variants(tcp(family, port), &destinations))
            {
                let outcome = WalkOutcome::of(&self.chain, packet, &sources);
                if outcome.any_certainly_open() {
                    return RemoteAccess::Yes;
                }
                possible |= outcome.any_possibly_open();
            }
        }
        if possible {
            RemoteAccess::Unknown
        } else {
            RemoteAccess::No
        }
    }
}

fn tcp<'a>(family: IpFamily, port: u16) -> Packet<'a> {
    Packet {
        direction: RuleDirection::In,
        family,
        protocol: ProbeProtocol::Tcp,
        port,
        destination: None,
        interface: None,
        on_nic: false,
    }
}
