//! Answers a DNS query from a container with name-based egress: checks the policy, queries upstream
//! and admits the addresses by adding them to the container's nftables sets.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};

use agentguard_dns::message::{DnsAnswer, DnsQuestion, ResolvedRecords, TYPE_A, UpstreamReply};
use agentguard_dns::resolv_conf;
use agentguard_dns::search::{self, SearchConfig};
use agentguard_guard::node::container::veths;
use agentguard_guard::node::filter::learned;
use agentguard_guard::node::filter::probes::is_probed;
use agentguard_guard::node::filter::records::RulesetLock;
use agentguard_guard::node::log::journal;
use agentguard_guard::node::netlink::nftables::Nftables;
use agentguard_guard::node::netlink::set_key::SetKey;
use agentguard_plan::model::event::{Event, EventKind};
use agentguard_plan::model::learned::LearnedAddress;
use agentguard_plan::model::name::DnsName;
use agentguard_plan::model::plan::{Egress, NetworkPlan};
use agentguard_plan::model::temporary::Admission;
use agentguard_plan::model::text::join;
use agentguard_plan::model::token_bucket::{Rate, TokenBucket};
use agentguard_plan::render::nft::GuestSet;
use agentguard_pve::id::Vmid;
use agentguard_sys::clock;

use super::admitted::{Admitted, MAX_ADMITTED};
use super::forwarders::Forwarders;
use super::plan_cache::PlanCache;

/// Seconds by which an admission outlasts the record's TTL, for clients that cache. An admission is
/// renewed when less than half of this margin is left.
const GRACE: u64 = 60;
/// The rate limit for upstream lookups. They come from the node's address, so a resolver that
/// throttles it would affect every guest.
const UPSTREAM_RATE: Rate = Rate {
    cost: 100,
    burst: 300,
};
/// Once half of the upstream budget is spent, cached answers are served until their TTL expires.
const CACHE_BYPASS_RATE: Rate = Rate {
    burst: UPSTREAM_RATE.burst / 2,
    ..UPSTREAM_RATE
};
/// The TTL for an address that is stored with a secret.
const STORED_TTL: u32 = 5;
const MAX_CACHED: usize = 256;
/// The rate limit for log lines reporting that the address limit was reached.
const LIMIT_LOG_RATE: Rate = Rate {
    cost: 600_000,
    burst: 1,
};
/// The maximum number of learned names per container and start.
const MAX_LEARNED: usize = 2048;

#[derive(Default)]
struct LookupState {
    admitted: Admitted,
    limit_log_budget: TokenBucket,
    forwarders: Forwarders,
    /// The container's name resolution settings, loaded on first use.
    search_config: Option<Arc<SearchConfig>>,
    /// The names already logged in learn mode, each with whether it had records.
    learned: BTreeSet<(DnsName, bool)>,
    /// Replies by name and record type, each with the time of its lookup.
    cache: BTreeMap<(DnsName, u16), (UpstreamReply, u64)>,
    budget: TokenBucket,
}

struct SharedLookupState {
    /// Kept open, because closing a netlink socket after a transaction blocks until the kernel has
    /// cleaned up.
    nftables: Nftables,
    guests: BTreeMap<Vmid, LookupState>,
}

type KeysBySet = BTreeMap<GuestSet, BTreeSet<SetKey>>;

/// Handles DNS lookups for all containers.
pub struct Lookups {
    shared: Mutex<SharedLookupState>,
    plans: PlanCache,
}

/// The reason why a query was not answered.
pub enum LookupError {
    Denied,
    /// The container exceeded its lookup rate limit.
    Throttled,
    /// The container reached its limit of admitted addresses. This has already been logged.
    AddressLimit,
    /// The container's NIC is disconnected.
    Disconnected,
    Failed(anyhow::Error),
}

/// Returns whether the plan allows the name, permanently or by an entry that has not expired.
fn allows_now(plan: &NetworkPlan, name: &DnsName) -> bool {
    plan.allows_name(name) || plan.at(clock::now()).allows_name(name)
}

