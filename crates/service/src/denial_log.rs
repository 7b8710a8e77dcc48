//! Writes denied traffic and DNS lookups to each container's log.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use agentguard_dns::search::SearchConfig;
use agentguard_guard::node::filter::counters;
use agentguard_guard::node::filter::denial_log::log_new_denials;
use agentguard_guard::node::netlink::nftables::Nftables;
use agentguard_plan::model::denial_counts::DnsDenials;
use agentguard_plan::model::name::DnsName;
use agentguard_plan::render::nft::Dropped;
use agentguard_pve::id::Vmid;

use crate::denied_lookups::DeniedLookups;
use crate::rate_limited_log::RateLimitedLog;

/// The capacity of the message queue. More messages than this between two rounds are logged as a
/// flood.
pub const BACKLOG: usize = 8192;
const ROUND: Duration = Duration::from_secs(1);
/// How long to wait for further messages, because lookups arrive in bursts.
const DEBOUNCE: Duration = Duration::from_millis(200);
/// How often to check whether a deferred log line is due.
const RECHECK_INTERVAL: Duration = Duration::from_secs(10);

/// A message from the DNS server about a query that it did not answer.
pub enum DnsEvent {
    Denied(DnsName, Arc<SearchConfig>),
    NoHostName,
    Throttled,
    Failed(anyhow::Error),
}

/// Runs the thread that logs DNS events and the filter's drop counters.
pub fn run(messages: &Receiver<(Vmid, DnsEvent)>) -> Result<Infallible> {
    let mut nftables = Nftables::open()?;
    let mut error_log = RateLimitedLog::default();
    let mut denied = DeniedLookups::default();
    let mut seen = BTreeMap::new();
    let mut waiting: BTreeMap<Vmid, Instant> = BTreeMap::new();
    loop {
        let first = match messages.recv_timeout(ROUND) {
            Err(RecvTimeoutError::Disconnected) => bail!("the DNS server thread has stopped"),
            Err(RecvTimeoutError::Timeout) => None,
            Ok(first) => {
                std::thread::sleep(DEBOUNCE);
                Some(first)
            }
        };
        let mut round: BTreeMap<Vmid, DnsDenials> = BTreeMap::new();
        for (vmid, item) in first.into_iter().chain(messages.try_iter().take(BACKLOG)) {
            match item {
                DnsEvent::Denied(name, naming) => denied.add(vmid, name, naming),
                DnsEvent::NoHostName => {
                    *round
                        .entry(vmid)
                        .or_default()
                        .lookups
                        .entry(None)
                        .or_default() += 1
                }
                DnsEvent::Throttled => round.entry(vmid).or_default().throttled = true,
                DnsEvent::Failed(error) => {
                    error_log
                        .log_err::<()>(&format!("answer DNS queries for CT {vmid}"), Err(error));
                }
            }
        }
        for (vmid, name, count) in denied.take() {
            round
                .entry(vmid)
                .or_default()
                .lookups
                .insert(Some(name), count);
        }
        let mut drops = error_log
            .log_err("read the counters", counters::drops(&mut nftables))
            .unwrap_or_default();
        for counts in drops.values_mut() {
            counts.retain(|reason, _| *reason != Dropped::Ipv6);
        }
        let counted = drops
            .iter()
            .filter(|(vmid, drops)| seen.get(*vmid) != Some(*drops))
            .map(|(vmid, _)| vmid);
        let due = waiting
            .iter()
            .filter(|(_, since)| since.elapsed() >= RECHECK_INTERVAL)
            .map(|(vmid, _)| vmid);
        for &vmid in counted.chain(due) {
            round.entry(vmid).or_default();
        }
        seen = drops;
        for (vmid, activity) in round {
            match error_log.log_err(
                "write the log",
                log_new_denials(&mut nftables, vmid, activity, false),
            ) {
                Some(false) => waiting.remove(&vmid),
                _ => waiting.insert(vmid, Instant::now()),
            };
        }
    }
}
