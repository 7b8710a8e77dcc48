//! Tracks which of a container's resolvers respond to the node, so that lookups do not wait for
//! unresponsive ones.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use agentguard_dns::message::{Found, UpstreamReply};
use agentguard_dns::{reachability, upstream};
use agentguard_guard::node::filter::records;
use agentguard_guard::node::log::journal;
use agentguard_plan::model::event::Kind;
use agentguard_plan::model::name::Name;
use agentguard_plan::model::plan::NetworkPlan;
use agentguard_sys::{clock, run};

/// The time in milliseconds after which a lookup tries no further resolver.
const PATIENCE: u64 = 5000;
const MAX_ALIASES: usize = 4;
/// Seconds between health checks of a resolver that is not known to respond.
const TEST_AFTER: u64 = 5;
/// Seconds between log lines about the same resolver.
const LOG_AFTER: u64 = 600;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Unknown,
    Answers,
    /// Set only by the service's own health check, because a container could query a name that no
    /// resolver answers in time.
    Silent,
}

#[derive(Default)]
struct Health {
    state: State,
    next_test: u64,
    next_line: u64,
}

/// The health of one container's upstream resolvers.
#[derive(Clone, Default)]
pub struct Forwarders(Arc<Mutex<BTreeMap<IpAddr, Health>>>);

impl Forwarders {
    fn all(&self) -> MutexGuard<'_, BTreeMap<IpAddr, Health>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn test(&self, plan: &NetworkPlan, resolver: IpAddr) {
        let answers = upstream::answers(resolver);
        let mut all = self.all();
        let health = all.entry(resolver).or_default();
        if answers || health.state == State::Answers {
            health.state = State::Answers;
            return;
        }
        health.state = State::Silent;
        if clock::uptime() < health.next_line {
            return;
        }
        health.next_line = clock::uptime() + LOG_AFTER;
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
                fix.lines().next().unwrap_or_default()
            );
            journal::record(plan.vmid, Kind::Resolver, &text);
        }
    }

    fn start_tests(&self, plan: &NetworkPlan) {
        let now = clock::uptime();
        let mut all = self.all();
        all.retain(|resolver, _| plan.forwarders.contains(resolver));
        for &resolver in &plan.forwarders {
            let health = all.entry(resolver).or_default();
            if health.state != State::Answers && now >= health.next_test {
                health.next_test = now + TEST_AFTER;
                let forwarders = self.clone();
                let plan = plan.clone();
                let _ = run::background(move || forwarders.test(&plan, resolver));
            }
        }
    }

    fn is_silent(&self, resolver: IpAddr) -> bool {
        self.all()
            .get(&resolver)
            .is_some_and(|health| health.state == State::Silent)
    }

    fn ask(
        &self,
        plan: &NetworkPlan,
        resolver: IpAddr,
        name: &Name,
        kind: u16,
    ) -> Option<UpstreamReply> {
        let reply = upstream::ask(resolver, name, kind, upstream::TURN);
        let mut all = self.all();
        let health = all.entry(resolver).or_default();
        match reply {
            None | Some(UpstreamReply::Refused) => {
                if health.state == State::Answers {
                    *health = Health {
                        next_line: health.next_line,
                        ..Health::default()
                    };
                }
                drop(all);
                self.start_tests(plan);
                None
            }
            Some(reply) => {
                health.state = State::Answers;
                Some(reply).filter(|reply| !matches!(reply, UpstreamReply::Failed))
            }
        }
    }

    /// Queries the resolvers in the plan's order. Unresponsive resolvers are skipped unless all of
    /// them are unresponsive.
    fn ask_in_turn(
        &self,
        plan: &NetworkPlan,
        name: &Name,
        kind: u16,
        deadline: u64,
    ) -> Option<UpstreamReply> {
        let all_are_silent = plan
            .forwarders
            .iter()
            .all(|&resolver| self.is_silent(resolver));
        let in_time = plan
            .forwarders
            .iter()
            .take_while(|_| clock::uptime_ms() < deadline);
        let mut usable = in_time.filter(|&&resolver| all_are_silent || !self.is_silent(resolver));
        usable.find_map(|&resolver| self.ask(plan, resolver, name, kind))
    }

    /// Resolves `name`, following any CNAME whose target the reply does not resolve.
    pub fn resolve(&self, plan: &NetworkPlan, name: &Name, kind: u16) -> UpstreamReply {
        self.start_tests(plan);
        let deadline = clock::uptime_ms() + PATIENCE;
        let mut name = name.clone();
        for _ in 0..MAX_ALIASES {
            match self.ask_in_turn(plan, &name, kind, deadline) {
                Some(UpstreamReply::Alias(target)) => name = target,
                reply => return reply.unwrap_or(UpstreamReply::Failed),
            }
        }
        UpstreamReply::Found(Found::default())
    }
}
