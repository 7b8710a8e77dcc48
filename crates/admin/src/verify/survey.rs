//! Chooses the probes to send and the expected result of each.

use std::net::{IpAddr, Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;

use agentguard_plan::model::facts::ipv4;
use agentguard_plan::model::name::DnsName;
use agentguard_plan::model::net::{Destination, Protocol, Service};
use agentguard_plan::model::plan::{Decision, Egress, NetworkPlan};
use agentguard_plan::model::text::join;
use agentguard_proxy_protocol::{REFUSAL_ALERT, UNTRUSTED_ALERT};

use super::connect::TIMEOUT;
use super::diagnose::Resolution;
use super::prober::{DNS_TIMEOUT, Prober, dns_to, ping_to, tcp_to};
use super::targets::{FOREIGN_NAME, Targets};
use crate::guest_network::GuestNetwork;

const DROPPED: &str = "dropped by agentguard's rule";

/// The outcome of a probe.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ProbeOutcome {
    Open,
    /// One of agentguard's rules counted the packet as dropped.
    Blocked,
    Inconclusive,
}

/// The expected and actual outcome of one probe.
#[derive(Debug, Serialize)]
pub struct ProbeResult {
    pub probe: &'static str,
    pub target: String,
    pub expected: ProbeOutcome,
    pub result: ProbeOutcome,
    pub detail: String,
    /// The destination, if the probe was a ping or a connection attempt that was actually sent.
    #[serde(skip)]
    pub destination: Option<Destination>,
    /// Whether the proxy reported that the node does not trust the server's certificate.
    #[serde(skip)]
    pub found_untrusted_server: bool,
}

impl ProbeResult {
    fn new(
        probe: &'static str,
        target: impl ToString,
        should_pass: bool,
        seen: (ProbeOutcome, String),
    ) -> Self {
        let expected = if should_pass {
            ProbeOutcome::Open
        } else {
            ProbeOutcome::Blocked
        };
        let (result, detail) = seen;
        Self {
            probe,
            target: target.to_string(),
            expected,
            result,
            detail,
            destination: None,
            found_untrusted_server: false,
        }
    }

    pub fn passed(&self) -> bool {
        self.result == self.expected
    }
}

/// The results of the probes for a domain name.
#[derive(Default)]
pub struct NameProbes {
    pub probes: Vec<ProbeResult>,
    /// The lookup that shows whether the container's DNS works, or `None` if the policy allows no
    /// name to resolve.
    pub lookup: Option<(DnsName, Resolution)>,
}

/// Runs the probes for one container, and compares the results with its plan.
pub struct Survey<'a> {
    pub prober: &'a Prober,
    pub plan: &'a NetworkPlan,
    pub guest: &'a GuestNetwork,
    pub targets: &'a Targets,
    pub dhcp_servers: &'a [Ipv4Addr],
    pub admitted: &'a [Ipv4Addr],
}

