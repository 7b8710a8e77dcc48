//! Writes the kernel's drop counters, and the lookups that the service has reported, to a
//! container's log.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;

use agentguard_plan::judge::denials;
use agentguard_plan::model::denial_counts::{CounterReading, DenialSubject, DnsDenials};
use agentguard_plan::model::learned::LearnedState;
use agentguard_plan::model::plan::NetworkPlan;
use agentguard_plan::model::text::{count, join};
use agentguard_plan::render::nft::{
    Dropped, GuestSet, MAX_BLOCKED_CLIENTS, MAX_DENIED_DESTINATIONS,
};
use agentguard_pve::id::Vmid;
use agentguard_sys::clock;

use super::counters::{self, DropCounts};
use super::learned;
use super::records::{self, RulesetLock};
use crate::node::log::journal;
use crate::node::netlink::nftables::Nftables;

fn read_kernel(
    nftables: &mut Nftables,
    vmid: Vmid,
    dns_denials: DnsDenials,
) -> Result<CounterReading> {
    let destinations = counters::denied_destinations(nftables, vmid)?;
    let drops: DropCounts = counters::drops(nftables)?.remove(&vmid).unwrap_or_default();
    let forgeries = counters::forgeries(nftables, vmid)?;
    // A full set would hide every later attempt.
    let overflowed = destinations.len() >= MAX_DENIED_DESTINATIONS;
    if overflowed {
        nftables.flush(&GuestSet::DeniedDestinations.set(vmid))?;
    }
    let blocked_clients = counters::packets_by_key(nftables, vmid, GuestSet::BlockedClients)?;
    if blocked_clients.len() >= MAX_BLOCKED_CLIENTS {
        nftables.flush(&GuestSet::BlockedClients.set(vmid))?;
    }
    // Skip IPv6, because every guest kernel sends some IPv6 packets on its own. The total is logged
    // when the container stops.
    let mut packets: BTreeMap<_, _> = destinations
        .into_iter()
        .map(|(to, packets)| (DenialSubject::To(to), packets))
        .collect();
    packets.extend(
        blocked_clients
            .into_iter()
            .map(|(from, packets)| (DenialSubject::From(from), packets)),
    );
    packets.extend(
        forgeries
            .into_iter()
            .map(|(frame, packets)| (DenialSubject::Forgery(frame), packets)),
    );
    for (protocol, count) in counters::set_overflows(nftables, vmid)? {
        packets.insert(DenialSubject::Full(protocol), count);
    }
    let total = |reason| drops.get(&reason).copied().unwrap_or(0);
    Ok(CounterReading {
        packets,
        denied: total(Dropped::Denied),
        forged: total(Dropped::Forged),
        overflowed,
        dns: dns_denials,
    })
}

/// Logs the denials since the last call. With `all`, nothing is deferred to a later line. Returns
/// true if something was deferred.
pub fn log_new_denials(
    nftables: &mut Nftables,
    vmid: Vmid,
    dns_denials: DnsDenials,
    all: bool,
) -> Result<bool> {
    let ruleset = RulesetLock::within(Duration::from_secs(5))?;
    let plan = records::readable(vmid).map(|record| record.plan);
    let mut counts = learned::load_counts(vmid);
    let before = counts.clone();
    // A lookup can be reported to the service just after the container has stopped.
    let reading = if plan.is_some() {
        read_kernel(nftables, vmid, dns_denials)?
    } else {
        CounterReading {
            dns: dns_denials,
            ..CounterReading::default()
        }
    };
    let (lines, flood) = counts.update(reading, clock::uptime_ms(), all || plan.is_none());
    if plan.is_some() && counts != before {
        learned::save_counts(&ruleset, vmid, &counts)?;
    }
    let mut learned_state = LearnedState::default();
    if let Some(plan) = &plan
        && !lines.is_empty()
    {
        // If `/run` is full, fall back to the previously saved state.
        let _ = learned::save_from_kernel(&ruleset, nftables, plan);
        learned_state = learned::load(vmid);
    }
    drop(ruleset);
    let plan = plan.unwrap_or(NetworkPlan::block_all(vmid));
    let time = clock::now();
    let plan = plan.at(time);
    let mut events = Vec::new();
    for (subject, count) in lines {
        events.push(denials::event(&plan, &learned_state, time, subject, count));
    }
    events.extend(flood.map(|flood| denials::flood(time, flood)));
    journal::append(vmid, &events)?;
    Ok(counts.has_pending())
}

/// Logs all pending denials now, for callers that will exit before the next update.
pub fn flush(vmid: Vmid) -> Result<()> {
    log_new_denials(&mut Nftables::open()?, vmid, DnsDenials::default(), true).map(drop)
}

/// Logs all pending denials, and returns a one-line summary of the drops since the container
/// started.
pub fn summarize(vmid: Vmid) -> Result<String> {
    let mut nftables = Nftables::open()?;
    let drops = counters::drops(&mut nftables)?
        .remove(&vmid)
        .unwrap_or_default();
    let mut destinations: Vec<_> = counters::denied_destinations(&mut nftables, vmid)?
        .into_iter()
        .collect();
    // A full disk must not prevent the removal of the rules.
    let _ = flush(vmid);
    destinations.sort_by_key(|(_, packets)| std::cmp::Reverse(*packets));
    let describe = |reason| match reason {
        Dropped::Denied => "to denied destinations",
        Dropped::Forged | Dropped::Proof => "forged",
        Dropped::Ipv6 => "of IPv6",
        Dropped::Unsolicited => "inbound",
    };
    let totals =
        join(drops.iter().map(|(reason, packets)| {
            format!("{} {}", count(*packets, "packet"), describe(*reason))
        }));
    let most = join(
        destinations
            .iter()
            .take(10)
            .map(|(destination, packets)| format!("{destination} ({packets})")),
    );
    Ok(match (drops.is_empty(), most.is_empty()) {
        (true, _) => "blocked nothing".into(),
        (false, true) => format!("blocked {totals}"),
        (false, false) => format!("blocked {totals}; most to {most}"),
    })
}
