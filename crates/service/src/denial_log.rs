//! Writes what containers were denied into their logs.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use agentguard_dns::search::Naming;
use agentguard_guard::node::filter::counters;
use agentguard_guard::node::filter::denial_log::catch_up;
use agentguard_guard::node::netlink::nftables::Nftables;
use agentguard_plan::model::name::Name;
use agentguard_plan::model::tally::Heard;
use agentguard_plan::render::nft::Dropped;
use agentguard_pve::id::Vmid;

use crate::denied_lookups::DeniedLookups;
use crate::rate_limited_log::Complaints;

/// More messages than this between two rounds are logged as a flood.
pub const BACKLOG: usize = 8192;
const ROUND: Duration = Duration::from_secs(1);
/// Lookups come in bunches.
const GATHER: Duration = Duration::from_millis(200);
/// How often it looks whether a line that was held back is due.
const REVISIT: Duration = Duration::from_secs(10);

pub enum News {
    Denied(Name, Arc<Naming>),
    NoHostName,
    Throttled,
    Failed(anyhow::Error),
}

pub fn run(news: &Receiver<(Vmid, News)>) -> Result<Infallible> {
    let mut nftables = Nftables::open()?;
    let mut complaints = Complaints::default();
    let mut denied = DeniedLookups::default();
    let mut seen = BTreeMap::new();
    let mut waiting: BTreeMap<Vmid, Instant> = BTreeMap::new();
    loop {
        let first = match news.recv_timeout(ROUND) {
            Err(RecvTimeoutError::Disconnected) => bail!("the lookups have stopped"),
            Err(RecvTimeoutError::Timeout) => None,
            Ok(first) => {
                std::thread::sleep(GATHER);
                Some(first)
            }
        };
        let mut round: BTreeMap<Vmid, Heard> = BTreeMap::new();
        for (vmid, item) in first.into_iter().chain(news.try_iter().take(BACKLOG)) {
            match item {
                News::Denied(name, naming) => denied.add(vmid, name, naming),
                News::NoHostName => {
                    *round
                        .entry(vmid)
                        .or_default()
                        .lookups
                        .entry(None)
                        .or_default() += 1
                }
                News::Throttled => round.entry(vmid).or_default().throttled = true,
                News::Failed(error) => {
                    complaints.about::<()>(&format!("answer the DNS of CT {vmid}"), Err(error));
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
        let mut drops = complaints
            .about("read the counters", counters::drops(&mut nftables))
            .unwrap_or_default();
        for counts in drops.values_mut() {
            counts.retain(|why, _| *why != Dropped::Ipv6);
        }
        let counted = drops
            .iter()
            .filter(|(vmid, drops)| seen.get(*vmid) != Some(*drops))
            .map(|(vmid, _)| vmid);
        let due = waiting
            .iter()
            .filter(|(_, since)| since.elapsed() >= REVISIT)
            .map(|(vmid, _)| vmid);
        for &vmid in counted.chain(due) {
            round.entry(vmid).or_default();
        }
        seen = drops;
        for (vmid, heard) in round {
            match complaints.about("write the log", catch_up(&mut nftables, vmid, heard, false)) {
                Some(false) => waiting.remove(&vmid),
                _ => waiting.insert(vmid, Instant::now()),
            };
        }
    }
}
