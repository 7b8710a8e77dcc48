//! The `verify` command. Tests the policy from inside a running container, using the guest's
//! network path but none of its code.

pub(crate) mod connect;
pub(crate) mod diagnose;
mod prober;
mod survey;
mod targets;
mod trust;

use std::net::{IpAddr, Ipv4Addr};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde::Serialize;

use agentguard_guard::gather;
use agentguard_guard::node::container::lxc::Init;
use agentguard_guard::node::filter::probes::ProbeAnnouncement;
use agentguard_guard::node::filter::{counters, inspect, records};
use agentguard_guard::node::log::journal;
use agentguard_guard::node::netlink::nftables::Nftables;
use agentguard_guard::node::netlink::route::Rtnetlink;
use agentguard_guard::node::proxy;
use agentguard_plan::command;
use agentguard_plan::judge::assess::{Assessment, service_down};
use agentguard_plan::judge::facts::{Container, Node};
use agentguard_plan::judge::identity::Identity;
use agentguard_plan::model::event::EventKind;
use agentguard_plan::model::facts::ipv4;
use agentguard_plan::model::finding::{Finding, Id, Severity};
use agentguard_plan::model::fix::Fix;
use agentguard_plan::model::name::DnsName;
use agentguard_plan::model::net::{Destination, Protocol};
use agentguard_plan::model::plan::NetworkPlan;
use agentguard_plan::model::secret::SecretHost;
use agentguard_plan::render::nft::GuestSet;
use agentguard_pve::id::Vmid;
use agentguard_sys::clock;
use agentguard_sys::files;

use crate::access;
use crate::explain::situation;
use crate::guest_network::{GuestNetwork, gather as guest};
use crate::host_firewall::{gather as forwarding, nat};
use diagnose::{LinkFacts, NameFacts, Resolution};
use prober::{DNS_TIMEOUT, Prober, dns_to, query_all};
use survey::{NameProbes, ProbeOutcome, Survey};

pub use survey::ProbeResult;
pub use targets::Targets;

/// How long after its start `verify` waits for a container to get a route.
const ROUTE_TIMEOUT: Duration = Duration::from_secs(15);

/// The result of `verify`.
#[derive(Serialize)]
pub struct VerifyReport<'a> {
    pub vmid: Vmid,
    pub passed: bool,
    #[serde(flatten)]
    pub verification: &'a Verification,
}

/// The probes of a container, and their diagnosis.
#[derive(Default, Serialize)]
pub struct Verification {
    pub probes: Vec<ProbeResult>,
    /// The causes of any failed probes.
    pub findings: Vec<Finding>,
}

impl Verification {
    pub fn report(&self, vmid: Vmid) -> VerifyReport<'_> {
        VerifyReport {
            vmid,
            passed: self.passed(),
            verification: self,
        }
    }

    pub fn passed(&self) -> bool {
        self.probes.iter().all(ProbeResult::passed) && !self.findings.iter().any(Finding::refuses)
    }
}

/// The results of one round of probes, and the facts needed to diagnose failures.
struct ProbeRun<'a> {
    node: &'a Node,
    container: &'a Container,
    plan: NetworkPlan,
    has_rules: bool,
    guest: GuestNetwork,
    leases: Vec<Ipv4Addr>,
    probes: Vec<ProbeResult>,
    lookup: Option<(DnsName, Resolution)>,
    blocked_resolvers: Vec<Ipv4Addr>,
    asked_for_lease: bool,
}

