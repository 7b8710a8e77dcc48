//! Keeps the kernel's rules consistent with the records. This module never accesses pmxcfs.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use anyhow::Result;

use agentguard_guard::apply;
use agentguard_guard::node::filter::events::{EventSource, NodeChanges};
use agentguard_guard::node::filter::learned;
use agentguard_guard::node::filter::records::{self, RulesetLock};
use agentguard_guard::node::netlink::nftables::Nftables;
use agentguard_pve::id::Vmid;

use crate::rate_limited_log::RateLimitedLog;
use crate::schedule::ReplanTrigger;
use crate::unplug;

/// The interval between full checks. Events report every change, so this is only a fallback.
const SWEEP: Duration = Duration::from_secs(300);
const RETRY: Duration = Duration::from_secs(1);
/// How long to poll quickly for learned leases after a start, because the rules learn a lease
/// without an event. Later polls use [`SLOW_POLL`].
const FAST_POLL_PERIOD: Duration = Duration::from_secs(30);
const FAST_POLL: Duration = Duration::from_millis(100);
const SLOW_POLL: Duration = Duration::from_secs(60);

/// The thread that restores missing or modified kernel rules.
pub struct Repairer {
    events: EventSource,
    nftables: Nftables,
    planner: Sender<ReplanTrigger>,
    /// The containers whose rules have yet to learn a lease or gateway, and since when.
    learning: BTreeMap<Vmid, Instant>,
    /// Whether the last repair failed.
    failed: bool,
    error_log: RateLimitedLog,
}

impl Repairer {
    pub fn new(planner: Sender<ReplanTrigger>) -> Result<Self> {
        Ok(Self {
            events: EventSource::subscribe()?,
            nftables: Nftables::open()?,
            planner,
            learning: BTreeMap::new(),
            failed: false,
            error_log: RateLimitedLog::default(),
        })
    }

    fn repair(&mut self, suspects: &BTreeSet<Vmid>) {
        let outcome = apply::repair(suspects);
        self.failed = outcome.is_err();
        let switched = outcome
            .as_ref()
            .map_or_else(unplug::unplug_unconfined, |()| unplug::replug());
        self.error_log
            .log_err("set the link state of the containers' NICs", switched);
        self.error_log.log_err("restore the kernel rules", outcome);
    }

    fn handle(&mut self, mut changes: NodeChanges) {
        if changes.lost {
            changes.records.extend(records::recorded());
        }
        let moved = &changes.veths | &changes.records;
        for &vmid in &moved {
            self.error_log.log_err(
                &format!("check the NICs of CT {vmid}"),
                unplug::take_down_unfiltered(vmid),
            );
        }
        let suspects = if self.failed {
            records::recorded()
        } else {
            &moved | &changes.rules
        };
        if changes.shared_rules || self.failed || !suspects.is_empty() {
            self.repair(&suspects);
        }
        self.learning
            .extend(changes.records.iter().map(|&vmid| (vmid, Instant::now())));
        // Rules without a record, such as those from a saved ruleset, are left for the planner to
        // evaluate.
        let strays = changes
            .rules
            .into_iter()
            .filter(|&vmid| records::readable(vmid).is_none());
        let triggers = moved
            .into_iter()
            .chain(strays)
            .map(ReplanTrigger::Container);
        for trigger in triggers.chain(changes.node_network.then_some(ReplanTrigger::NodeNetwork)) {
            let _ = self.planner.send(trigger);
        }
    }

    /// Saves what the container's rules have learned. Returns true once they have learned all they
    /// need, or the container has stopped.
    fn save_learned_state(&mut self, vmid: Vmid) -> Result<bool> {
        let ruleset = RulesetLock::take()?;
        let Some(record) = records::running(vmid) else {
            return Ok(true);
        };
        // This fails while the rules are missing, which the repair already reports.
        let _ = learned::seed_gateways(&mut self.nftables, &record.plan);
        learned::save_from_kernel(&ruleset, &mut self.nftables, &record.plan)
    }

    fn save_learned(&mut self, vmids: Vec<Vmid>) {
        for vmid in vmids {
            let outcome = self.save_learned_state(vmid);
            if self.error_log.log_err("save the learned leases", outcome) != Some(false) {
                self.learning.remove(&vmid);
            }
        }
        self.learning
            .retain(|_, since| since.elapsed() < FAST_POLL_PERIOD);
    }

    pub fn run(mut self) -> Result<Infallible> {
        self.handle(NodeChanges {
            lost: true,
            ..NodeChanges::default()
        });
        let [mut last_sweep, mut last_slow_poll, mut last_fast_poll] = [Instant::now(); 3];
        loop {
            let limit = if !self.learning.is_empty() {
                FAST_POLL
            } else if self.failed {
                RETRY
            } else {
                SLOW_POLL
            };
            let changes = self.events.wait(limit)?;
            self.handle(changes);
            if last_sweep.elapsed() >= SWEEP {
                self.repair(&records::recorded());
                last_sweep = Instant::now();
            }
            if last_slow_poll.elapsed() >= SLOW_POLL {
                self.save_learned(records::recorded().into_iter().collect());
                last_slow_poll = Instant::now();
            } else if last_fast_poll.elapsed() >= FAST_POLL {
                self.save_learned(self.learning.keys().copied().collect());
                last_fast_poll = Instant::now();
            }
        }
    }
}
