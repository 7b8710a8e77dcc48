//! Answers the proxy's queries. The proxy is untrusted, and receives only what its container's
//! policy allows.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, SocketAddrV4, TcpStream};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Result, anyhow, bail, ensure};

use agentguard_dns::message::{TYPE_A, UpstreamReply};
use agentguard_guard::node::container::lxc::Init;
use agentguard_guard::node::filter::probes::is_probed;
use agentguard_guard::node::log::journal;
use agentguard_guard::node::proxmox::pmxcfs;
use agentguard_guard::node::proxmox::secrets::SecretStore;
use agentguard_guard::state::SECRETS_FILE;
use agentguard_plan::model::denial_counts::LOG_RATE;
use agentguard_plan::model::event::{Event, EventKind};
use agentguard_plan::model::facts::ipv4;
use agentguard_plan::model::name::DnsName;
use agentguard_plan::model::net::{Destination, Protocol};
use agentguard_plan::model::plan::NetworkPlan;
use agentguard_plan::model::secret::PlannedSecret;
use agentguard_plan::model::text::join;
use agentguard_plan::model::token_bucket::{Rate, TokenBucket};
use agentguard_proxy_protocol::{Grant, HostAccess, ProxyQuery, ProxyTarget, SupervisorAnswer};
use agentguard_sys::clock;

use super::destinations::{RouteDecision, RouteRefusal, decide_route, may_reach};
use super::{dial, relay};
use crate::dns::forwarders::Forwarders;

const MAX_ATTEMPTS: usize = 3;
const MAX_CACHED: usize = 1024;
/// The minimum time in seconds to cache an answer, so that a short TTL does not cause a lookup for
/// every connection.
const MIN_TTL: u64 = 5;
/// The rate limit for lookups. Lookups and some connections use the node's address, whose
/// reputation and ports all guests share.
const LOOKUP_RATE: Rate = Rate {
    cost: 100,
    burst: 300,
};
const CONNECTION_RATE: Rate = Rate {
    cost: 10,
    burst: 2000,
};
const REQUEST_RATE: Rate = Rate {
    cost: 10,
    burst: 2000,
};

/// The state of the container that an answer is based on.
pub struct ProxiedGuest {
    pub init: Init,
    pub plan: NetworkPlan,
    /// The NICs whose veths are up.
    pub connected: BTreeSet<u8>,
}

#[derive(Default)]
struct HandlerState {
    /// Cached addresses by name, each with its expiry time in seconds since boot.
    addresses: BTreeMap<DnsName, (Vec<Ipv4Addr>, u64)>,
    lookups: TokenBucket,
    connections: TokenBucket,
    requests: TokenBucket,
    log_lines: TokenBucket,
    refused: u64,
}

/// Everything that the grants for a request are computed from.
#[derive(PartialEq)]
struct GrantInputs {
    file: Option<Vec<u8>>,
    secrets: Vec<PlannedSecret>,
    host: DnsName,
    port: u16,
}

/// Handles the queries of one container's proxy.
#[derive(Default)]
pub struct QueryHandler {
    memory: Mutex<HandlerState>,
    forwarders: Forwarders,
    /// The most recently computed grants. The lock also serializes reads from pmxcfs, which the
    /// whole node shares.
    last_grants: Mutex<Option<(GrantInputs, Vec<Grant>)>>,
}

impl QueryHandler {
    fn memory(&self) -> MutexGuard<'_, HandlerState> {
        self.memory.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the number of connections refused since the last call.
    pub fn take_refused(&self) -> u64 {
        std::mem::take(&mut self.memory().refused)
    }

