//! The plan for one container: which network traffic is allowed, and which snapshots to take and
//! delete.

use std::collections::BTreeSet;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use agentguard_pve::id::{Mac, Vmid};

use super::entries::{AllowEntry, Inbound};
use super::name::{DnsName, Domain};
use super::net::{InboundSession, Net, Protocol, Service};
use super::secret::{PlannedSecret, SecretHost};
use super::temporary::TemporaryGrant;
use super::text::{count, join};

const fn net(a: u8, b: u8, c: u8, prefix: u8) -> Net {
    Net::new(Ipv4Addr::new(a, b, c, 0), prefix)
}

/// The address ranges that are local or reserved on every network. The documentation ranges count
/// as internet.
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

/// The subset of [`PRIVATE`] that no policy can make `public`, because it is never routed.
pub const NEVER_PUBLIC: [Net; 4] = [
    net(0, 0, 0, 8),
    net(127, 0, 0, 8),
    net(169, 254, 0, 16),
    net(224, 0, 0, 3),
];

/// The range of fake addresses that routers with a transparent proxy return for every DNS query.
pub const FAKE_IP_RANGE: Net = net(198, 18, 0, 15);

/// The ports for DNS, and for DNS over TLS or QUIC.
pub const RESOLVER_PORTS: [u16; 2] = [53, 853];

/// The ports on which the proxy checks the name of each connection.
pub const WEB_PORTS: [u16; 2] = [80, 443];

/// A container's level of internet access, from most to least restrictive.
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

    /// Returns whether the service answers the container's DNS queries and allows the resolved
    /// addresses.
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

/// The plan for one NIC.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NicPlan {
    pub index: u8,
    pub mac: Mac,
    /// The static address, or `None` if the NIC may use any address that a DHCP server assigns.
    pub address: Option<Ipv4Addr>,
    /// The NIC's subnet, if known.
    pub subnet: Option<Net>,
    /// The gateway, if known. Frames for the internet must be sent to its MAC address.
    pub gateway: Option<Ipv4Addr>,
    /// Whether the gateway is the router from the NIC's DHCP lease.
    #[serde(default)]
    pub gateway_is_leased: bool,
    /// The NIC's bridge and VLAN, such as `vmbr0` or `vmbr0.30`. `None` in records that 0.1.0
    /// wrote.
    pub segment: Option<String>,
}

impl NicPlan {
    /// Returns whether a DHCP lease that was learned under the `old` plan is still valid.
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

    /// Returns whether this NIC may send replies from the other NIC's address. It may not if that
    /// address could belong to a neighbour on this NIC's network.
    pub fn may_reply_for(&self, other: &Self) -> bool {
        let is_apart = self
            .subnet
            .zip(other.subnet)
            .is_some_and(|(this, other)| !this.overlaps(other));
        self.index != other.index && (is_apart || self.segment == other.segment)
    }

    /// Returns whether a gateway that was learned under the `old` plan is still valid. When a lease
    /// renewal names a different router, dhclient keeps its route through the old one, so both
    /// remain allowed.
    pub fn keeps_gateway_of(&self, old: &Self) -> bool {
        self.keeps_lease_of(old)
            && (self.gateway == old.gateway || (self.gateway_is_leased && old.gateway_is_leased))
    }
}

/// The network rules to enforce for one container.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NetworkPlan {
    pub vmid: Vmid,
    pub egress: Egress,
    /// Whether the service rejects denied connections immediately, instead of letting them time
    /// out.
    #[serde(default)]
    pub rejects: bool,
    /// The allowed domains, with presets expanded. Empty unless egress is filtered by name.
    #[serde(default)]
    pub domains: Vec<Domain>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub secrets: Vec<PlannedSecret>,
    /// The upstream resolvers that the service queries from the node on the container's behalf.
    #[serde(default)]
    pub forwarders: Vec<IpAddr>,
    /// The NICs that may pass traffic. All other NICs are blocked.
    pub nics: Vec<NicPlan>,
    /// Networks that count as local even though they are public address space or listed in
    /// `public`.
    pub local: Vec<Net>,
    /// Private ranges that count as internet.
    #[serde(default)]
    pub public: Vec<Net>,
    #[serde(rename = "doors")]
    pub allow: Vec<AllowEntry>,
    pub resolvers: Vec<Ipv4Addr>,
    /// Whether the DHCP server is also allowed as a resolver.
    pub dhcp_resolver: bool,
    pub inbound: Vec<Inbound>,
    /// The entries that expire. They are not in the other lists; see [`Self::at`].
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub temporary: Vec<TemporaryGrant>,
    /// The temporary `inbound` entries that were removed since the container started, whose
    /// connections must stay cut. Only a loaded plan has any; see [`Self::succeed`].
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ended_inbound: Vec<Inbound>,
    /// The node's addresses and gateways, which a DHCP reply must never assign to the container.
    pub never_leased: Vec<Ipv4Addr>,
    /// Whether the container is quarantined, in which case the plan has no NICs.
    #[serde(default)]
    pub quarantined: bool,
}

