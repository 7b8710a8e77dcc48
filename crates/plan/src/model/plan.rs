//! The plan for one container: what its network may do, and which snapshots to take and delete.

use std::collections::BTreeSet;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use agentguard_pve::id::{Mac, Vmid};

use super::entries::{AllowEntry, Inbound};
use super::name::{Domain, Name};
use super::net::{Net, Protocol, Service, Session};
use super::secret::{Host, PlannedSecret};
use super::text::{count, join};

const fn net(a: u8, b: u8, c: u8, prefix: u8) -> Net {
    Net::new(Ipv4Addr::new(a, b, c, 0), prefix)
}

/// Space that is local or reserved on every network. The documentation ranges count as internet.
pub const PRIVATE: [Net; 10] = [
    net(0, 0, 0, 8),
    net(10, 0, 0, 8),
    net(100, 64, 0, 10),
    net(127, 0, 0, 8),
    net(169, 254, 0, 16),
    net(172, 16, 0, 12),
    net(192, 0, 0, 24),
    net(192, 168, 0, 16),
    net(198, 18, 0, 15),
    net(224, 0, 0, 3),
];

/// The part of [`PRIVATE`] that no policy can make `public`: it never leads through a router.
pub const NEVER_PUBLIC: [Net; 4] = [
    net(0, 0, 0, 8),
    net(127, 0, 0, 8),
    net(169, 254, 0, 16),
    net(224, 0, 0, 3),
];

/// Routers with a transparent proxy answer every name with an address from here.
pub const PROXY_RANGE: Net = net(198, 18, 0, 15);

/// DNS, and DNS over TLS or QUIC.
pub const RESOLVER_PORTS: [u16; 2] = [53, 853];

/// The ports on which the proxy checks the name of each connection.
pub const WEB_PORTS: [u16; 2] = [80, 443];

/// How much of the internet a container gets, from least to most.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Egress {
    None,
    Strict,
    Allowlist,
    Learn,
    #[default]
    Internet,
}

impl Egress {
    const NAMES: [(Self, &str); 5] = [
        (Self::Internet, "internet"),
        (Self::Allowlist, "allowlist"),
        (Self::Strict, "strict"),
        (Self::Learn, "learn"),
        (Self::None, "none"),
    ];

    /// Whether the service answers its DNS, and admits the addresses.
    pub fn is_by_name(self) -> bool {
        matches!(self, Self::Strict | Self::Allowlist | Self::Learn)
    }

    pub fn is_allowlist(self) -> bool {
        matches!(self, Self::Strict | Self::Allowlist)
    }
}

impl FromStr for Egress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = Self::NAMES.into_iter().find(|(_, name)| *name == text);
        found.map(|(mode, _)| mode).ok_or(format!(
            "`{text}` is not one of {}",
            join(Self::NAMES.map(|(_, name)| name))
        ))
    }
}

impl fmt::Display for Egress {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(
            Self::NAMES
                .into_iter()
                .find(|(mode, _)| mode == self)
                .map_or("", |(_, name)| name),
        )
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NicPlan {
    pub index: u8,
    pub mac: Mac,
    /// None if it may use whatever address a DHCP server gives it.
    pub address: Option<Ipv4Addr>,
    /// The subnet that it sits on, where that is known.
    pub subnet: Option<Net>,
    /// Where known, frames for the internet must go to this host's MAC address.
    pub gateway: Option<Ipv4Addr>,
    /// Whether the gateway is the router of its DHCP lease.
    #[serde(default)]
    pub gateway_is_leased: bool,
    /// Its bridge and VLAN, such as `vmbr0` or `vmbr0.30`. None in the records of 0.1.0.
    pub segment: Option<String>,
}

impl NicPlan {
    /// Whether a DHCP lease that was learned under the `old` plan is still valid.
    pub fn keeps_lease_of(&self, old: &Self) -> bool {
        let moved = match (&self.segment, &old.segment) {
            (Some(new), Some(old)) => new != old,
            _ => self
                .subnet
                .zip(old.subnet)
                .is_some_and(|(new, old)| new != old),
        };
        self.index == old.index && self.mac == old.mac && !moved
    }

