//! Tracks which of a container's resolvers respond to the node, so that lookups do not wait for
//! unresponsive ones.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use agentguard_dns::message::{ResolvedRecords, UpstreamReply};
use agentguard_dns::{reachability, upstream};
use agentguard_guard::node::filter::records;
use agentguard_guard::node::log::journal;
use agentguard_plan::model::event::EventKind;
use agentguard_plan::model::name::DnsName;
use agentguard_plan::model::plan::NetworkPlan;
use agentguard_sys::{clock, run};

/// The time in milliseconds after which a lookup tries no further resolver.
const TIMEOUT_MS: u64 = 5000;
const MAX_ALIASES: usize = 4;
/// Seconds between health checks of a resolver that is not known to respond.
const CHECK_INTERVAL: u64 = 5;
/// Seconds between log lines about the same resolver.
const LOG_INTERVAL: u64 = 600;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum ForwarderState {
    #[default]
    Unknown,
    Responsive,
    /// Set only by the service's own health check, because a container could query a name that no
    /// resolver answers in time.
    Unresponsive,
}

#[derive(Default)]
struct Health {
    state: ForwarderState,
    next_check: u64,
    next_log: u64,
}

/// The health of one container's upstream resolvers.
#[derive(Clone, Default)]
pub struct Forwarders(Arc<Mutex<BTreeMap<IpAddr, Health>>>);

impl Forwarders {
    fn all(&self) -> MutexGuard<'_, BTreeMap<IpAddr, Health>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn check_health(&self, plan: &NetworkPlan, resolver: IpAddr) {
        let answers = upstream::is_responsive(resolver);
        let mut all = self.all();
        let health = all.entry(resolver).or_default();
        if answers || health.state == ForwarderState::Responsive {
            health.state = ForwarderState::Responsive;
            return;
        }
        health.state = ForwarderState::Unresponsive;
        if clock::uptime() < health.next_log {
            return;
        }
        health.next_log = clock::uptime() + LOG_INTERVAL;
        drop(all);
        if let Some(finding) = reachability::unreachable_among(plan, &[resolver]) {
            // The health check takes seconds, during which the policy may have changed.
            if records::readable(plan.vmid)
                .is_none_or(|record| record.plan.forwarders != plan.forwarders)
            {
                return;
            }
            let fix = finding.fix.unwrap_or_default();
            let text = format!(
                "{}; to fix: {}",
                finding.message,
                fix.steps
                    .first()
                    .map(ToString::to_string)
                    .unwrap_or_default()
            );
            journal::record(plan.vmid, EventKind::Resolver, &text);
        }
    }

    fn start_health_checks(&self, plan: &NetworkPlan) {
        let now = clock::uptime();
        let mut all = self.all();
        all.retain(|resolver, _| plan.forwarders.contains(resolver));
        for &resolver in &plan.forwarders {
            let health = all.entry(resolver).or_default();
            if health.state != ForwarderState::Responsive && now >= health.next_check {
                health.next_check = now + CHECK_INTERVAL;
                let forwarders = self.clone();
                let plan = plan.clone();
                let _ = run::background(move || forwarders.check_health(&plan, resolver));
            }
        }
    }

    fn is_unresponsive(&self, resolver: IpAddr) -> bool {
        self.all()
            .get(&resolver)
            .is_some_and(|health| health.state == ForwarderState::Unresponsive)
    }

    fn query(
        &self,
        plan: &NetworkPlan,
        resolver: IpAddr,
        name: &DnsName,
        kind: u16,
    ) -> Option<UpstreamReply> {
        let reply = upstream::query(resolver, name, kind, upstream::QUERY_TIMEOUT);
        let mut all = self.all();
        let health = all.entry(resolver).or_default();
        match reply {
            None | Some(UpstreamReply::Refused) => {
                if health.state == ForwarderState::Responsive {
                    *health = Health {
                        next_log: health.next_log,
                        ..Health::default()
                    };
                }
                drop(all);
                self.start_health_checks(plan);
                None
            }
            Some(reply) => {
                health.state = ForwarderState::Responsive;
                Some(reply).filter(|reply| !matches!(reply, UpstreamReply::Failed))
            }
        }
    }

    /// Queries the resolvers in the plan's order. Unresponsive resolvers are skipped unless all of
    /// them are unresponsive.
    fn query_in_order(
        &self,
        plan: &NetworkPlan,
        name: &DnsName,
        kind: u16,
        deadline: u64,
    ) -> Option<UpstreamReply> {
        let all_are_silent = plan
            .forwarders
            .iter()
            .all(|&resolver| self.is_unresponsive(resolver));
        let in_time = plan
            .forwarders
            .iter()
            .take_while(|_| clock::uptime_ms() < deadline);
        let mut usable =
            in_time.filter(|&&resolver| all_are_silent || !self.is_unresponsive(resolver));
        usable.find_map(|&resolver| self.query(plan, resolver, name, kind))
    }

    /// Resolves `name`, following any CNAME whose target the reply does not resolve.
    pub fn resolve(&self, plan: &NetworkPlan, name: &DnsName, kind: u16) -> UpstreamReply {
        self.start_health_checks(plan);
        let deadline = clock::uptime_ms() + TIMEOUT_MS;
        let mut name = name.clone();
        for _ in 0..MAX_ALIASES {
            match self.query_in_order(plan, &name, kind, deadline) {
                Some(UpstreamReply::Alias(target)) => name = target,
                reply => return reply.unwrap_or(UpstreamReply::Failed),
            }
        }
        UpstreamReply::Found(ResolvedRecords::default())
    }
}
