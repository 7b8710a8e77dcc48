//! Tells the rules and the service what `verify` is about to try, so that it is not taken for the guest's doing.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;

use super::{counters, records};
use crate::model::name::Name;
use crate::model::net::Destination;
use crate::node::netlink::nftables::Nftables;
use crate::node::paths::run_file;
use crate::pve::id::Vmid;
use crate::render::nft::GuestSet;
use crate::sys::{clock, files};

/// An announcement ends by itself, in case `verify` is killed.
const LIFETIME: Duration = Duration::from_secs(15);
const NAME: &str = "verifying";

/// Announced probes. Dropping it ends the announcement.
pub struct Probes {
    vmid: Vmid,
}

impl Probes {
    /// `name` is the one that will be looked up.
    pub fn begin(vmid: Vmid, name: &Name) -> Result<Self> {
        let until = clock::uptime() + LIFETIME.as_secs();
        files::replace(run_file(vmid, NAME), &serde_json::to_vec(&(name, until))?)?;
        Ok(Self { vmid })
    }

    /// Call it before sending there, and outside the container's network namespace.
    pub fn announce(&self, nftables: &mut Nftables, destinations: &[Destination]) -> Result<()> {
        let keys: Vec<_> = destinations.iter().map(|&to| counters::key_of(to)).collect();
        nftables.renew(&GuestSet::Probes.set(self.vmid), &keys, LIFETIME)
    }

    /// How many packets agentguard's rules have dropped on the way to each, since it was announced.
    pub fn dropped(&self, nftables: &mut Nftables) -> Result<BTreeMap<Destination, u64>> {
        counters::by_destination(nftables, self.vmid, GuestSet::Probes)
    }
}

impl Drop for Probes {
    fn drop(&mut self) {
        let _ = Nftables::open().and_then(|mut nftables| nftables.flush(&GuestSet::Probes.set(self.vmid)));
        let _ = files::remove(run_file(self.vmid, NAME));
    }
}

/// Whether a lookup of this name is `verify`'s.
pub fn is_probed(vmid: Vmid, name: &Name) -> bool {
    records::read::<(Name, u64)>(run_file(vmid, NAME))
        .is_some_and(|(own, until)| own == *name && clock::uptime() < until)
}