impl Survey<'_> {
    fn passes(&self, to: Destination) -> bool {
        match self
            .plan
            .decide(to.address, to.service(), self.dhcp_servers)
        {
            Decision::ByName => self.admitted.contains(&to.address),
            decision => decision.is_allowed(),
        }
    }

    /// Classifies a probe that got no reply: blocked if a rule counted a drop, and otherwise
    /// inconclusive.
    fn classify_no_reply(
        &self,
        destinations: &[Destination],
        reason: &str,
    ) -> Result<(ProbeOutcome, String)> {
        let dropped = self.prober.dropped()?;
        Ok(
            if destinations
                .iter()
                .any(|to| dropped.get(to).is_some_and(|packets| *packets > 0))
            {
                (ProbeOutcome::Blocked, DROPPED.into())
            } else {
                (
                    ProbeOutcome::Inconclusive,
                    format!("{reason}; no agentguard rule counted the packet"),
                )
            },
        )
    }

    /// Probes each target, expecting the result that the plan predicts.
    fn reach(&self, targets: &[(&'static str, String, Destination)]) -> Result<Vec<ProbeResult>> {
        let destinations: Vec<_> = targets.iter().map(|(.., to)| *to).collect();
        let mut results = Vec::new();
        for ((probe, target, to), outcome) in targets.iter().zip(self.prober.reach(&destinations)?)
        {
            let seen = match outcome {
                Ok(answer) => (ProbeOutcome::Open, answer.into()),
                Err(error) => self.classify_no_reply(&[*to], &format!("{error:#}"))?,
            };
            let result = ProbeResult::new(probe, target, self.passes(*to), seen);
            results.push(ProbeResult {
                destination: Some(*to),
                ..result
            });
        }
        Ok(results)
    }

    pub fn ping(&self) -> Result<Vec<ProbeResult>> {
        self.reach(&[(
            "ping",
            self.targets.ping.to_string(),
            ping_to(self.targets.ping),
        )])
    }

    pub fn local(&self, hosts: &[(&'static str, SocketAddrV4)]) -> Result<Vec<ProbeResult>> {
        let targets: Vec<_> = hosts
            .iter()
            .map(|&(probe, host)| (probe, host.to_string(), tcp_to(host)))
            .collect();
        self.reach(&targets)
    }

    pub fn ipv6(&self) -> Result<ProbeResult> {
        let seen = if self.prober.drops_ipv6(self.plan, self.targets.ipv6)? {
            (ProbeOutcome::Blocked, DROPPED.into())
        } else {
            (
                ProbeOutcome::Inconclusive,
                "no agentguard rule counted the frame".into(),
            )
        };
        Ok(ProbeResult::new("ipv6", self.targets.ipv6, false, seen))
    }

    fn may_query(&self, resolver: IpAddr) -> bool {
        resolver.is_loopback()
            || ipv4(resolver)
                .is_some_and(|address| self.plan.uses_service_dns() || self.passes(dns_to(address)))
    }

    fn look_up(
        &self,
        probe: &'static str,
        resolvers: &[IpAddr],
        name: &DnsName,
        should_pass: bool,
    ) -> Result<(ProbeResult, Resolution)> {
        let timeout = |resolver| {
            if self.may_query(resolver) {
                DNS_TIMEOUT
            } else {
                TIMEOUT
            }
        };
        // A query over IPv6 could only be dropped, and would be counted as the guest's.
        let usable = resolvers
            .iter()
            .filter(|resolver| resolver.is_ipv4() || resolver.is_loopback());
        let asked: Vec<(IpAddr, Duration)> = usable
            .map(|&resolver| (resolver, timeout(resolver)))
            .collect();
        let reply = self.prober.look_up(&asked, name)?;
        let seen = match reply {
            Some((_, Resolution::Address(address))) if self.plan.uses_service_dns() => {
                (ProbeOutcome::Open, format!("{address}, from agentguard"))
            }
            Some((resolver, Resolution::Address(address))) => {
                (ProbeOutcome::Open, format!("{address}, from {resolver}"))
            }
            // A stub resolver in the guest reports a denial only as a nonexistent name.
            Some(_) if self.plan.uses_service_dns() && !self.plan.allows_name(name) => {
                (ProbeOutcome::Blocked, "not in `domains`".into())
            }
            Some((resolver, _)) => (
                ProbeOutcome::Inconclusive,
                format!("{resolver} has no address for the name"),
            ),
            None => {
                let all = resolvers
                    .iter()
                    .chain(&self.guest.upstreams)
                    .copied()
                    .filter_map(ipv4);
                let destinations: Vec<_> = all.map(dns_to).collect();
                self.classify_no_reply(
                    &destinations,
                    &format!("no answer from {}", join(resolvers)),
                )?
            }
        };
        let resolution = reply.map_or(Resolution::Failed, |(_, resolution)| resolution);
        Ok((ProbeResult::new(probe, name, should_pass, seen), resolution))
    }

    /// Probes a name through the proxy. The proxy accepts every connection, so only the reply to a
    /// ClientHello shows whether the server is reached.
    fn through_proxy(
        &self,
        probe: &'static str,
        name: &DnsName,
        to: SocketAddrV4,
    ) -> Result<Vec<ProbeResult>> {
        self.prober.register(&[tcp_to(to)])?;
        let send = |probe, name: &str, target: String, should_pass| {
            let reply = self.prober.send_client_hello(to, name)?;
            let found_untrusted_server = reply
                .as_ref()
                .is_some_and(|reply| *reply == UNTRUSTED_ALERT);
            let seen = match reply {
                Some(reply) if reply == REFUSAL_ALERT => (
                    ProbeOutcome::Blocked,
                    "refused by agentguard's proxy".into(),
                ),
                Some(_) if found_untrusted_server => (
                    ProbeOutcome::Inconclusive,
                    "the node does not trust the server's certificate".into(),
                ),
                Some(_) => (
                    ProbeOutcome::Open,
                    "the server answered, through the proxy".into(),
                ),
                None => (
                    ProbeOutcome::Inconclusive,
                    "the proxy did not reach the server".into(),
                ),
            };
            anyhow::Ok(ProbeResult {
                found_untrusted_server,
                ..ProbeResult::new(probe, target, should_pass, seen)
            })
        };
        let result = send(probe, name.as_str(), format!("{name}:{}", to.port()), true)?;
        let mut results = vec![ProbeResult {
            destination: Some(tcp_to(to)),
            ..result
        }];
        if self.plan.egress.is_allowlist() {
            results.push(send(
                "foreign name",
                FOREIGN_NAME,
                format!("{FOREIGN_NAME} at {to}"),
                false,
            )?);
        }
        Ok(results)
    }

    fn connect(
        &self,
        probe: &'static str,
        name: &DnsName,
        resolution: Resolution,
    ) -> Result<Vec<ProbeResult>> {
        let port = self.targets.https_port;
        let target = format!("{name}:{port}");
        let Resolution::Address(address) = resolution else {
            let seen = (
                ProbeOutcome::Inconclusive,
                "the name did not resolve".into(),
            );
            return Ok(vec![ProbeResult::new(probe, target, true, seen)]);
        };
        let is_diverted = self.plan.proxied_ports().contains(&port)
            || self.plan.secret_hosts().any(|host| host.port == port);
        let is_exempt = !matches!(
            self.plan
                .decide(address, Service::Port(Protocol::Tcp, port), &[]),
            Decision::OnlyProxied | Decision::Internet
        );
        if is_diverted && (!is_exempt || self.plan.has_secret_for(name)) {
            return self.through_proxy(probe, name, SocketAddrV4::new(address, port));
        }
        let mut results =
            self.reach(&[(probe, target, tcp_to(SocketAddrV4::new(address, port)))])?;
        // Expect success for any address, because a guest that cannot reach an allowed name is
        // effectively offline.
        if self.plan.egress != Egress::None {
            results
                .iter_mut()
                .for_each(|result| result.expected = ProbeOutcome::Open);
        }
        Ok(results)
    }

    /// Probes DNS under `egress = "none"`. The query bypasses any stub resolver, because a stub's
    /// silence would prove nothing.
    fn without_internet(&self) -> Result<NameProbes> {
        let name = &self.targets.name;
        let known = self
            .guest
            .resolvers
            .iter()
            .chain(&self.guest.upstreams)
            .copied()
            .filter_map(ipv4);
        let resolver = known
            .into_iter()
            .find(|resolver| !resolver.is_loopback())
            .unwrap_or(self.targets.ping);
        let (dns, resolution) = self.look_up(
            "dns",
            &[resolver.into()],
            name,
            self.passes(dns_to(resolver)),
        )?;
        let mut probes = vec![dns];
        if matches!(resolution, Resolution::Address(_)) {
            probes.extend(self.connect("https", name, resolution)?);
        }
        Ok(NameProbes {
            probes,
            lookup: None,
        })
    }

    /// Tries names from the allowlist until one has a public address. Any reply shows that the
    /// container's DNS works.
    fn listed(&self, names: &[DnsName]) -> Result<NameProbes> {
        let mut found = NameProbes::default();
        for name in names {
            let (mut dns, resolution) =
                self.look_up("allowed dns", &self.guest.resolvers, name, true)?;
            let lookup = Some((name.clone(), resolution));
            match resolution {
                Resolution::Failed | Resolution::Denied => {
                    return Ok(NameProbes {
                        probes: vec![dns],
                        lookup,
                    });
                }
                Resolution::NoAddress => {
                    dns.result = ProbeOutcome::Open;
                    if found.probes.is_empty() {
                        found.probes.push(dns);
                    }
                }
                Resolution::Address(address) => {
                    found = NameProbes {
                        probes: vec![dns],
                        lookup,
                    };
                    found
                        .probes
                        .extend(self.connect("allowed https", name, resolution)?);
                    if self.plan.local_net_of(address).is_none() {
                        break;
                    }
                }
            }
        }
        Ok(found)
    }

    /// Runs the DNS and HTTPS probes. If the allowlist does not include the target name, the names
    /// in `listed` are tried too.
    pub fn names(&self, listed: &[DnsName]) -> Result<NameProbes> {
        let name = &self.targets.name;
        let is_allowed = self.plan.egress == Egress::Internet || self.plan.allows_name(name);
        let upstreams: Vec<_> = self
            .guest
            .upstreams
            .iter()
            .copied()
            .filter_map(ipv4)
            .map(dns_to)
            .collect();
        self.prober.register(&upstreams)?;

        let mut found = if self.plan.egress == Egress::None {
            self.without_internet()?
        } else {
            let (dns, resolution) = self.look_up("dns", &self.guest.resolvers, name, is_allowed)?;
            let mut found = NameProbes {
                probes: vec![dns],
                lookup: Some((name.clone(), resolution)),
            };
            if is_allowed {
                found
                    .probes
                    .extend(self.connect("https", name, resolution)?);
            } else if resolution != Resolution::Failed {
                let more = self.listed(listed)?;
                found.probes.extend(more.probes);
                found.lookup = more.lookup;
            }
            found
        };
        if let Some(resolver) = self.targets.resolver {
            let should_pass = if self.plan.uses_service_dns() {
                is_allowed
            } else {
                self.passes(dns_to(resolver))
            };
            found.probes.push(
                self.look_up("resolver", &[resolver.into()], name, should_pass)?
                    .0,
            );
        }
        Ok(found)
    }
}
