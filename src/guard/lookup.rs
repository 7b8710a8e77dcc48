//! Answers one question of a container under egress by name: judge it, ask upstream, admit the addresses.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};

use crate::model::budget::{Budget, Rate};
use crate::model::dns::{Answer, Question, Said};
use crate::model::event::{Event, Kind};
use crate::model::memory::Admission;
use crate::model::name::Name;
use crate::model::plan::{Egress, NetworkPlan};
use crate::model::text::join;
use crate::node::netlink::nftables::{Family, Nftables};
use crate::node::state::{self, Tables};
use crate::node::{journal, memory, upstream};
use crate::pve::id::Vmid;
use crate::render::nft::Memory;

/// Seconds by which an admission outlasts its record, for clients that cache. It is renewed at half of this.
const GRACE: u64 = 60;
/// Each is a transaction, and every `nft` on the node starts over when one comes between.
const ADMISSIONS: Rate = Rate { cost: 50, burst: 600 };
/// Per container, at one time.
const MAX_ADMITTED: usize = 4096;
/// Per container and start.
const MAX_LEARNED: usize = 2048;

#[derive(Default)]
struct Guest {
    /// Until when, as the file of admissions has it.
    noted: BTreeMap<(Ipv4Addr, Name), u64>,
    learned: BTreeSet<Name>,
    budget: Budget,
}

struct Shared {
    /// Kept open, because closing one after a transaction waits for the kernel's clean-up.
    nftables: Nftables,
    guests: BTreeMap<Vmid, Guest>,
}

pub struct Lookups(Mutex<Shared>);

/// Why a question got no answer.
pub enum Unanswered {
    Denied,
    /// It causes more admissions than it may.
    Throttled,
    Failed(anyhow::Error),
}

impl Shared {
    /// The public ones that the kernel would not admit for as long as the record lives.
    fn lapsing(&mut self, plan: &NetworkPlan, addresses: &[Ipv4Addr], ttl: u64) -> Result<Vec<[u8; 4]>> {
        let (set, mut lapsing) = (Memory::Admitted.set(plan.vmid), BTreeSet::new());
        for key in
            addresses.iter().filter(|address| plan.local_net_of(**address).is_none()).map(Ipv4Addr::octets)
        {
            let element = self.nftables.element(Family::Bridge, &set, &key)?;
            lapsing.extend(element.is_none_or(|e| e.left.as_secs() < ttl + GRACE / 2).then_some(key));
        }
        Ok(Vec::from_iter(lapsing))
    }

    fn is_settled(
        &mut self,
        plan: &NetworkPlan,
        name: &Name,
        addresses: &[Ipv4Addr],
        ttl: u64,
    ) -> Result<bool> {
        let (noted, needed) =
            (&self.guests.entry(plan.vmid).or_default().noted, memory::now() + ttl + GRACE / 2);
        let is_noted =
            |address: &Ipv4Addr| noted.get(&(*address, name.clone())).is_some_and(|until| *until >= needed);
        Ok(addresses.iter().all(is_noted) && self.lapsing(plan, addresses, ttl)?.is_empty())
    }

    fn has_room(&mut self, vmid: Vmid, more: usize) -> bool {
        let (guest, now) = (self.guests.entry(vmid).or_default(), memory::now());
        guest.noted.retain(|_, until| *until > now);
        guest.noted.len() + more <= MAX_ADMITTED && guest.budget.spend(ADMISSIONS, memory::now_ms())
    }
}

impl Lookups {
    pub fn new() -> Result<Self> {
        Ok(Self(Mutex::new(Shared { nftables: Nftables::open()?, guests: BTreeMap::new() })))
    }

    fn shared(&self) -> MutexGuard<'_, Shared> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn forget(&self, vmid: Vmid) {
        self.shared().guests.remove(&vmid);
    }

    /// Local addresses are noted too, so that the log can name them, but never admitted.
    fn admit(&self, vmid: Vmid, name: &Name, addresses: &[Ipv4Addr], ttl: u64) -> Result<()> {
        let tables = Tables::within(Duration::from_secs(3))?;
        // Again, under the lock: the name may have been revoked while the resolver answered.
        let plan = state::applied(vmid).context("it has stopped")?.plan;
        ensure!(plan.allows_name(name), "{name} was revoked");
        let until = memory::now() + ttl + GRACE;
        let entries =
            Vec::from_iter(addresses.iter().map(|&address| Admission { address, name: name.clone(), until }));
        memory::note_admissions(&tables, vmid, &entries)?;
        let mut shared = self.shared();
        let lapsing = shared.lapsing(&plan, addresses, ttl)?;
        if !lapsing.is_empty() {
            shared.nftables.renew(&Memory::Admitted.set(vmid), &lapsing, Duration::from_secs(ttl + GRACE))?;
        }
        let noted = entries.into_iter().map(|entry| ((entry.address, entry.name), until));
        shared.guests.entry(vmid).or_default().noted.extend(noted);
        Ok(())
    }

    fn learn(&self, vmid: Vmid, name: &Name) {
        let known = {
            let mut shared = self.shared();
            let learned = &mut shared.guests.entry(vmid).or_default().learned;
            (learned.len() < MAX_LEARNED && learned.insert(name.clone())).then_some(learned.len())
        };
        if known.is_some() {
            let event = Event { name: Some(name.to_string()), ..Event::new(journal::now(), Kind::Learned) };
            let _ = journal::append(vmid, &[event]);
        }
        if known == Some(MAX_LEARNED) {
            journal::record(
                vmid,
                Kind::Flood,
                &format!("it used {MAX_LEARNED} names; no more are recorded until its next start"),
            );
        }
    }

    /// When this returns addresses, the kernel already admits them.
    pub fn answer(&self, vmid: Vmid, question: &Question) -> Result<Answer, Unanswered> {
        let plan = state::applied(vmid).ok_or(Unanswered::Denied)?.plan;
        let name = question.name.as_ref().filter(|name| plan.allows_name(name)).ok_or(Unanswered::Denied)?;
        if !question.is_forwarded() {
            return Ok(Answer::Records(Vec::new()));
        }
        let found = match upstream::resolve(&plan.forwarders, name, question.kind) {
            Said::Found(found) => found,
            Said::NoSuchName | Said::Denied => return Ok(Answer::NoSuchName),
            _ => {
                let resolvers = join(&plan.forwarders);
                return Err(Unanswered::Failed(anyhow!(
                    "no answer from its resolvers ({resolvers}); see `dns` in the policy"
                )));
            }
        };
        let (addresses, ttl) = (found.addresses(), found.ttl.into());
        if !self.shared().is_settled(&plan, name, &addresses, ttl).map_err(Unanswered::Failed)? {
            if !self.shared().has_room(vmid, addresses.len()) {
                return Err(Unanswered::Throttled);
            }
            self.admit(vmid, name, &addresses, ttl).map_err(Unanswered::Failed)?;
        }
        if plan.egress == Egress::Learn && !addresses.is_empty() {
            self.learn(vmid, name);
        }
        Ok(found.into_answer())
    }
}