    /// Whether it may send answers from the other NIC's address. Not if that could be a neighbour's address here.
    pub fn may_answer_for(&self, other: &Self) -> bool {
        let is_apart = self
            .subnet
            .zip(other.subnet)
            .is_some_and(|(own, other)| !own.overlaps(other));
        self.index != other.index && (is_apart || self.segment == other.segment)
    }

    /// When a renewal names another router, dhclient keeps its route to the old one. So both stay.
    pub fn keeps_gateway_of(&self, old: &Self) -> bool {
        self.keeps_lease_of(old)
            && (self.gateway == old.gateway || (self.gateway_is_leased && old.gateway_is_leased))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NetworkPlan {
    pub vmid: Vmid,
    pub egress: Egress,
    /// Whether the service tells it at once of each connection that is denied.
    #[serde(default)]
    pub rejects: bool,
    /// With presets spelt out. Empty unless egress is by name.
    #[serde(default)]
    pub domains: Vec<Domain>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub secrets: Vec<PlannedSecret>,
    /// The resolvers that the service asks for it, from the node.
    #[serde(default)]
    pub forwarders: Vec<IpAddr>,
    /// Any other NIC passes nothing.
    pub nics: Vec<NicPlan>,
    /// What counts as local here, although it is public space or in `public`.
    pub local: Vec<Net>,
    /// Private space that counts as internet here.
    #[serde(default)]
    pub public: Vec<Net>,
    #[serde(rename = "doors")]
    pub allow: Vec<AllowEntry>,
    pub resolvers: Vec<Ipv4Addr>,
    /// Whether the DHCP server is also allowed as a resolver.
    pub dhcp_resolver: bool,
    pub inbound: Vec<Inbound>,
    /// The node's addresses and its gateways, which no DHCP reply can give to the container.
    pub never_leased: Vec<Ipv4Addr>,
    /// A quarantined container's plan has no NICs.
    #[serde(default)]
    pub quarantined: bool,
}

/// Why the first packet of an outgoing connection passes or not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    Allowed(AllowEntry),
    Resolver,
    Internet,
    /// A public address, which passes only while an allowed name has it.
    ByName,
    /// Only the proxy connects to that port, and only to an allowed name.
    OnlyProxied,
    /// Under egress by name, the service is the only resolver.
    OtherResolver,
    NoInternet,
    Local(Net),
    /// Only the DHCP client's own messages may go to ports 67 and 68.
    DhcpPort,
    NotUnicast,
    NoNic,
}

impl Decision {
    pub fn passes(self) -> bool {
        matches!(self, Self::Allowed(_) | Self::Resolver | Self::Internet)
    }
}

impl NetworkPlan {
    /// A plan under which nothing passes.
    pub fn cut_off(vmid: Vmid) -> Self {
        Self {
            vmid,
            egress: Egress::None,
            rejects: false,
            domains: Vec::new(),
            secrets: Vec::new(),
            forwarders: Vec::new(),
            nics: Vec::new(),
            local: Vec::new(),
            public: Vec::new(),
            allow: Vec::new(),
            resolvers: Vec::new(),
            dhcp_resolver: false,
            inbound: Vec::new(),
            never_leased: Vec::new(),
            quarantined: false,
        }
    }

    /// Nothing passes, and the mark stays as it is.
    pub fn without_nics(&self) -> Self {
        Self {
            egress: self.egress,
            quarantined: self.quarantined,
            ..Self::cut_off(self.vmid)
        }
    }

    /// Whether the service answers its DNS.
    pub fn is_served(&self) -> bool {
        self.egress.is_by_name() && !self.nics.is_empty()
    }

    /// Returns true if a NIC that leads out of the container's own subnets is among the `connected` ones.
    ///
    /// If no gateway is known, any NIC might lead out.
    pub fn has_uplink(&self, connected: &BTreeSet<u8>) -> bool {
        let knows_gateway = self.nics.iter().any(|nic| nic.gateway.is_some());
        self.nics
            .iter()
            .any(|nic| connected.contains(&nic.index) && (nic.gateway.is_some() || !knows_gateway))
    }

