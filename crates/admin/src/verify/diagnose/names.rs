//! Diagnoses faults in a guest's DNS resolution.

use std::net::{IpAddr, Ipv4Addr};

use agentguard_plan::command;
use agentguard_plan::model::facts::ipv4;
use agentguard_plan::model::finding::{Finding, Id, Severity};
use agentguard_plan::model::fix::Fix;
use agentguard_plan::model::name::DnsName;
use agentguard_plan::model::net::Net;
use agentguard_plan::model::plan::{Egress, FAKE_IP_RANGE, NetworkPlan};
use agentguard_plan::model::text::{join, join_commas};

use crate::guest_network::GuestNetwork;

/// The result of a DNS lookup.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resolution {
    Address(Ipv4Addr),
    NoAddress,
    /// The service replied that the name is not allowed.
    Denied,
    /// No reply, or only an error.
    Failed,
}

/// The facts needed to diagnose a guest's DNS resolution.
pub struct NameFacts<'a> {
    pub plan: &'a NetworkPlan,
    pub guest: &'a GuestNetwork,
    /// A name that the policy allows.
    pub name: &'a DnsName,
    pub resolution: Resolution,
    /// The resolvers to which the rules dropped a query.
    pub blocked: &'a [Ipv4Addr],
    /// The plan's forwarders and the node's resolvers that respond to queries from the node.
    pub responsive_resolvers: &'a [IpAddr],
    /// The policy's `public` list.
    pub public: &'a [Net],
}

impl NameFacts<'_> {
    fn local_answer(&self, address: Ipv4Addr) -> Option<Finding> {
        let name = self.name;
        let vmid = self.plan.vmid;
        self.plan.local_net_of(address)?;
        if self
            .plan
            .allow
            .iter()
            .any(|entry| entry.net.contains(address))
        {
            return None;
        }
        let message = format!("{name} resolves to {address}, which is blocked as local");
        Some(if FAKE_IP_RANGE.contains(address) {
            let public = join_commas(self.public.iter().chain([&FAKE_IP_RANGE]));
            Finding::refuse(Id::FakeAddresses, message)
                .because(format!(
                    "a router that proxies by name answers every name from {FAKE_IP_RANGE}"
                ))
                .key("public")
                .fix(command!["agentguard", "set", vmid, "--public", public])
        } else {
            Finding::refuse(Id::NameUnusable, message).fix(self.other_name())
        })
    }

    fn other_name(&self) -> Fix {
        Fix::run(
            "try a name on the internet",
            command!["agentguard", "verify", self.plan.vmid, "--name", "NAME"],
        )
    }

    fn blocked_resolvers(&self) -> Option<Finding> {
        if self.blocked.is_empty() || self.plan.egress != Egress::Internet {
            return None;
        }
        let severity = if self.resolution == Resolution::Failed {
            Severity::Refuse
        } else {
            Severity::Warn
        };
        let all = join_commas(self.plan.resolvers.iter().chain(self.blocked));
        let finding = Finding::new(
            severity,
            Id::ResolverBlocked,
            format!("the container's resolver {} is blocked", join(self.blocked)),
        );
        let because = "the guest uses this resolver, but the policy does not list it; allow it only if it is your DNS server";
        Some(finding.key("dns").because(because).fix(command![
            "agentguard",
            "set",
            self.plan.vmid,
            "--dns",
            all
        ]))
    }

    fn unresponsive_forwarders(&self) -> Option<Finding> {
        let forwarders = &self.plan.forwarders;
        if !self.plan.uses_service_dns()
            || forwarders
                .iter()
                .any(|forwarder| self.responsive_resolvers.contains(forwarder))
        {
            return None;
        }
        let message = match forwarders[..] {
            [] => "agentguard has no resolver to forward the guest's queries to".into(),
            _ => format!(
                "the node gets no answer from its resolver {}",
                join(forwarders)
            ),
        };
        let better = self.responsive_resolvers.iter().copied().find_map(ipv4);
        let better = better.map_or("RESOLVER".into(), |resolver| resolver.to_string());
        let finding = Finding::refuse(Id::ResolverSilent, message).because(format!(
            "with egress = \"{}\", the node resolves names for the guest",
            self.plan.egress
        ));
        Some(finding.key("dns").fix(command![
            "agentguard",
            "set",
            self.plan.vmid,
            "--dns",
            better
        ]))
    }

    fn unresponsive_resolvers(&self) -> Finding {
        let vmid = self.plan.vmid;
        let configured = &self.guest.resolvers;
        let mut message = format!(
            "the container's resolver {} gives no answer",
            join(configured)
        );
        if !self.guest.upstreams.is_empty() {
            message += &format!(" (it asks {})", join(&self.guest.upstreams));
        }
        let mut finding = Finding::refuse(Id::ResolverSilent, message).key("nameserver");
        if configured.iter().all(IpAddr::is_ipv6) {
            finding = finding.because("IPv6 is blocked");
        }
        let others = self
            .responsive_resolvers
            .iter()
            .filter(|other| !configured.contains(other) && !other.is_loopback());
        match others.copied().find_map(ipv4) {
            Some(better) => finding.fix(
                Fix::from(command!["pct", "set", vmid, "--nameserver", better])
                    .and(command!["pct", "reboot", vmid]),
            ),
            None => finding.fix(Fix::run(
                "repair the resolver, or use another one",
                command!["pct", "set", vmid, "--nameserver", "RESOLVER"],
            )),
        }
    }

    /// Returns the finding that explains the lookup's result, or None if DNS works.
    pub fn fault(&self) -> Option<Finding> {
        match self.resolution {
            Resolution::Address(address) => self
                .local_answer(address)
                .or_else(|| self.blocked_resolvers()),
            Resolution::NoAddress | Resolution::Denied => {
                let message = format!("the container's resolver has no address for {}", self.name);
                Some(Finding::refuse(Id::NameUnusable, message).fix(self.other_name()))
            }
            Resolution::Failed => {
                let cause = self
                    .blocked_resolvers()
                    .or_else(|| self.unresponsive_forwarders());
                Some(cause.unwrap_or_else(|| self.unresponsive_resolvers()))
            }
        }
    }
}