    fn resolve(&self, plan: &NetworkPlan, name: &DnsName) -> Result<Vec<Ipv4Addr>> {
        let now = clock::uptime();
        let mut memory = self.memory();
        if let Some((addresses, _)) = memory.addresses.get(name).filter(|(_, until)| *until > now) {
            return Ok(addresses.clone());
        }
        ensure!(
            memory.lookups.try_take(LOOKUP_RATE, clock::uptime_ms()),
            "the container causes too many lookups"
        );
        drop(memory);
        let found = match self.forwarders.resolve(plan, name, TYPE_A) {
            UpstreamReply::Found(found) if !found.addresses().is_empty() => found,
            UpstreamReply::Found(_) | UpstreamReply::NoSuchName => bail!("{name} has no address"),
            _ => bail!("no resolver answers the node for {name}"),
        };
        let mut memory = self.memory();
        if memory.addresses.len() >= MAX_CACHED {
            memory.addresses.clear();
        }
        memory.addresses.insert(
            name.clone(),
            (found.addresses(), now + MIN_TTL.max(found.ttl.into())),
        );
        Ok(found.addresses())
    }

    fn connect(
        &self,
        guest: &ProxiedGuest,
        decision: &RouteDecision,
        original: SocketAddrV4,
    ) -> Result<TcpStream> {
        let plan = &guest.plan;
        let port = original.port();
        ensure!(
            self.memory()
                .connections
                .try_take(CONNECTION_RATE, clock::uptime_ms()),
            "the container opens too many connections"
        );
        let mut addresses = match decision {
            RouteDecision::WithSecret(_, Some(address)) | RouteDecision::ToAddress(address) => {
                vec![*address]
            }
            RouteDecision::WithSecret(name, None) | RouteDecision::ToName(name) => {
                let (usable, local): (Vec<_>, Vec<_>) = self
                    .resolve(plan, name)?
                    .into_iter()
                    .partition(|address| may_reach(plan, *address, port));
                ensure!(
                    !usable.is_empty(),
                    "{name} has the local address {}, which the policy does not name",
                    join(local)
                );
                usable
            }
        };
        // Try the client's chosen address first, because a client that tries addresses in turn is
        // skipping those that are down.
        addresses.sort_by_key(|address| address != original.ip());
        let mut outcome = Err(anyhow!("the host has no address"));
        for address in addresses.into_iter().take(MAX_ATTEMPTS) {
            outcome = dial::connect(
                decision.origin(plan, port),
                guest.init,
                SocketAddrV4::new(address, port),
            );
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    fn log(
        &self,
        plan: &NetworkPlan,
        name: Option<&DnsName>,
        original: SocketAddrV4,
        refusal: RouteRefusal,
    ) {
        if name.is_some_and(|name| is_probed(plan.vmid, name)) {
            return;
        }
        let mut memory = self.memory();
        memory.refused += 1;
        if !memory.log_lines.try_take(LOG_RATE, clock::uptime_ms()) {
            return;
        }
        drop(memory);
        let to = Destination {
            address: *original.ip(),
            protocol: Protocol::Tcp.number(),
            port: original.port(),
        };
        let event = Event {
            destination: Some(to),
            name: name.map(ToString::to_string),
            count: Some(1),
            text: Some(format!("by the proxy: {}", refusal.reason)),
            allow: refusal.entry,
            ..Event::new(clock::now(), EventKind::Blocked)
        };
        let _ = journal::append(plan.vmid, &[event]);
    }

    /// Returns the secrets granted for a request. The file is read each time, so that a rotation or
    /// removal applies from the next request.
    fn grants(&self, plan: &NetworkPlan, name: &DnsName, port: u16) -> SupervisorAnswer {
        if !self
            .memory()
            .requests
            .try_take(REQUEST_RATE, clock::uptime_ms())
        {
            return SupervisorAnswer::Failed {
                why: "the container makes too many requests".into(),
                has_secret: true,
            };
        }
        let mut last = self
            .last_grants
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        let unreadable = || SupervisorAnswer::Failed {
            why: "the node cannot read the secrets".into(),
            has_secret: true,
        };
        let allows_anonymous = plan
            .secret_hosts()
            .find(|host| host.name == *name && host.port == port)
            .is_some_and(|host| plan.allows_without_secret(host));
        let answer = |grants| {
            SupervisorAnswer::Grants(HostAccess {
                grants,
                allows_anonymous,
            })
        };
        let Ok(file) = pmxcfs::read(SECRETS_FILE) else {
            return unreadable();
        };
        let inputs = GrantInputs {
            file,
            secrets: plan.secrets.clone(),
            host: name.clone(),
            port,
        };
        if let Some((_, grants)) = last
            .as_ref()
            .filter(|(last_inputs, _)| *last_inputs == inputs)
        {
            return answer(grants.clone());
        }
        let Ok(store) = SecretStore::parse(inputs.file.as_deref()) else {
            return unreadable();
        };
        // A secret whose hosts or CA have changed is withheld until the plan has been updated.
        let current = store.without_values();
        let unchanged = plan.secrets.iter().filter(|planned| {
            current.get(&planned.name).is_some_and(|stored| {
                stored.planned(&planned.name).hosts == planned.hosts && stored.ca == planned.ca
            })
        });
        let grants: Vec<_> = unchanged
            .flat_map(|secret| store.grants(&secret.name, name, port))
            .collect();
        *last = Some((inputs, grants.clone()));
        answer(grants)
    }

    pub fn answer(
        &self,
        guest: &ProxiedGuest,
        question: &ProxyQuery,
    ) -> (SupervisorAnswer, Option<TcpStream>) {
        let plan = &guest.plan;
        let target = match question {
            ProxyQuery::Connect(target)
            | ProxyQuery::Check(target)
            | ProxyQuery::Grants(target) => target,
            ProxyQuery::Relay(hosts) => {
                let allowed = |()| SupervisorAnswer::Allowed { has_secret: false };
                return (
                    relay::check(plan, hosts).map_or_else(SupervisorAnswer::Refused, allowed),
                    None,
                );
            }
        };
        let ProxyTarget {
            name,
            original,
            server,
        } = target;
        let name: Option<DnsName> = name.as_ref().and_then(|name| name.parse().ok());
        let with_path = |decision: RouteDecision| {
            decision
                .check_path(plan, &guest.connected, original.port())
                .map(|()| decision)
        };
        let decision = match decide_route(plan, name.as_ref(), *original).and_then(with_path) {
            Ok(decision) => decision,
            Err(refusal) => {
                let answer = SupervisorAnswer::Refused(refusal.reason.clone());
                if matches!(question, ProxyQuery::Connect(_)) {
                    self.log(plan, name.as_ref(), *original, refusal);
                }
                return (answer, None);
            }
        };
        let has_secret = matches!(decision, RouteDecision::WithSecret(..));
        let is_stale = server
            .and_then(ipv4)
            .is_some_and(|server| !decision.allows_server(plan, server, original.port()));
        match (question, &decision) {
            (ProxyQuery::Check(_) | ProxyQuery::Grants(_), _) if is_stale => (
                SupervisorAnswer::Refused(
                    "the policy no longer allows the address of this connection".into(),
                ),
                None,
            ),
            (ProxyQuery::Check(_) | ProxyQuery::Relay(_), _) => {
                (SupervisorAnswer::Allowed { has_secret }, None)
            }
            (ProxyQuery::Grants(_), RouteDecision::WithSecret(name, _)) => {
                (self.grants(plan, name, original.port()), None)
            }
            (ProxyQuery::Grants(_), _) => (SupervisorAnswer::Grants(HostAccess::default()), None),
            (ProxyQuery::Connect(_), _) => match self.connect(guest, &decision, *original) {
                Ok(socket) => (SupervisorAnswer::Allowed { has_secret }, Some(socket)),
                Err(error) => {
                    self.log(
                        plan,
                        name.as_ref(),
                        *original,
                        RouteRefusal {
                            reason: error.to_string(),
                            entry: None,
                        },
                    );
                    (
                        SupervisorAnswer::Failed {
                            why: error.to_string(),
                            has_secret,
                        },
                        None,
                    )
                }
            },
        }
    }
}
