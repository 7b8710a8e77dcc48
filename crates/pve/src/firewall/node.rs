//! Evaluates who can reach this node when the datacenter firewall is enabled.

use std::net::IpAddr;

use ipnetwork::IpNetwork;
use serde::Serialize;

use super::addresses::{AddressSet, Family, canonical};
use super::edges::Edges;
use super::edit;
use super::file::{Backend, File, Skipped};
use super::guest_chain::{Datacenter, GuestChain};
use super::host_chain::HostChain;
use super::inputs::{Inputs, is_tailscale};
use super::names::Services;
use super::resolve::{Groups, Resolved, Resolver};
use super::rule::{Direction, Protocol, Step};
use super::sets::{self, Names, Scopes};
use super::switches::NodeFiles;
use super::walk::{Outcome, Packet, Reach, State};

/// The maximum number of (interface, destination address) pairs to try. Above this limit, both are
/// treated as unknown.
const MAX_APPROACHES: usize = 256;

/// A new connection to the node. A field left as `None` is unknown.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Probe {
    /// An address or a network. A network is open or blocked only if all of its addresses are.
    pub source: IpNetwork,
    pub destination: Option<IpAddr>,
    pub interface: Option<String>,
    pub protocol: Protocol,
    pub port: u16,
}

/// Whether any other machine can connect to the node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Entry {
    Yes,
    No,
    Unknown,
}

/// The node's Proxmox firewall, built from `cluster.fw` and `host.fw`.
#[derive(Clone, Debug)]
pub struct NodeFirewall {
    inputs: Inputs,
    services: Services,
    cluster: File,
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

fn unfiltered(backend: Backend, host: &File) -> Option<Reach> {
    let path = &host.path;
    if !host.switch("enable", true) {
        let because = format!("the node's own firewall is switched off in {path}");
        Some(Reach::new(State::Open, because).at(path, host.line_of("enable")))
    } else if backend == Backend::Nftables && !host.switch("nftables", false) {
        let because = format!(
            "neither back end runs: only pve-firewall understands the nftables option in {path}"
        );
        Some(Reach::new(State::Open, because).at(path, None))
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
            is_handed_over,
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
            sets::Entry::local_network(&cluster, &detected)
        } else {
            sets::Entry::detected(&detected)
        };
        let local_network: Vec<IpNetwork> = local.iter().filter_map(sets::Entry::network).collect();
        if !release.merges_local_network() && cluster.sets.contains_key("management") {
            local.clear();
        }
        let mut resolved = Resolved::default();
        let names = Names::resolve(backend, &cluster, None, &local, &mut resolved.skipped);
        let groups = Resolver::groups(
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
            let resolver = Resolver {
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
        let mut from_guests = node.stoppers_among_guests();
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
    fn stoppers_among_guests(&self) -> Vec<Skipped> {
        if self.backend != Backend::Nftables {
            return Vec::new();
        }
        let mut fatal_lines = Vec::new();
        for (path, bytes) in &self.inputs.guest_fws {
            let guest = GuestChain::build(path, bytes, self.datacenter());
            fatal_lines.extend(guest.stopper().cloned());
        }
        fatal_lines
    }

    pub(super) fn datacenter(&self) -> Datacenter<'_> {
        Datacenter {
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

    pub fn add_edges(&self, edges: &mut Edges) {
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
    pub fn neighbourhood(&self) -> Option<IpNetwork> {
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
    pub(super) fn stopper(&self) -> Option<&Skipped> {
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
        if interface.map_or_else(|| self.inputs.is_own(source), |name| name == "lo") {
            return Reach::new(
                State::Open,
                "the node's connections to itself are never filtered",
            );
        }
        if let Some(line) = self.stopper() {
            return Reach::not_loaded(line);
        }
        if let Some(reach) = &self.unfiltered {
            return reach.clone();
        }
        let family = Family::of(source.ip());
        let destination = probe
            .destination
            .map(|ip| ip.to_canonical())
            .filter(|&ip| Family::of(ip) == family);
        let packet = Packet {
            protocol: probe.protocol,
            destination,
            interface,
            ..tcp(family, probe.port)
        };
        let reach = self.reach_by_any_approach(source, packet);
        let over_tailscale =
            interface.map_or_else(|| self.inputs.may_be_tailnet(source), is_tailscale);
        if over_tailscale && reach.state != State::Open {
            return Reach::new(
                State::Unknown,
                "Tailscale's own rules may accept it ahead of Proxmox's",
            );
        }
        reach
    }

    /// Evaluates a packet. If the result is unknown, tries every possible interface and destination
    /// address, in case they all agree.
    fn reach_by_any_approach(&self, source: IpNetwork, packet: Packet<'_>) -> Reach {
        let sources = AddressSet::of([source]);
        let reach = Outcome::of(&self.chain, packet, &sources).reach();
        if reach.state != State::Unknown {
            return reach;
        }
        let approaches = self.approaches(packet, &self.inputs.destinations_for(source));
        let mut answers = approaches
            .into_iter()
            .map(|packet| Outcome::of(&self.chain, packet, &sources).reach());
        match answers.next() {
            Some(first) if answers.all(|other| other.state == first.state) => first,
            _ => reach,
        }
    }

    /// Returns one copy of the packet for each interface and destination address that it could have
    /// on this node.
    fn approaches<'a>(&'a self, packet: Packet<'a>, destinations: &[IpAddr]) -> Vec<Packet<'a>> {
        fn choices<T: Copy>(given: Option<T>, possible: &[T]) -> Vec<Option<T>> {
            if given.is_some() || possible.is_empty() {
                vec![given]
            } else {
                possible.iter().copied().map(Some).collect()
            }
        }
        let interfaces = choices(packet.interface, &self.inputs.entrances());
        let destinations = choices(packet.destination, destinations);
        if interfaces.len().saturating_mul(destinations.len()) > MAX_APPROACHES {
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
    pub fn anyone_can_enter(&self, ports: &[u16]) -> Entry {
        if self.stopper().is_some() {
            return Entry::Unknown;
        } else if self.unfiltered.is_some() {
            return Entry::Yes;
        }
        let mut possible = self.inputs.has_tailscale();
        for family in [Family::V4, Family::V6] {
            let sources = self.inputs.outsiders(family);
            let destinations = self.inputs.destinations(family, true);
            for packet in ports
                .iter()
                .flat_map(|&port| self.approaches(tcp(family, port), &destinations))
            {
                let outcome = Outcome::of(&self.chain, packet, &sources);
                if outcome.some_surely_open() {
                    return Entry::Yes;
                }
                possible |= outcome.some_possibly_open();
            }
        }
        if possible { Entry::Unknown } else { Entry::No }
    }
}

fn tcp<'a>(family: Family, port: u16) -> Packet<'a> {
    Packet {
        direction: Direction::In,
        family,
        protocol: Protocol::Tcp,
        port,
        destination: None,
        interface: None,
        on_nic: false,
    }
}
