//! Reads the counters and learned addresses in a container's nftables sets.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use anyhow::Result;

use agentguard_plan::model::denial_counts::Forgery;
use agentguard_plan::model::net::{Destination, InboundSession};
use agentguard_plan::model::plan::NetworkPlan;
use agentguard_plan::render::nft::{Dropped, GuestSet};
use agentguard_pve::id::Vmid;

use crate::node::netlink::nftables::{Element, Nftables};
use crate::node::netlink::set_key::KeyType;

/// Dropped packets by reason.
pub type DropCounts = BTreeMap<Dropped, u64>;

/// Returns the drop counts of every container that has had packets dropped.
pub fn drops(nftables: &mut Nftables) -> Result<BTreeMap<Vmid, DropCounts>> {
    let mut all: BTreeMap<Vmid, DropCounts> = BTreeMap::new();
    for reason in Dropped::ALL
        .into_iter()
        .filter(|reason| *reason != Dropped::Proof)
    {
        for element in nftables.elements(reason.set())? {
            if let Some(vmid) = Vmid::of_veth(&element.key.interface_name()) {
                *all.entry(vmid).or_default().entry(reason).or_default() += element.packets;
            }
        }
    }
    Ok(all)
}

/// Returns the number of denied packets for each destination that is still in the kernel's set.
pub fn denied_destinations(
    nftables: &mut Nftables,
    vmid: Vmid,
) -> Result<BTreeMap<Destination, u64>> {
    packets_by_key(nftables, vmid, GuestSet::DeniedDestinations)
}

/// Returns the keys of the elements, skipping any that are not of the type `K`.
fn keys<K: KeyType>(elements: Vec<Element>) -> impl Iterator<Item = K> {
    elements
        .into_iter()
        .filter_map(|element| element.key.decode())
}

/// Returns the packet count for each key in one of the container's sets.
pub fn packets_by_key<K: KeyType + Ord>(
    nftables: &mut Nftables,
    vmid: Vmid,
    set: GuestSet,
) -> Result<BTreeMap<K, u64>> {
    Ok(nftables
        .elements(&set.set(vmid))?
        .into_iter()
        .filter_map(|element| Some((element.key.decode()?, element.packets)))
        .collect())
}

/// Returns the sorted addresses in one of the container's sets.
pub fn addresses(nftables: &mut Nftables, vmid: Vmid, set: GuestSet) -> Result<Vec<Ipv4Addr>> {
    let sorted: BTreeSet<_> = keys(nftables.elements(&set.set(vmid))?).collect();
    Ok(sorted.into_iter().collect())
}

/// Returns the addresses in the lease or DHCP server sets of all NICs without a static address.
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

/// Returns the packet counts of forged frames, by their addresses.
pub fn forgeries(nftables: &mut Nftables, vmid: Vmid) -> Result<BTreeMap<Forgery, u64>> {
    packets_by_key(nftables, vmid, GuestSet::Forgeries)
}

/// Returns, for each IP protocol, the number of packets that found a set full. A count expires ten
/// minutes after its last packet.
pub fn set_overflows(nftables: &mut Nftables, vmid: Vmid) -> Result<BTreeMap<u8, u64>> {
    packets_by_key(nftables, vmid, GuestSet::Full)
}

/// Returns the open inbound TCP connections, most recently used first.
pub fn sessions(nftables: &mut Nftables, vmid: Vmid) -> Result<Vec<InboundSession>> {
    let mut elements = nftables.elements(&GuestSet::Peers.set(vmid))?;
    elements.sort_by_key(|element| Reverse(element.expires_in));
    Ok(keys(elements).collect())
}

/// Returns the addresses that are admitted only on certain ports, with each of those ports.
pub fn admitted_ports(
    nftables: &mut Nftables,
    plan: &NetworkPlan,
    time: i64,
) -> Result<Vec<(Ipv4Addr, u16)>> {
    let mut all = Vec::new();
    for [_, set, ..] in name_sets(plan, time) {
        all.extend(keys::<(Ipv4Addr, u16)>(
            nftables.elements(&set.set(plan.vmid))?,
        ));
    }
    Ok(all)
}

/// Returns the addresses that DNS lookups have opened on every port, for the names that are allowed
/// at `time`.
pub fn admitted(nftables: &mut Nftables, plan: &NetworkPlan, time: i64) -> Result<Vec<Ipv4Addr>> {
    let mut all = Vec::new();
    for [set, ..] in name_sets(plan, time) {
        all.extend(addresses(nftables, plan.vmid, set)?);
    }
    Ok(all)
}

/// Returns the sets of the permanent names, and of the temporary ones that apply at `time`.
fn name_sets(plan: &NetworkPlan, time: i64) -> impl Iterator<Item = [GuestSet; 4]> {
    let deadlines = plan.name_deadlines().into_iter();
    let remaining = deadlines.filter(move |until| time < *until).map(Some);
    remaining.chain([None]).map(GuestSet::for_names)
}
