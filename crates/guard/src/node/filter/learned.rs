//! Saves the state that a container's rules have learned under `/run`, so that reloaded rules can
//! restore it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::net::Ipv4Addr;

use anyhow::{Context, Result};

use agentguard_plan::model::denial_counts::DenialCounts;
use agentguard_plan::model::facts::NodeAddress;
use agentguard_plan::model::learned::{LearnedAddress, LearnedNicState, LearnedState};
use agentguard_plan::model::net::InboundSession;
use agentguard_plan::model::plan::{NetworkPlan, NicPlan};
use agentguard_plan::render::nft::GuestSet;
use agentguard_pve::id::{Mac, Vmid};
use agentguard_sys::{clock, files};

use super::counters;
use super::records::RulesetLock;
use crate::node::netlink::nftables::Nftables;
use crate::node::netlink::route::Rtnetlink;
use crate::node::netlink::set_key::SetKey;
use crate::state::{self, Location};

/// The number of most recently used connections that survive a repair without a packet from their
/// peer.
const MAX_SESSIONS: usize = 1024;

/// The size limit of the admissions file, which lists the addresses allowed through DNS lookups. At
/// this size, the file is reduced to the newest entries that fit in half of the limit.
const ADMISSIONS_SIZE: usize = 512 << 10;

fn nic_state(vmid: Vmid) -> Vec<LearnedNicState> {
    Location::NicState(vmid)
        .read_or_report()
        .unwrap_or_default()
}

fn sessions(vmid: Vmid) -> Vec<InboundSession> {
    Location::Sessions(vmid)
        .read_or_report()
        .unwrap_or_default()
}

pub fn save_sessions(_: &RulesetLock, vmid: Vmid, mut open: Vec<InboundSession>) -> Result<()> {
    open.truncate(MAX_SESSIONS);
    open.sort();
    // Keep the saved sessions if the set is empty, because it may just have been flushed.
    if open.is_empty() || open == sessions(vmid) {
        return Ok(());
    }
    Location::Sessions(vmid).write(&open)
}

/// Returns the node's names for a NIC's bridge and VLAN. The second is that of the bridge that
/// Proxmox creates for a VLAN.
fn interfaces_of(segment: &str) -> [String; 2] {
    [segment.into(), segment.replace('.', "v")]
}

/// Returns the MAC address of the node's own interface, if that interface is the gateway of a DHCP
/// NIC. The rules of a NIC with a static address learn it through ARP instead.
pub fn local_gateway_mac(nic: &NicPlan) -> Result<Option<Mac>> {
    let (None, Some(gateway), Some(segment)) = (nic.address, nic.gateway, &nic.segment) else {
        return Ok(None);
    };
    let mut network = Rtnetlink::open()?;
    let interfaces = interfaces_of(segment);
    let is_gateway = |address: &NodeAddress| {
        address.network.ip() == gateway && interfaces.contains(&address.interface)
    };
    let Some(address) = network.addresses()?.into_iter().find(is_gateway) else {
        return Ok(None);
    };
    Ok(network.link(&address.interface)?.and_then(|link| link.mac))
}

/// Adds each gateway's MAC address to the rules, if the node knows it from its neighbour table or
/// is itself the gateway.
///
/// With ARP suppression, as in EVPN, the bridge answers for the gateway from that table, and the
/// reply bypasses the rules.
pub fn seed_gateways(nftables: &mut Nftables, plan: &NetworkPlan) -> Result<()> {
    for nic in &plan.nics {
        let (Some(gateway), Some(segment)) = (nic.gateway, &nic.segment) else {
            continue;
        };
        let mut network = Rtnetlink::open()?;
        let mut known = local_gateway_mac(nic)?;
        for interface in interfaces_of(segment) {
            known = known.or(network.mac_of(gateway, &interface)?);
        }
        let Some(key) = known.map(SetKey::new) else {
            continue;
        };
        let set = GuestSet::GatewayMac(nic.index).set(plan.vmid);
        if nftables.filter_element(&set, &key)?.is_none() {
            nftables.replace_elements(&set, &[], &[key])?;
        }
    }
    Ok(())
}