    /// Whether the service may look this name up for it.
    pub fn allows_name(&self, name: &Name) -> bool {
        self.is_served()
            && (self.egress == Egress::Learn
                || self.domain_of(name).is_some()
                || self.has_secret_for(name))
    }

    pub fn secret_hosts(&self) -> impl Iterator<Item = &Host> {
        self.secrets.iter().flat_map(|secret| &secret.hosts)
    }

    pub fn has_secret_for(&self, name: &Name) -> bool {
        self.secret_hosts().any(|host| host.name == *name)
    }

    /// Whether it needs a proxy.
    pub fn is_proxied(&self) -> bool {
        !self.nics.is_empty() && (self.egress == Egress::Strict || !self.secrets.is_empty())
    }

    /// The ports of the internet that it reaches only through the proxy, by naming an allowed host.
    ///
    /// Without that check, another allowed name at the same address would lead past the proxy to a secret's host.
    pub fn checked_ports(&self) -> BTreeSet<u16> {
        if !self.is_proxied() || !self.egress.is_by_name() {
            return BTreeSet::new();
        }
        let public = self.secret_hosts().filter(|host| {
            host.address
                .is_none_or(|own| self.local_net_of(own).is_none())
        });
        WEB_PORTS
            .into_iter()
            .chain(public.map(|host| host.port))
            .collect()
    }

    /// Whether a lookup of this name opens its addresses on every port that is not checked.
    pub fn opens_whole(&self, name: &Name) -> bool {
        let is_listed = self
            .domains
            .iter()
            .any(|domain| domain.port().is_none() && domain.matches(name));
        let is_allowed =
            self.egress == Egress::Learn || (self.egress == Egress::Allowlist && is_listed);
        self.is_served() && is_allowed && !self.has_secret_for(name)
    }

    /// The ports that a lookup of this name opens through entries such as `NAME:22`.
    pub fn opens_ports(&self, name: &Name) -> BTreeSet<u16> {
        let named = self
            .domains
            .iter()
            .filter(|domain| domain.matches(name))
            .filter_map(Domain::port);
        &named.collect() - &self.checked_ports()
    }

    /// Whether the proxy may pass a connection on to this name, with its TLS untouched.
    pub fn passes_on(&self, name: &Name, port: u16) -> bool {
        let is_usual = self.egress != Egress::Strict || WEB_PORTS.contains(&port);
        let allows = |domain: &Domain| {
            domain.matches(name) && domain.port().map_or(is_usual, |own| own == port)
        };
        !self.has_secret_for(name)
            && (self.egress == Egress::Learn || self.domains.iter().any(allows))
    }

    pub fn domain_of(&self, name: &Name) -> Option<&Domain> {
        self.domains.iter().find(|domain| domain.matches(name))
    }

    pub fn local_nets(&self) -> impl Iterator<Item = Net> {
        PRIVATE
            .into_iter()
            .flat_map(|net| net.without(&self.public))
            .chain(self.local.iter().copied())
    }

    pub fn local_net_of(&self, address: Ipv4Addr) -> Option<Net> {
        self.local_nets().find(|net| net.contains(address))
    }

    /// The `allow` entries, then port 53 of each resolver.
    pub fn openings(&self) -> impl Iterator<Item = AllowEntry> {
        self.allow.iter().copied().chain(
            self.resolvers
                .iter()
                .map(|&resolver| AllowEntry::dns(resolver.into())),
        )
    }

    /// Where a DHCP server must be for this NIC to use it as a resolver.
    pub fn dhcp_resolver_net(&self, nic: &NicPlan) -> Option<Net> {
        (self.dhcp_resolver && nic.address.is_none()).then(|| nic.subnet.unwrap_or(Net::ALL))
    }

