//! Tells the rules and the service what `verify` is about to try, so that it is not taken for the guest's doing.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result};

use agentguard_plan::model::name::Name;
use agentguard_plan::model::net::Destination;
use agentguard_plan::render::nft::GuestSet;
use agentguard_pve::id::Vmid;
use agentguard_sys::clock;
use agentguard_sys::files::{self, Lock};

use super::{counters, records};
use crate::node::netlink::nftables::Nftables;
use crate::node::paths::{RUN, run_file};

/// An announcement ends by itself, in case `verify` is killed.
const LIFETIME: Duration = Duration::from_secs(30);
const NAME: &str = "verifying";

/// Announced probes. Dropping it ends the announcement.
pub struct Probes {
    vmid: Vmid,
    _lock: Lock,
}

impl Probes {
    /// `names` are those that will be looked up. Waits for another `verify` of the container, whose counts it would mix up.
    pub fn begin(vmid: Vmid, names: &[Name]) -> Result<Self> {
        let lock = Lock::take(
            &files::private_dir(RUN)?.join(format!("{vmid}.verify.lock")),
            LIFETIME,
        )?;
        let lock =
            lock.with_context(|| format!("another `agentguard verify {vmid}` is still running"))?;
        let until = clock::uptime() + LIFETIME.as_secs();
        files::replace(run_file(vmid, NAME), &serde_json::to_vec(&(names, until))?)?;
        Ok(Self { vmid, _lock: lock })
    }

    /// Call it before sending there, and outside the container's network namespace.
    pub fn announce(&self, nftables: &mut Nftables, destinations: &[Destination]) -> Result<()> {
        // A transaction cannot delete a key twice.
        let keys: BTreeSet<_> = destinations
            .iter()
            .map(|&to| counters::key_of(to))
            .collect();
        let keys: Vec<_> = keys.into_iter().collect();
        nftables.renew(&GuestSet::Probes.set(self.vmid), &keys, LIFETIME)
    }

    /// How many packets agentguard's rules have dropped on the way to each, since it was announced.
    pub fn dropped(&self, nftables: &mut Nftables) -> Result<BTreeMap<Destination, u64>> {
        counters::by_destination(nftables, self.vmid, GuestSet::Probes)
    }
}

impl Drop for Probes {
    fn drop(&mut self) {
        let _ = Nftables::open()
            .and_then(|mut nftables| nftables.flush(&GuestSet::Probes.set(self.vmid)));
        let _ = files::remove(run_file(self.vmid, NAME));
    }
}

/// Whether a lookup of this name is `verify`'s.
pub fn is_probed(vmid: Vmid, name: &Name) -> bool {
    records::read::<(Vec<Name>, u64)>(run_file(vmid, NAME))
        .is_some_and(|(own, until)| own.contains(name) && clock::uptime() < until)
}