fn probe<'a>(
    node: &'a Node,
    container: &'a Container,
    init: Init,
    targets: &Targets,
) -> Result<ProbeRun<'a>> {
    let vmid = container.vmid;
    let mut nftables = Nftables::open()?;
    let (plan, has_rules) = match records::running(vmid) {
        Some(record) => (
            record.plan.clone(),
            inspect::is_active(&mut nftables, &record)?,
        ),
        None => (
            Assessment::of_network(node, container, &container.config.current).network,
            false,
        ),
    };
    let now = clock::now();
    let (stored_plan, plan) = (&plan, plan.at(now).into_owned());
    let listed = targets::listed_names(&plan, &targets.name);
    let mut names = [&listed[..], std::slice::from_ref(&targets.name)].concat();
    names.extend(targets::FOREIGN_NAME.parse());
    let prober = Prober::new(init, ProbeAnnouncement::begin(vmid, &names)?, has_rules);
    let guest = guest::network(vmid, init, targets.ping)?;
    let dhcp_servers = counters::learned(&mut nftables, &plan, GuestSet::DhcpServer)?;
    let leases = counters::learned(&mut nftables, &plan, GuestSet::Lease)?;
    let admitted = counters::admitted(&mut nftables, stored_plan, now)?;
    let hosts = targets::local_targets(node, &plan, targets, &dhcp_servers, &leases)?;
    let survey = Survey {
        prober: &prober,
        plan: &plan,
        guest: &guest,
        targets,
        dhcp_servers: &dhcp_servers,
        admitted: &admitted,
    };

    let tried_before = counters::denied_destinations(&mut nftables, vmid)?;
    let (probes, lookup) = thread::scope(|scope| {
        let ended = |_| anyhow!("a probe failed");
        let local = scope.spawn(|| survey.local(&hosts));
        let ping = scope.spawn(|| survey.ping());
        // With filtering by name, a lookup may allow the pinged address, so the lookups must wait
        // for the ping.
        let early = if plan.uses_service_dns() {
            None
        } else {
            Some(survey.names(&listed)?)
        };
        let mut probes = ping.join().map_err(ended)??;
        let NameProbes {
            probes: by_name,
            lookup,
        } = early.map_or_else(|| survey.names(&listed), Ok)?;
        probes.extend(by_name);
        probes.extend(local.join().map_err(ended)??);
        probes.push(survey.ipv6()?);
        anyhow::Ok((probes, lookup))
    })?;

    let tried = counters::denied_destinations(&mut nftables, vmid)?;
    let is_asked = |address: Ipv4Addr| {
        guest
            .resolvers
            .iter()
            .chain(&guest.upstreams)
            .any(|resolver| *resolver == address)
    };
    let mut dropped = prober.dropped()?;
    dropped.retain(|to, packets| *packets > 0 && is_asked(to.address));
    // For other kinds of stub resolver, the upstream servers can only be inferred from the packets
    // dropped during the probes.
    if guest.resolvers.iter().any(IpAddr::is_loopback) {
        dropped.extend(
            tried
                .iter()
                .filter(|(to, packets)| Some(*packets) > tried_before.get(to)),
        );
    }
    let is_blocked_resolver = |to: &Destination| {
        *to == dns_to(to.address)
            && !plan
                .decide(to.address, to.service(), &dhcp_servers)
                .is_allowed()
    };
    let blocked_resolvers = dropped
        .into_keys()
        .filter(is_blocked_resolver)
        .map(|to| to.address)
        .collect();
    let dhcp = Destination {
        address: Ipv4Addr::BROADCAST,
        protocol: Protocol::Udp.number(),
        port: 67,
    };
    let asked_for_lease = tried.contains_key(&dhcp);
    Ok(ProbeRun {
        node,
        container,
        plan,
        has_rules,
        guest,
        leases,
        probes,
        lookup,
        blocked_resolvers,
        asked_for_lease,
    })
}