impl SharedLookupState {
    /// Returns, for each set, the keys that are missing from the kernel or would expire before the
    /// record does.
    fn expiring_keys(
        &mut self,
        plan: &NetworkPlan,
        name: &DnsName,
        addresses: &[Ipv4Addr],
        ttl: u64,
    ) -> Result<KeysBySet> {
        let admissions = plan.admissions_of(name);
        let mut expiring = KeysBySet::new();
        for address in addresses
            .iter()
            .filter(|address| plan.local_net_of(**address).is_none())
        {
            for &Admission { until, port } in &admissions {
                let [whole, on_ports, ..] = GuestSet::for_names(until);
                let (set, key) = match port {
                    None => (whole, SetKey::new(*address)),
                    Some(port) => (on_ports, SetKey::new((*address, port))),
                };
                let element = self.nftables.filter_element(&set.set(plan.vmid), &key)?;
                if element.is_none_or(|element| element.expires_in.as_secs() < ttl + GRACE / 2) {
                    expiring.entry(set).or_default().insert(key);
                }
            }
        }
        Ok(expiring)
    }

    fn is_already_admitted(
        &mut self,
        plan: &NetworkPlan,
        name: &DnsName,
        addresses: &[Ipv4Addr],
        ttl: u64,
    ) -> Result<bool> {
        let admitted = &self.guests.entry(plan.vmid).or_default().admitted;
        let needed = clock::uptime() + ttl + GRACE / 2;
        let are_recorded = addresses
            .iter()
            .all(|&address| admitted.is_recorded(address, name, needed));
        Ok(are_recorded && self.expiring_keys(plan, name, addresses, ttl)?.is_empty())
    }
}

impl Lookups {
    pub fn new() -> Result<Self> {
        let shared = SharedLookupState {
            nftables: Nftables::open()?,
            guests: BTreeMap::new(),
        };
        Ok(Self {
            shared: Mutex::new(shared),
            plans: PlanCache::default(),
        })
    }

    fn shared(&self) -> MutexGuard<'_, SharedLookupState> {
        self.shared.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn forget(&self, vmid: Vmid) {
        self.shared().guests.remove(&vmid);
        self.plans.forget(vmid);
    }

    pub fn search_config(&self, vmid: Vmid) -> Arc<SearchConfig> {
        if let Some(naming) = self
            .shared()
            .guests
            .get(&vmid)
            .and_then(|guest| guest.search_config.clone())
        {
            return naming;
        }
        let naming = Arc::new(resolv_conf::search_config(vmid));
        self.shared()
            .guests
            .entry(vmid)
            .or_default()
            .search_config
            .get_or_insert(naming)
            .clone()
    }

    /// Returns the name under which to log a denied lookup. Returns `None` for routine lookups,
    /// probes by `verify`, and intermediate lookups for an allowed name.
    pub fn name_to_log(&self, vmid: Vmid, name: &DnsName) -> Option<DnsName> {
        let naming = self.search_config(vmid);
        let host = search::host_of_srv_query(name).unwrap_or_else(|| name.clone());
        if naming.is_routine(&host) {
            return None;
        }
        let plan = self.plans.current(vmid);
        for intended in naming.original(&host).iter().chain([&host]) {
            let is_allowed =
                intended != name && plan.as_ref().is_some_and(|plan| allows_now(plan, intended));
            if is_allowed || is_probed(vmid, intended) {
                return None;
            }
        }
        Some(host)
    }

