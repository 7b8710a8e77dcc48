//! Answers the proxy's queries. The proxy is untrusted, and receives only what its container's
//! policy allows.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, SocketAddrV4, TcpStream};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Result, anyhow, bail, ensure};

use agentguard_dns::message::{ADDRESS, UpstreamReply};
use agentguard_guard::node::container::lxc::Init;
use agentguard_guard::node::filter::probes::is_probed;
use agentguard_guard::node::log::journal;
use agentguard_guard::node::proxmox::pmxcfs;
use agentguard_guard::node::proxmox::secrets::{self, Store};
use agentguard_plan::model::budget::{Budget, Rate};
use agentguard_plan::model::event::{Event, Kind};
use agentguard_plan::model::facts::ipv4;
use agentguard_plan::model::name::Name;
use agentguard_plan::model::net::{Destination, Protocol};
use agentguard_plan::model::plan::NetworkPlan;
use agentguard_plan::model::secret::PlannedSecret;
use agentguard_plan::model::tally::LINES;
use agentguard_plan::model::text::join;
use agentguard_proxy_protocol::{Answer, Grant, Question, Target};
use agentguard_sys::clock;

use super::destinations::{Refusal, Way, may_reach, way};
use super::{dial, relay};
use crate::dns::forwarders::Forwarders;

const MAX_ATTEMPTS: usize = 3;
const MAX_CACHED: usize = 1024;
/// The minimum time in seconds to cache an answer, so that a short TTL does not cause a lookup for
/// every connection.
const LEAST_TTL: u64 = 5;
/// The rate limit for lookups. Lookups and some connections use the node's address, whose
/// reputation and ports all guests share.
const LOOKUPS: Rate = Rate {
    cost: 100,
    burst: 300,
};
const CONNECTIONS: Rate = Rate {
    cost: 10,
    burst: 2000,
};
const REQUESTS: Rate = Rate {
    cost: 10,
    burst: 2000,
};

/// The state of the container that an answer is based on.
pub struct Guest {
    pub init: Init,
    pub plan: NetworkPlan,
    /// The NICs whose veths are up.
    pub connected: BTreeSet<u8>,
}

#[derive(Default)]
struct Memory {
    /// Cached addresses by name, each with its expiry time in seconds since boot.
    addresses: BTreeMap<Name, (Vec<Ipv4Addr>, u64)>,
    lookups: Budget,
    connections: Budget,
    requests: Budget,
    lines: Budget,
    refused: u64,
}

/// Everything that the grants for a request are computed from.
#[derive(PartialEq)]
struct GrantInputs {
    file: Option<Vec<u8>>,
    secrets: Vec<PlannedSecret>,
    host: Name,
    port: u16,
}

/// Handles the queries of one container's proxy.
#[derive(Default)]
pub struct Answerer {
    memory: Mutex<Memory>,
    forwarders: Forwarders,
    /// The most recently computed grants. The lock also serializes reads from pmxcfs, which the
    /// whole node shares.
    last_grants: Mutex<Option<(GrantInputs, Vec<Grant>)>>,
}

impl Answerer {
    fn memory(&self) -> MutexGuard<'_, Memory> {
        self.memory.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the number of connections refused since the last call.
    pub fn take_refused(&self) -> u64 {
        std::mem::take(&mut self.memory().refused)
    }

    fn resolve(&self, plan: &NetworkPlan, name: &Name) -> Result<Vec<Ipv4Addr>> {
        let now = clock::uptime();
        let mut memory = self.memory();
        if let Some((addresses, _)) = memory.addresses.get(name).filter(|(_, until)| *until > now) {
            return Ok(addresses.clone());
        }
        ensure!(
            memory.lookups.spend(LOOKUPS, clock::uptime_ms()),
            "the container causes too many lookups"
        );
        drop(memory);
        let found = match self.forwarders.resolve(plan, name, ADDRESS) {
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
            (found.addresses(), now + LEAST_TTL.max(found.ttl.into())),
        );
        Ok(found.addresses())
    }

