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
use agentguard_sys::files::{self, FileLock};

use super::{counters, records};
use crate::node::netlink::nftables::Nftables;
use crate::node::netlink::set_key::SetKey;
use crate::node::paths::{RUN, run_file};

/// An announcement expires after this time, in case `verify` is killed.
const LIFETIME: Duration = Duration::from_secs(30);
const NAME: &str = "verifying";

/// An announcement of probes, which ends when this value is dropped.
pub struct ProbeAnnouncement {
    vmid: Vmid,
    _lock: FileLock,
}

impl ProbeAnnouncement {
    /// Starts an announcement for the `names` that will be looked up. Waits for any other `verify`
    /// of the container, because their counts would mix.
    pub fn begin(vmid: Vmid, names: &[DnsName]) -> Result<Self> {
        let lock = FileLock::take(
            &files::private_dir(RUN)?.join(format!("{vmid}.verify.lock")),
            LIFETIME,
        )?;
        let lock =
            lock.with_context(|| format!("another `agentguard verify {vmid}` is still running"))?;
        let until = clock::uptime() + LIFETIME.as_secs();
        files::replace(run_file(vmid, NAME), &serde_json::to_vec(&(names, until))?)?;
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
        let _ = files::remove(run_file(self.vmid, NAME));
    }
}

/// Returns true if `verify` has announced a lookup of this name.
pub fn is_probed(vmid: Vmid, name: &DnsName) -> bool {
    records::read::<(Vec<DnsName>, u64)>(run_file(vmid, NAME))
        .is_some_and(|(names, until)| names.contains(name) && clock::uptime() < until)
}