impl ProbeRun<'_> {
    /// Returns a cause that makes further diagnosis pointless: a quarantine, missing rules or a
    /// failed proxy.
    fn not_confined(&self) -> Option<Finding> {
        let vmid = self.plan.vmid;
        if self.plan.quarantined {
            let finding = Finding::refuse(
                Id::Quarantined,
                "the container is quarantined, so it has no network",
            );
            return Some(finding.fix(command!["agentguard", "release", vmid]));
        }
        if self.has_rules {
            return proxy::fault(vmid).map(|finding| Finding {
                severity: Severity::Refuse,
                ..finding
            });
        }
        let finding = Finding::refuse(
            Id::Unconfined,
            "the container runs without agentguard's rules",
        );
        Some(finding.fix(command!["agentguard", "enable", vmid]))
    }

    fn name_fault(&self) -> Result<Option<Finding>> {
        let Some((name, resolution)) = &self.lookup else {
            return Ok(None);
        };
        let mut answer_node = Vec::new();
        if *resolution == Resolution::Failed {
            if let Some(finding) = service_down(self.node, &self.plan) {
                return Ok(Some(finding));
            }
            let resolvers = self
                .plan
                .forwarders
                .iter()
                .chain(&self.node.environment.resolvers);
            let resolvers: Vec<_> = resolvers.map(|&resolver| (resolver, DNS_TIMEOUT)).collect();
            let replies =
                query_all(&resolvers, name)?.filter(|(_, reply)| *reply != Resolution::Failed);
            answer_node.extend(replies.map(|(resolver, _)| resolver));
        }
        let facts = NameFacts {
            plan: &self.plan,
            guest: &self.guest,
            name,
            resolution: *resolution,
            blocked: &self.blocked_resolvers,
            responsive_resolvers: &answer_node,
            public: &Identity::of(self.container, &self.node.policy)
                .policy
                .public,
        };
        Ok(facts.fault())
    }

    /// Reports the Proxmox firewall rules that block destinations that should be reachable.
    fn shadowed(&self, lost: &[Destination]) -> Vec<Finding> {
        let Ok(situation) = situation(self.node, self.container, None) else {
            return Vec::new();
        };
        lost.iter()
            .filter_map(|&to| access::blocking_proxmox_rule(&situation, to))
            .collect()
    }

    fn causes(&self) -> Result<Vec<Finding>> {
        if let Some(finding) = self.not_confined() {
            return Ok(vec![finding]);
        }
        let vmid = self.plan.vmid;
        let failed: Vec<_> = self.probes.iter().filter(|probe| !probe.passed()).collect();
        if let Some(probe) = failed.iter().find(|probe| probe.found_untrusted_server) {
            let finding = Finding::refuse(
                Id::NameUnusable,
                format!("the container cannot use its secret for {}", probe.target),
            );
            let is_target =
                |host: &SecretHost| format!("{}:{}", host.name, host.port) == probe.target;
            let mut secrets = self.plan.secrets.iter();
            let secret = secrets.find(|secret| secret.hosts.iter().any(is_target));
            let name = secret.map_or("NAME".into(), |secret| secret.name.to_string());
            let mut fix = Fix::run(
                "with the server's CA, or its self-signed certificate, in FILE",
                command!["agentguard", "secret", "set", name, "--ca", "FILE"],
            );
            if secret.is_none_or(|secret| secret.ca.is_none()) {
                fix = fix.and(Fix::run_all(
                    "or put the CA into /usr/local/share/ca-certificates on the node, and run",
                    [
                        command!["update-ca-certificates"],
                        command!["systemctl", "restart", format!("agentguard-proxy@{vmid}")],
                    ],
                ));
            }
            return Ok(vec![finding.because(&probe.detail).fix(fix)]);
        }
        let unanswered = || {
            failed
                .iter()
                .filter(|probe| probe.expected == ProbeOutcome::Open)
        };
        let is_cut_off = unanswered().next().is_some();
        let link = LinkFacts {
            plan: &self.plan,
            section: &self.container.config.current,
            environment: &self.node.environment,
            guest: &self.guest,
            leases: &self.leases,
            requested_lease: self.asked_for_lease,
            service_is_up: self.node.service_is_up,
        };
        if let Some(finding) = link.in_guest(is_cut_off) {
            return Ok(vec![finding]);
        }

        let mut findings = Vec::new();
        let lost = unanswered().filter(|probe| probe.result == ProbeOutcome::Inconclusive);
        let mut lost: Vec<_> = lost.filter_map(|probe| probe.destination).collect();
        let is_answered = |probe: &ProbeResult| {
            probe.result == ProbeOutcome::Open
                && probe
                    .destination
                    .is_some_and(|to| self.plan.local_net_of(to.address).is_none())
        };
        let reaches_internet = self.probes.iter().any(is_answered);
        if !lost.is_empty() {
            findings = link.on_node(
                &forwarding::gather(),
                nat::needs_conntrack_zone().then(|| nat::zone_fix(None)),
            );
        }
        if !self.plan.uses_service_dns() && matches!(self.lookup, Some((_, Resolution::Failed))) {
            lost.extend(
                self.guest
                    .resolvers
                    .iter()
                    .copied()
                    .filter_map(ipv4)
                    .map(dns_to),
            );
        }
        if !lost.is_empty() {
            findings.extend(self.shadowed(&lost));
        }
        // Otherwise, the cause found above already explains why the resolver did not answer.
        if findings.is_empty() || !self.blocked_resolvers.is_empty() {
            findings.extend(self.name_fault()?);
        }

        if !failed.is_empty()
            && !findings
                .iter()
                .any(|finding| finding.refuses() || finding.id == Id::ServiceDown)
        {
            findings.push(self.unexplained(is_cut_off, reaches_internet));
        } else if failed.is_empty() && self.plan.egress.is_allowlist() && !reaches_internet {
            let message =
                "no allowed name that was tried has a public address, so no connection was tested";
            let fix = command!["agentguard", "verify", vmid, "--name", "NAME"];
            findings.push(Finding::warn(Id::NameUnusable, message).fix(fix));
        }
        Ok(findings)
    }

    fn unexplained(&self, is_cut_off: bool, reaches_internet: bool) -> Finding {
        let vmid = self.plan.vmid;
        if !is_cut_off {
            return Finding::refuse(
                Id::Unproven,
                "not every probe that should be blocked was seen to be dropped",
            )
            .because(
                "the target may be switched off, or another firewall may have dropped the probe first",
            )
            .fix(command!["agentguard", "check", vmid]);
        }
        if reaches_internet {
            return Finding::refuse(
                Id::Offline,
                "the container reaches the internet, but not every target answers",
            )
            .fix(Fix::run(
                "choose other targets",
                command![
                    "agentguard",
                    "verify",
                    vmid,
                    "--ping",
                    "ADDR",
                    "--name",
                    "NAME"
                ],
            ));
        }
        Finding::refuse(Id::Offline, "the container does not reach the internet")
            .because("its address and route are right, and no cause was found on the node")
            .fix("check its gateway, and the route from there to the internet")
    }
}