    fn reserve(
        &self,
        plan: &NetworkPlan,
        name: &DnsName,
        addresses: &[Ipv4Addr],
        ttl: u64,
    ) -> Result<(), LookupError> {
        let public = addresses
            .iter()
            .copied()
            .filter(|&address| plan.local_net_of(address).is_none())
            .collect();
        let now = clock::uptime();
        let mut shared = self.shared();
        let guest = shared.guests.entry(plan.vmid).or_default();
        if guest.admitted.reserve(&public, now + ttl + GRACE, now) {
            return Ok(());
        }
        let is_due = guest
            .limit_log_budget
            .try_take(LIMIT_LOG_RATE, clock::uptime_ms());
        drop(shared);
        if is_due {
            let text = format!(
                "the lookup of {name} failed: at most {MAX_ADMITTED} addresses are allowed at a time; \
                 names with new addresses fail until older ones expire"
            );
            journal::record(plan.vmid, EventKind::Flood, &text);
        }
        Err(LookupError::AddressLimit)
    }

    /// Adds the addresses to the container's nftables sets. Local addresses are recorded so that
    /// the log can name them, but are never admitted.
    fn admit(&self, vmid: Vmid, name: &DnsName, addresses: &[Ipv4Addr], ttl: u64) -> Result<()> {
        let ruleset = RulesetLock::within(Duration::from_secs(3))?;
        // Check again under the lock, because the name may have been revoked during the upstream
        // query.
        let plan = self
            .plans
            .current(vmid)
            .context("the container has stopped")?;
        ensure!(allows_now(&plan, name), "{name} was revoked");
        let until = clock::uptime() + ttl + GRACE;
        let entries: Vec<_> = addresses
            .iter()
            .map(|&address| LearnedAddress {
                address,
                name: name.clone(),
                until,
            })
            .collect();
        learned::append_admissions(&ruleset, vmid, &entries)?;
        let mut shared = self.shared();
        for (set, keys) in shared.expiring_keys(&plan, name, addresses, ttl)? {
            let keys: Vec<_> = keys.into_iter().collect();
            shared
                .nftables
                .renew(&set.set(vmid), &keys, Duration::from_secs(ttl + GRACE))?;
        }
        shared
            .guests
            .entry(vmid)
            .or_default()
            .admitted
            .record(entries);
        Ok(())
    }

    fn look_up(
        &self,
        plan: &NetworkPlan,
        name: &DnsName,
        kind: u16,
    ) -> Result<UpstreamReply, LookupError> {
        let key = (name.clone(), kind);
        let now = clock::uptime_ms();
        let forwarders = {
            let mut shared = self.shared();
            let guest = shared.guests.entry(plan.vmid).or_default();
            let earlier = guest
                .cache
                .get(&key)
                .and_then(|(reply, then)| reply.aged(now.saturating_sub(*then) / 1000));
            if !guest.budget.try_take(
                if earlier.is_some() {
                    CACHE_BYPASS_RATE
                } else {
                    UPSTREAM_RATE
                },
                now,
            ) {
                return earlier.ok_or(LookupError::Throttled);
            }
            guest.forwarders.clone()
        };
        let reply = forwarders.resolve(plan, name, kind);
        let mut shared = self.shared();
        let cache = &mut shared.guests.entry(plan.vmid).or_default().cache;
        if cache.len() >= MAX_CACHED {
            cache.clear();
        }
        // Only A records are cached, because other types can be large.
        if kind == TYPE_A {
            cache.insert(key, (reply.clone(), now));
        }
        Ok(reply)
    }