    fn connect(&self, guest: &Guest, decision: &Way, original: SocketAddrV4) -> Result<TcpStream> {
        let plan = &guest.plan;
        let port = original.port();
        ensure!(
            self.memory()
                .connections
                .spend(CONNECTIONS, clock::uptime_ms()),
            "the container opens too many connections"
        );
        let mut addresses = match decision {
            Way::WithSecret(_, Some(address)) | Way::ToAddress(address) => vec![*address],
            Way::WithSecret(name, None) | Way::ToName(name) => {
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
        name: Option<&Name>,
        original: SocketAddrV4,
        refusal: Refusal,
    ) {
        if name.is_some_and(|name| is_probed(plan.vmid, name)) {
            return;
        }
        let mut memory = self.memory();
        memory.refused += 1;
        if !memory.lines.spend(LINES, clock::uptime_ms()) {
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
            text: Some(format!("by the proxy: {}", refusal.why)),
            allow: refusal.entry,
            ..Event::new(clock::now(), Kind::Blocked)
        };
        let _ = journal::append(plan.vmid, &[event]);
    }

    /// Returns the secrets granted for a request. The file is read each time, so that a rotation or
    /// removal applies from the next request.
    fn grants(&self, plan: &NetworkPlan, name: &Name, port: u16) -> Answer {
        if !self.memory().requests.spend(REQUESTS, clock::uptime_ms()) {
            return Answer::Failed {
                why: "the container makes too many requests".into(),
                has_secret: true,
            };
        }
        let mut last = self
            .last_grants
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        let unreadable = || Answer::Failed {
            why: "the node cannot read its secrets".into(),
            has_secret: true,
        };
        let Ok(file) = pmxcfs::read(secrets::FILE) else {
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
            return Answer::Grants(grants.clone());
        }
        let Ok(store) = Store::parse(inputs.file.as_deref()) else {
            return unreadable();
        };
        // A secret whose hosts have changed is withheld until the plan has been updated.
        let current = store.without_values();
        let unchanged = plan.secrets.iter().filter(|planned| {
            current
                .get(&planned.name)
                .is_some_and(|stored| stored.planned(&planned.name).hosts == planned.hosts)
        });
        let grants: Vec<_> = unchanged
            .flat_map(|secret| store.grants(&secret.name, name, port))
            .collect();
        *last = Some((inputs, grants.clone()));
        Answer::Grants(grants)
    }

    pub fn answer(&self, guest: &Guest, question: &Question) -> (Answer, Option<TcpStream>) {
        let plan = &guest.plan;
        let target = match question {
            Question::Connect(target) | Question::Check(target) | Question::Grants(target) => {
                target
            }
            Question::Relay(hosts) => {
                let allowed = |()| Answer::Allowed { has_secret: false };
                return (
                    relay::check(plan, hosts).map_or_else(Answer::Refused, allowed),
                    None,
                );
            }
        };
        let Target {
            name,
            original,
            server,
        } = target;
        let name: Option<Name> = name.as_ref().and_then(|name| name.parse().ok());
        let with_path = |decision: Way| {
            decision
                .check_path(plan, &guest.connected, original.port())
                .map(|()| decision)
        };
        let decision = match way(plan, name.as_ref(), *original).and_then(with_path) {
            Ok(decision) => decision,
            Err(refusal) => {
                let answer = Answer::Refused(refusal.why.clone());
                if matches!(question, Question::Connect(_)) {
                    self.log(plan, name.as_ref(), *original, refusal);
                }
                return (answer, None);
            }
        };
        let has_secret = matches!(decision, Way::WithSecret(..));
        let is_stale = server
            .and_then(ipv4)
            .is_some_and(|server| !decision.may_lead_to(plan, server, original.port()));
        match (question, &decision) {
            (Question::Check(_) | Question::Grants(_), _) if is_stale => (
                Answer::Refused(
                    "the policy no longer allows the address of this connection".into(),
                ),
                None,
            ),
            (Question::Check(_) | Question::Relay(_), _) => (Answer::Allowed { has_secret }, None),
            (Question::Grants(_), Way::WithSecret(name, _)) => {
                (self.grants(plan, name, original.port()), None)
            }
            (Question::Grants(_), _) => (Answer::Grants(Vec::new()), None),
            (Question::Connect(_), _) => match self.connect(guest, &decision, *original) {
                Ok(socket) => (Answer::Allowed { has_secret }, Some(socket)),
                Err(error) => {
                    self.log(
                        plan,
                        name.as_ref(),
                        *original,
                        Refusal {
                            why: error.to_string(),
                            entry: None,
                        },
                    );
                    (
                        Answer::Failed {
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
