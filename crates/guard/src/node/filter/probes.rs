//! Announces the probes of `verify` to the rules and the service, so that they are not logged as
//! the guest's traffic.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result};

use agentguard_plan::model::name::DnsName;
use agentguard_plan::model::net::Destination;
use agentguard_plan::render::nft::GuestSet;
use agentguard_pve::id::Vmid;
use agentguard_sys::clock;

use super::counters;
use crate::node::netlink::nftables::Nftables;
use crate::node::netlink::set_key::SetKey;
use crate::state::{Location, Lock, LockGuard};

/// An announcement expires after this time, in case `verify` is killed.
const LIFETIME: Duration = Duration::from_secs(30);

/// An announcement of probes, which ends when this value is dropped.
pub struct ProbeAnnouncement {
    vmid: Vmid,
    _lock: LockGuard,
}

impl ProbeAnnouncement {
    /// Starts an announcement for the `names` that will be looked up. Waits for any other `verify`
    /// of the container, because their counts would mix.
    pub fn begin(vmid: Vmid, names: &[DnsName]) -> Result<Self> {
        let lock = Lock::Verify(vmid).take(LIFETIME)?;
        let lock =
            lock.with_context(|| format!("another `agentguard verify {vmid}` is still running"))?;
        let until = clock::uptime() + LIFETIME.as_secs();
        Location::Probes(vmid).write(&(names, until))?;
        Ok(Self { vmid, _lock: lock })
    }

    /// Announces probe destinations. Call this before sending, and outside the container's network
    /// namespace.
    pub fn announce(&self, nftables: &mut Nftables, destinations: &[Destination]) -> Result<()> {
        // A transaction cannot delete a key twice.
        let keys: BTreeSet<_> = destinations.iter().map(|&to| SetKey::new(to)).collect();
        let keys: Vec<_> = keys.into_iter().collect();
        nftables.renew(&GuestSet::Probes.set(self.vmid), &keys, LIFETIME)
    }

    /// Returns the number of packets that the rules have dropped for each destination since it was
    /// announced.
    pub fn dropped(&self, nftables: &mut Nftables) -> Result<BTreeMap<Destination, u64>> {
        counters::packets_by_key(nftables, self.vmid, GuestSet::Probes)
    }
}

impl Drop for ProbeAnnouncement {
    fn drop(&mut self) {
        let _ = Nftables::open()
            .and_then(|mut nftables| nftables.flush(&GuestSet::Probes.set(self.vmid)));
        let _ = Location::Probes(self.vmid).remove();
    }
}

/// Returns true if `verify` has announced a lookup of this name.
pub fn is_probed(vmid: Vmid, name: &DnsName) -> bool {
    Location::Probes(vmid)
        .read_or_report::<(Vec<DnsName>, u64)>()
        .is_some_and(|(names, until)| names.contains(name) && clock::uptime() < until)
}
