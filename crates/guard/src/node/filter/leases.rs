//! Stores each container's current DHCP replies under `/run`, and keeps its lease sets up to date.

use std::net::Ipv4Addr;

use anyhow::Result;

use agentguard_plan::model::lease::{DhcpReply, Lease};
use agentguard_plan::model::plan::{NetworkPlan, NicPlan};
use agentguard_plan::render::nft::{GuestSet, MAX_LEASES, MAX_SERVERS};
use agentguard_pve::id::Vmid;

use super::counters;
use super::records::RulesetLock;
use crate::node::netlink::nftables::Nftables;
use crate::node::netlink::set_key::SetKey;
use crate::state::Location;

pub fn of(vmid: Vmid) -> Vec<Lease> {
    Location::Leases(vmid).read_or_report().unwrap_or_default()
}

fn belongs_to(nic: &NicPlan, lease: &Lease) -> bool {
    nic.segment
        .as_ref()
        .is_some_and(|segment| lease.is_for(nic.mac, segment))
}

pub fn of_nic(vmid: Vmid, nic: &NicPlan) -> Option<DhcpReply> {
    of(vmid)
        .into_iter()
        .find(|lease| belongs_to(nic, lease))
        .map(|lease| lease.reply)
}

pub fn remove(vmid: Vmid) -> Result<()> {
    Location::Leases(vmid).remove()
}

/// Downgrades the stored leases to offers for a new start. The router and resolvers are probably
/// still valid, but the address may now belong to another host.
pub fn expire(vmid: Vmid) -> Result<()> {
    let mut all = of(vmid);
    if all.is_empty() {
        return Ok(());
    }
    for lease in &mut all {
        lease.reply.is_acknowledgement = false;
    }
    Location::Leases(vmid).write(&all)
}

/// Ensures that the set contains the `wanted` addresses, and has free capacity for the next reply.
fn update_set(
    nftables: &mut Nftables,
    vmid: Vmid,
    set: GuestSet,
    size: usize,
    wanted: &[Ipv4Addr],
) -> Result<()> {
    let held = counters::addresses(nftables, vmid, set)?;
    let key = |address: &Ipv4Addr| SetKey::new(*address);
    let mut missing: Vec<_> = wanted
        .iter()
        .filter(|address| !held.contains(address))
        .map(key)
        .collect();
    missing.dedup();
    let is_crowded = held.len() + missing.len() >= size;
    let old: Vec<_> = held
        .iter()
        .filter(|address| is_crowded && !wanted.contains(address))
        .map(key)
        .collect();
    nftables.replace_elements(&set.set(vmid), &old, &missing)
}

/// Records a reply that the rules passed to this NIC. Returns true if the container's plan may have
/// to change.
pub fn record_reply(
    _: &RulesetLock,
    nftables: &mut Nftables,
    plan: &NetworkPlan,
    nic: &NicPlan,
    reply: DhcpReply,
) -> Result<bool> {
    let vmid = plan.vmid;
    let Some(segment) = nic.segment.clone() else {
        return Ok(false);
    };
    let old = of_nic(vmid, nic);
    let current = old
        .as_ref()
        .map_or_else(|| reply.clone(), |old| old.updated_with(&reply));
    let replies = || [&current, &reply].into_iter();
    let addresses: Vec<_> = replies()
        .map(|reply| reply.address)
        .filter(|address| !plan.never_leased.contains(address))
        .collect();
    let senders: Vec<_> = replies().map(|reply| reply.sender).collect();
    update_set(
        nftables,
        vmid,
        GuestSet::Lease(nic.index),
        MAX_LEASES,
        &addresses,
    )?;
    update_set(
        nftables,
        vmid,
        GuestSet::DhcpServer(nic.index),
        MAX_SERVERS,
        &senders,
    )?;
    if old.as_ref() == Some(&current) {
        return Ok(false);
    }

    let mut all = of(vmid);
    all.retain(|lease| {
        !belongs_to(nic, lease) && plan.nics.iter().any(|other| belongs_to(other, lease))
    });
    all.push(Lease {
        mac: nic.mac,
        segment,
        reply: current,
    });
    Location::Leases(vmid).write(&all)?;
    Ok(true)
}
