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

fn read_kernel(nftables: &mut Nftables, vmid: Vmid, heard: DnsDenials) -> Result<CounterReading> {
    let tried = counters::denied_destinations(nftables, vmid)?;
    let drops: DropCounts = counters::drops(nftables)?.remove(&vmid).unwrap_or_default();
    let forgeries = counters::forgeries(nftables, vmid)?;
    // A full set would hide every later attempt.
    let overflowed = tried.len() >= MAX_DENIED_DESTINATIONS;
    if overflowed {
        nftables.flush(&GuestSet::DeniedDestinations.set(vmid))?;
    }
    let knocks = counters::packets_by_key(nftables, vmid, GuestSet::BlockedClients)?;
    if knocks.len() >= MAX_BLOCKED_CLIENTS {
        nftables.flush(&GuestSet::BlockedClients.set(vmid))?;
    }
    // Skip IPv6, because every guest kernel sends some unprompted. The log line for the stop
    // reports the total.
    let mut packets: BTreeMap<_, _> = tried
        .into_iter()
        .map(|(to, packets)| (DenialSubject::To(to), packets))
        .collect();
    packets.extend(
        knocks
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
        dns: heard,
    })
}

/// Logs the denials since the last call. With `all`, nothing is deferred to a later line. Returns
/// true if something was deferred.
pub fn log_new_denials(
    nftables: &mut Nftables,
    vmid: Vmid,
    heard: DnsDenials,
    all: bool,
) -> Result<bool> {
    let ruleset = RulesetLock::within(Duration::from_secs(5))?;
    let plan = records::readable(vmid).map(|record| record.plan);
    let mut tally = learned::load_counts(vmid);
    let before = tally.clone();
    // A lookup can be reported to the service just after the container has stopped.
    let reading = if plan.is_some() {
        read_kernel(nftables, vmid, heard)?
    } else {
        CounterReading {
            dns: heard,
            ..CounterReading::default()
        }
    };
    let (lines, flood) = tally.update(reading, clock::uptime_ms(), all || plan.is_none());
    if plan.is_some() && tally != before {
        learned::save_counts(&ruleset, vmid, &tally)?;
    }
    let mut known = LearnedState::default();
    if let Some(plan) = &plan
        && !lines.is_empty()
    {
        // If `/run` is full, fall back to the previously saved state.
        let _ = learned::save_from_kernel(&ruleset, nftables, plan);
        known = learned::load(vmid);
    }
    drop(ruleset);
    let plan = plan.unwrap_or(NetworkPlan::block_all(vmid));
    let time = clock::now();
    let mut events = Vec::new();
    for (subject, count) in lines {
        events.push(denials::event(&plan, &known, time, subject, count));
    }
    events.extend(flood.map(|flood| denials::flood(time, flood)));
    journal::append(vmid, &events)?;
    Ok(tally.has_pending())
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
    let mut tried: Vec<_> = counters::denied_destinations(&mut nftables, vmid)?
        .into_iter()
        .collect();
    // A full disk must not prevent the removal of the rules.
    let _ = flush(vmid);
    tried.sort_by_key(|(_, packets)| std::cmp::Reverse(*packets));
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
        tried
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