/// The reason why the first packet of an outgoing connection is allowed or denied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    Allowed(AllowEntry),
    Resolver,
    Internet,
    /// A public address, which is allowed only while an allowed name resolves to it.
    ByName,
    /// Only the proxy may connect to this port, and only to an allowed name.
    OnlyProxied,
    /// When egress is filtered by name, the service is the only allowed resolver.
    OtherResolver,
    NoInternet,
    Local(Net),
    /// Only the DHCP client's own messages may go to ports 67 and 68.
    DhcpPort,
    NotUnicast,
    NoNic,
}

impl Decision {
    pub fn is_allowed(self) -> bool {
        matches!(self, Self::Allowed(_) | Self::Resolver | Self::Internet)
    }
}

impl NetworkPlan {
    /// Returns a plan that blocks all traffic.
    pub fn block_all(vmid: Vmid) -> Self {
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
            temporary: Vec::new(),
            ended_inbound: Vec::new(),
            never_leased: Vec::new(),
            quarantined: false,
        }
    }

    /// Returns a plan that blocks all traffic but produces the same mark as this one.
    pub fn without_nics(&self) -> Self {
        Self {
            egress: self.egress,
            quarantined: self.quarantined,
            ..Self::block_all(self.vmid)
        }
    }

    /// Returns whether the service answers the container's DNS queries.
    pub fn uses_service_dns(&self) -> bool {
        self.egress.is_by_name() && !self.nics.is_empty()
    }

    /// Returns whether any of the `connected` NICs has a route out of the container's subnets.
    ///
    /// If no gateway is known, every NIC is assumed to have one.
    pub fn has_uplink(&self, connected: &BTreeSet<u8>) -> bool {
        let knows_gateway = self.nics.iter().any(|nic| nic.gateway.is_some());
        self.nics
            .iter()
            .any(|nic| connected.contains(&nic.index) && (nic.gateway.is_some() || !knows_gateway))
    }

    /// Returns whether the service may resolve this name for the container.
    pub fn allows_name(&self, name: &DnsName) -> bool {
        self.uses_service_dns()
            && (self.egress == Egress::Learn
                || self.domain_of(name).is_some()
                || self.has_secret_for(name))
    }

    pub fn secret_hosts(&self) -> impl Iterator<Item = &SecretHost> {
        self.secrets.iter().flat_map(|secret| &secret.hosts)
    }

    pub fn has_secret_for(&self, name: &DnsName) -> bool {
        self.secret_hosts().any(|host| host.name == *name)
    }

    /// Returns whether the container needs a proxy.
    pub fn is_proxied(&self) -> bool {
        !self.nics.is_empty() && (self.egress == Egress::Strict || !self.secrets.is_empty())
    }

    /// Returns the internet ports that the container can reach only through the proxy, by naming an
    /// allowed host.
    ///
    /// Without this check, the container could bypass the proxy and reach a secret's host through
    /// another allowed name with the same address.
    pub fn proxied_ports(&self) -> BTreeSet<u16> {
        if !self.is_proxied() || !self.egress.is_by_name() {
            return BTreeSet::new();
        }
        let public = self.secret_hosts().filter(|host| {
            host.address
                .is_none_or(|address| self.local_net_of(address).is_none())
        });
        WEB_PORTS
            .into_iter()
            .chain(public.map(|host| host.port))
            .collect()
    }

    /// Returns whether resolving this name allows its addresses on every port that the proxy does
    /// not check.
    pub fn opens_all_ports(&self, name: &DnsName) -> bool {
        self.opens_all_ports_with(&self.domains, name)
    }

    pub(super) fn opens_all_ports_with(&self, domains: &[Domain], name: &DnsName) -> bool {
        let is_listed = domains
            .iter()
            .any(|domain| domain.port().is_none() && domain.matches(name));
        let is_allowed =
            self.egress == Egress::Learn || (self.egress == Egress::Allowlist && is_listed);
        self.uses_service_dns() && is_allowed && !self.has_secret_for(name)
    }

    /// Returns the ports that resolving this name allows through entries such as `NAME:22`.
    pub fn ports_opened_by(&self, name: &DnsName) -> BTreeSet<u16> {
        self.ports_opened_with(&self.domains, name)
    }

    pub(super) fn ports_opened_with(&self, domains: &[Domain], name: &DnsName) -> BTreeSet<u16> {
        let named = domains
            .iter()
            .filter(|domain| domain.matches(name))
            .filter_map(Domain::port);
        &named.collect() - &self.proxied_ports()
    }

    /// Returns whether the proxy may forward a connection to this name without terminating TLS.
    pub fn allows_passthrough(&self, name: &DnsName, port: u16) -> bool {
        !self.has_secret_for(name) && self.allows_by_name(name, port)
    }

    /// Returns whether the container could reach a secret's host if it did not have the secret.
    pub fn allows_without_secret(&self, host: &SecretHost) -> bool {
        let Some(address) = host.address else {
            return self.egress == Egress::Internet || self.allows_by_name(&host.name, host.port);
        };
        let service = Service::Port(Protocol::Tcp, host.port);
        self.decide(address, service, &[]).is_allowed()
            || (self.local_net_of(address).is_none() && self.allows_by_name(&host.name, host.port))
    }

    fn allows_by_name(&self, name: &DnsName, port: u16) -> bool {
        let is_usual = self.egress != Egress::Strict || WEB_PORTS.contains(&port);
        let allows = |domain: &Domain| {
            domain.matches(name) && domain.port().map_or(is_usual, |allowed| allowed == port)
        };
        self.egress == Egress::Learn || self.domains.iter().any(allows)
    }

    pub fn domain_of(&self, name: &DnsName) -> Option<&Domain> {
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

    /// Returns the `allow` entries, followed by an entry for port 53 of each resolver.
    pub fn allowed_destinations(&self) -> impl Iterator<Item = AllowEntry> {
        self.allow.iter().copied().chain(
            self.resolvers
                .iter()
                .map(|&resolver| AllowEntry::dns(resolver.into())),
        )
    }

    /// Returns the network that a DHCP server must be in for this NIC to use it as a resolver.
    pub fn dhcp_resolver_net(&self, nic: &NicPlan) -> Option<Net> {
        (self.dhcp_resolver && nic.address.is_none()).then(|| nic.subnet.unwrap_or(Net::ALL))
    }

    /// Predicts how the kernel rules treat a new connection, given the DHCP servers that they have
    /// learned.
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
        let is_not_unicast = address.is_multicast()
            || address.is_broadcast()
            || subnets.map(Net::last).any(|last| last == address);
        if self.nics.is_empty() {
            Decision::NoNic
        } else if matches!(service, Service::Port(Protocol::Udp, 67 | 68)) {
            Decision::DhcpPort
        } else if is_not_unicast {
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
                _ if matches!(service, Service::Port(_, port) if self.proxied_ports().contains(&port)) => {
                    Decision::OnlyProxied
                }
                _ => Decision::ByName,
            }
        }
    }

    /// Returns the `inbound` entry that allows a peer to connect to the container, if any.
    pub fn decide_inbound(&self, peer: Ipv4Addr, service: Service) -> Option<Inbound> {
        self.inbound
            .iter()
            .copied()
            .find(|entry| !self.nics.is_empty() && entry.as_allow_entry().admits(peer, service))
    }

    pub fn admits_session(&self, session: InboundSession) -> bool {
        self.decide_inbound(
            *session.peer.ip(),
            Service::Port(Protocol::Tcp, session.own_port),
        )
        .is_some()
    }

    /// Summarizes the enforced rules in one line.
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
        if !self.temporary.is_empty() {
            let entries = self.temporary.iter().map(|grant| &grant.source);
            parts.push(format!("temporarily allowed: {}", join(entries)));
        }
        parts.join("; ")
    }
}

/// The snapshot to take, and the snapshots to delete.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct SnapshotPlan {
    pub take: Option<String>,
    pub prune: Vec<String>,
}