    /// Logs a name in learn mode. A name without records is not a candidate for `domains`, but is
    /// logged because the query left the node.
    fn learn(&self, vmid: Vmid, name: &DnsName, reply: &UpstreamReply) {
        let has_records = matches!(reply, UpstreamReply::Found(found) if !found.is_empty());
        let naming = self.search_config(vmid);
        let original = naming.original(name);
        if original
            .iter()
            .chain([name])
            .any(|intended| is_probed(vmid, intended))
        {
            return;
        }
        let is_reverse = search::is_reverse(name);
        if !has_records && !is_reverse && naming.is_routine(name) {
            return;
        }
        let new_count = {
            let mut shared = self.shared();
            let learned = &mut shared.guests.entry(vmid).or_default().learned;
            let is_variant = !has_records
                && original.is_some_and(|original| learned.contains(&(original, false)));
            (!is_variant
                && learned.len() < MAX_LEARNED
                && learned.insert((name.clone(), has_records)))
            .then_some(learned.len())
        };
        if new_count.is_some() {
            // `domains` lists only names whose event has no text.
            let text = if is_reverse {
                Some("reverse lookup".into())
            } else if matches!(reply, UpstreamReply::Failed) {
                Some("the lookup failed".into())
            } else {
                (!has_records).then(|| "no records".into())
            };
            let event = Event {
                name: Some(name.to_string()),
                text,
                ..Event::new(clock::now(), EventKind::Learned)
            };
            let _ = journal::append(vmid, &[event]);
        }
        if new_count == Some(MAX_LEARNED) {
            journal::record(
                vmid,
                EventKind::Flood,
                &format!(
                    "the container has looked up {MAX_LEARNED} names; no more are recorded until its next start"
                ),
            );
        }
    }

    /// Returns whether to hide a mirror's SRV record, so that apt uses the mirror's own address.
    ///
    /// apt would connect to the record's target, which the policy may not allow, and send the
    /// mirror's name as `Host`, which `learn` would never have recorded. A mirror without an
    /// address keeps its record, because apt has no other way to reach it.
    fn withholds_srv(
        &self,
        plan: &NetworkPlan,
        question: &DnsQuestion,
    ) -> Result<bool, LookupError> {
        let Some(mirror) = question.apt_mirror().filter(|name| allows_now(plan, name)) else {
            return Ok(false);
        };
        let address_query = DnsQuestion {
            name: Some(mirror),
            kind: TYPE_A,
        };
        let answer = self.answer(plan.vmid, &address_query)?;
        Ok(matches!(answer, DnsAnswer::Records { data, .. } if !data.is_empty()))
    }

    /// Answers a query. Any addresses returned are already admitted in the kernel.
    pub fn answer(&self, vmid: Vmid, question: &DnsQuestion) -> Result<DnsAnswer, LookupError> {
        let plan = self.plans.current(vmid).ok_or(LookupError::Denied)?;
        let name = question
            .name
            .as_ref()
            .filter(|name| allows_now(&plan, name))
            .ok_or(LookupError::Denied)?;
        // The node performs the lookup, so it would succeed even though the container's own packets
        // cannot leave.
        if !plan.has_uplink(&veths::connected(&plan).map_err(LookupError::Failed)?) {
            return Err(LookupError::Disconnected);
        }
        if !question.is_forwarded() || self.withholds_srv(&plan, question)? {
            return Ok(DnsAnswer::EMPTY);
        }
        let stored = plan
            .secret_hosts()
            .filter(|host| host.name == *name)
            .find_map(|host| host.address);
        let reply = match stored.filter(|_| question.kind == TYPE_A) {
            Some(address) => UpstreamReply::Found(ResolvedRecords::address(address, STORED_TTL)),
            None => self.look_up(&plan, name, question.kind)?,
        };
        if plan.egress == Egress::Learn {
            self.learn(vmid, name, &reply);
        }
        let found = match reply {
            UpstreamReply::Found(found) => found,
            UpstreamReply::NoSuchName | UpstreamReply::Denied => return Ok(DnsAnswer::NoSuchName),
            _ => {
                let resolvers = join(&plan.forwarders);
                return Err(LookupError::Failed(anyhow!(
                    "no answer from its resolvers ({resolvers})"
                )));
            }
        };
        let addresses = found.addresses();
        let ttl = found.ttl.into();
        if !self
            .shared()
            .is_already_admitted(&plan, name, &addresses, ttl)
            .map_err(LookupError::Failed)?
        {
            self.reserve(&plan, name, &addresses, ttl)?;
            self.admit(vmid, name, &addresses, ttl)
                .map_err(LookupError::Failed)?;
        }

        Ok(found.into_answer())
    }
}