/// Updates the saved state from the kernel's sets. Returns true if the rules have learned
/// everything that they need.
pub fn save_from_kernel(
    ruleset: &RulesetLock,
    nftables: &mut Nftables,
    plan: &NetworkPlan,
) -> Result<bool> {
    let vmid = plan.vmid;
    save_sessions(ruleset, vmid, counters::sessions(nftables, vmid)?)?;
    let old = nic_state(vmid);
    let mut new = Vec::new();
    for nic in &plan.nics {
        let macs = nftables.elements(&GuestSet::GatewayMac(nic.index).set(vmid))?;
        let mut fresh = LearnedNicState {
            nic: nic.clone(),
            leases: counters::addresses(nftables, vmid, GuestSet::Lease(nic.index))?,
            dhcp_servers: counters::addresses(nftables, vmid, GuestSet::DhcpServer(nic.index))?,
            gateway_macs: macs
                .iter()
                .filter_map(|element| element.key.decode())
                .collect(),
        };
        fresh.gateway_macs.sort();
        // Keep the saved values if a set is empty, because it may just have been flushed.
        for old in &old {
            if fresh.leases.is_empty() && nic.keeps_lease_of(&old.nic) {
                fresh.leases.clone_from(&old.leases);
                fresh.dhcp_servers.clone_from(&old.dhcp_servers);
            }
            if fresh.gateway_macs.is_empty() && nic.keeps_gateway_of(&old.nic) {
                fresh.gateway_macs.clone_from(&old.gateway_macs);
            }
        }
        new.push(fresh);
    }
    if new != old && !new.is_empty() {
        Location::NicState(vmid).write(&new)?;
    }
    Ok(new.iter().all(LearnedNicState::is_complete))
}

/// Returns the saved admissions, oldest first. A line that a full disk has cut short is skipped.
pub fn admissions(vmid: Vmid) -> Vec<LearnedAddress> {
    let text = fs::read_to_string(Location::Admissions(vmid).path()).unwrap_or_default();
    text.lines()
        .filter_map(|line| serde_json::from_str(line).ok())
        .collect()
}

fn lines<'a>(
    admissions: impl IntoIterator<Item = &'a LearnedAddress>,
) -> impl Iterator<Item = String> {
    admissions
        .into_iter()
        .filter_map(|entry| Some(serde_json::to_string(entry).ok()? + "\n"))
}

/// Appends admissions to the container's file, and compacts the file if it is too large.
pub fn append_admissions(_: &RulesetLock, vmid: Vmid, new: &[LearnedAddress]) -> Result<()> {
    let path = Location::Admissions(vmid).path();
    let append = || {
        let mut file = File::options().append(true).create(true).open(&path)?;
        file.write_all(lines(new).collect::<String>().as_bytes())?;
        file.metadata()
    };
    if append()
        .with_context(|| format!("cannot write {}", path.display()))?
        .len()
        < ADMISSIONS_SIZE as u64
    {
        return Ok(());
    }
    let latest: BTreeMap<(Ipv4Addr, _), _> = admissions(vmid)
        .into_iter()
        .map(|entry| ((entry.address, entry.name.clone()), entry))
        .collect();
    let mut kept: Vec<_> = latest.values().collect();
    kept.sort_by_key(|entry| std::cmp::Reverse(entry.until));
    let mut size = 0;
    let fits = |line: &String| {
        size += line.len();
        size < ADMISSIONS_SIZE / 2
    };
    let newest: Vec<_> = lines(kept).take_while(fits).collect();
    files::replace(
        &path,
        newest.into_iter().rev().collect::<String>().as_bytes(),
    )
}

/// Loads all of the container's saved state.
pub fn load(vmid: Vmid) -> LearnedState {
    LearnedState {
        nics: nic_state(vmid),
        addresses: admissions(vmid),
        sessions: sessions(vmid),
        now: clock::uptime(),
    }
}

pub fn load_counts(vmid: Vmid) -> DenialCounts {
    Location::DenialCounts(vmid)
        .read_or_report()
        .unwrap_or_default()
}

pub fn save_counts(_: &RulesetLock, vmid: Vmid, counts: &DenialCounts) -> Result<()> {
    Location::DenialCounts(vmid).write(counts)
}

pub fn remove(_: &RulesetLock, vmid: Vmid) {
    state::remove_rule_state(vmid);
}