/// Probes a running container's network, and diagnoses any unexpected result.
pub fn verify(vmid: Vmid, targets: &Targets) -> Result<Verification> {
    let node = gather::node()?;
    let container = gather::container(vmid)?;
    let init = match records::running(vmid) {
        Some(record) => record.init,
        None => Init::find(vmid)?,
    };
    let init = init
        .with_context(|| format!("CT {vmid} is not running; start it with `pct start {vmid}`"))?;
    let has_network =
        !container.is_quarantined && container.config.current.numbered("net").next().is_some();
    if has_network && init.age() < ROUTE_TIMEOUT {
        let mut inside = init.in_network_namespace(Rtnetlink::open)?;
        files::poll(ROUTE_TIMEOUT.saturating_sub(init.age()), || {
            Ok(inside.route_to(targets.ping.into()))
        })?;
    }
    let run = probe(&node, &container, init, targets)?;
    let mut findings = run.causes()?;
    if run.not_confined().is_none() {
        findings.extend(trust::fault(vmid, init));
    }
    let verification = Verification {
        findings,
        probes: run.probes,
    };
    if container.is_guarded() {
        let verdict = if verification.passed() {
            "passed"
        } else {
            "failed"
        };
        journal::record(
            vmid,
            EventKind::Verify,
            &format!("`agentguard verify` {verdict}"),
        );
    }
    Ok(verification)
}
