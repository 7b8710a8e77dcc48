//! What a container's rules have counted and learned.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use anyhow::Result;

use crate::model::net::Destination;
use crate::model::plan::NetworkPlan;
use crate::node::netlink::nftables::{Element, Nftables};
use crate::node::netlink::text;
use crate::pve::id::Vmid;
use crate::render::nft::{Dropped, GuestSet};

/// Dropped packets by reason.
pub type Drops = BTreeMap<Dropped, u64>;

/// For each container that has had any dropped.
pub fn drops(nftables: &mut Nftables) -> Result<BTreeMap<Vmid, Drops>> {
    let mut all: BTreeMap<Vmid, Drops> = BTreeMap::new();
    for why in Dropped::ALL.into_iter().filter(|why| *why != Dropped::Proof) {
        for element in nftables.elements(why.set())? {
            if let Some(vmid) = Vmid::of_veth(&text(&element.key)) {
                *all.entry(vmid).or_default().entry(why).or_default() += element.packets;
            }
        }
    }
    Ok(all)
}

/// The packets denied to each destination that the kernel still remembers.
pub fn tried(nftables: &mut Nftables, vmid: Vmid) -> Result<BTreeMap<Destination, u64>> {
    by_destination(nftables, vmid, GuestSet::Tried)
}

/// Each part of a key is padded to four bytes.
pub fn key_of(to: Destination) -> Vec<u8> {
    [&to.address.octets()[..], &[to.protocol, 0, 0, 0], &to.port.to_be_bytes(), &[0, 0]].concat()
}

pub fn by_destination(
    nftables: &mut Nftables,
    vmid: Vmid,
    set: GuestSet,
) -> Result<BTreeMap<Destination, u64>> {
    let entry = |element: Element| match element.key[..] {
        [a, b, c, d, protocol, _, _, _, high, low, _, _] => Some((
            Destination { address: [a, b, c, d].into(), protocol, port: u16::from_be_bytes([high, low]) },
            element.packets,
        )),
        _ => None,
    };
    Ok(nftables.elements(&set.set(vmid))?.into_iter().filter_map(entry).collect())
}

/// The addresses in one of the container's sets, sorted.
pub fn addresses(nftables: &mut Nftables, vmid: Vmid, set: GuestSet) -> Result<Vec<Ipv4Addr>> {
    let keys = nftables.elements(&set.set(vmid))?.into_iter().filter_map(|e| <[u8; 4]>::try_from(e.key).ok());
    let sorted: BTreeSet<_> = keys.map(Ipv4Addr::from).collect();
    Ok(sorted.into_iter().collect())
}

/// The addresses in a set of leases or DHCP servers, over all NICs.
pub fn learned(
    nftables: &mut Nftables,
    plan: &NetworkPlan,
    set: fn(u8) -> GuestSet,
) -> Result<Vec<Ipv4Addr>> {
    let mut all = Vec::new();
    for nic in plan.nics.iter().filter(|nic| nic.address.is_none()) {
        all.extend(addresses(nftables, plan.vmid, set(nic.index))?);
    }
    Ok(all)
}