    /// What the kernel rules do with a new connection, given the DHCP servers that they have seen.
    pub fn decide(
        &self,
        address: Ipv4Addr,
        service: Service,
        dhcp_servers: &[Ipv4Addr],
    ) -> Decision {
        let mut dhcp_nets = self
            .nics
            .iter()
            .filter_map(|nic| self.dhcp_resolver_net(nic));
        let asks_dhcp_server =
            dhcp_servers.contains(&address) && dhcp_nets.any(|net| net.contains(address));
        let subnets = self
            .nics
            .iter()
            .filter_map(|nic| nic.subnet)
            .filter(|subnet| subnet.prefix() < 31);
        let is_for_many = address.is_multicast()
            || address.is_broadcast()
            || subnets.map(Net::last).any(|last| last == address);
        if self.nics.is_empty() {
            Decision::NoNic
        } else if matches!(service, Service::Port(Protocol::Udp, 67 | 68)) {
            Decision::DhcpPort
        } else if is_for_many {
            Decision::NotUnicast
        } else if self.egress.is_by_name()
            && matches!(service, Service::Port(_, port) if RESOLVER_PORTS.contains(&port))
        {
            Decision::OtherResolver
        } else if let Some(entry) = self
            .allow
            .iter()
            .find(|entry| entry.admits(address, service))
        {
            Decision::Allowed(*entry)
        } else if matches!(service, Service::Port(_, 53))
            && (self.resolvers.contains(&address) || asks_dhcp_server)
        {
            Decision::Resolver
        } else if let Some(net) = self.local_net_of(address) {
            Decision::Local(net)
        } else {
            match self.egress {
                Egress::Internet => Decision::Internet,
                Egress::None => Decision::NoInternet,
                _ if matches!(service, Service::Port(_, port) if self.checked_ports().contains(&port)) => {
                    Decision::OnlyProxied
                }
                _ => Decision::ByName,
            }
        }
    }

    /// The entry that lets a peer connect to the container, if one does.
    pub fn decide_inbound(&self, peer: Ipv4Addr, service: Service) -> Option<Inbound> {
        self.inbound
            .iter()
            .copied()
            .find(|entry| !self.nics.is_empty() && entry.as_allow_entry().admits(peer, service))
    }

    pub fn admits_session(&self, session: Session) -> bool {
        self.decide_inbound(
            *session.peer.ip(),
            Service::Port(Protocol::Tcp, session.own_port),
        )
        .is_some()
    }

    /// What is enforced, in one line.
    pub fn summary(&self) -> String {
        if self.nics.is_empty() {
            return if self.quarantined {
                "quarantined; no network"
            } else {
                "no network"
            }
            .into();
        }
        let internet = match self.egress {
            Egress::Internet => "internet open".into(),
            Egress::Learn => "internet by name, to any domain (names are logged)".into(),
            Egress::Allowlist => {
                format!(
                    "internet by name, to {}",
                    count(self.domains.len() as u64, "domain")
                )
            }
            Egress::Strict => {
                format!(
                    "internet by name, checked on each connection, to {}",
                    count(self.domains.len() as u64, "domain")
                )
            }
            Egress::None => "no internet".into(),
        };
        let mut parts = vec!["LAN blocked".to_owned(), internet];
        if !self.secrets.is_empty() {
            parts.push(format!(
                "secrets: {}",
                join(self.secrets.iter().map(|secret| &secret.name))
            ));
        }
        let mut dns: Vec<_> = self.resolvers.iter().map(Ipv4Addr::to_string).collect();
        if self
            .nics
            .iter()
            .any(|nic| self.dhcp_resolver_net(nic).is_some())
        {
            dns.push("its DHCP server and its lease's router and resolvers".into());
        }
        if !dns.is_empty() {
            parts.push(format!("DNS to {}", join(&dns)));
        }
        if !self.public.is_empty() {
            parts.push(format!("counted as internet: {}", join(&self.public)));
        }
        if !self.allow.is_empty() {
            parts.push(format!("also allowed: {}", join(&self.allow)));
        }
        parts.push(if self.inbound.is_empty() {
            "nothing inbound".into()
        } else {
            format!("inbound {}", join(&self.inbound))
        });
        parts.join("; ")
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct SnapshotPlan {
    pub take: Option<String>,
    pub prune: Vec<String>,
}
