//! Recomputes the plans of running containers when their config, the policy or the node's network
//! changes.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use agentguard_admin::labels;
use agentguard_guard::node::container::lxc;
use agentguard_guard::node::filter::{inspect, records};
use agentguard_guard::node::host::systemd;
use agentguard_guard::node::log::mail;
use agentguard_guard::node::netlink::nftables::Nftables;
use agentguard_guard::node::proxmox::pmxcfs;
use agentguard_guard::node::proxmox::policy_store::PolicyFile;
use agentguard_guard::permit::{Facts, LockedContainer};
use agentguard_guard::reconcile::reconcile;
use agentguard_guard::{apply, gather, lifecycle};
use agentguard_plan::judge::assess::invalidates_plan;
use agentguard_plan::judge::facts::Node;
use agentguard_plan::model::event::{EventKind, refusal_reasons};
use agentguard_plan::model::finding::Finding;
use agentguard_pve::id::Vmid;
use agentguard_sys::clock;

use crate::cluster::ClusterWatch;
use crate::rate_limited_log::RateLimitedLog;
use crate::schedule::{DueWork, POLL, ReplanTrigger, SETTLE, STOP_TIMEOUT, Schedule};

const RETRY: Duration = Duration::from_secs(5);
/// The seconds between attempts to remove expired entries, for example without quorum.
const EXPIRY_RETRY: i64 = 30;
const LOCK_TIMEOUT: Duration = Duration::from_millis(200);

enum ReconcileOutcome {
    /// The container was reconciled. The findings explain where its rules fall short of its config
    /// and the policy.
    Done(Vec<Finding>),
    /// Another process is working on the container, so it must be retried.
    Busy,
}

/// Reconciles a running container with its config and the policy. A container that got the
/// hookscript while running is confined here.
fn reconcile_container(
    vmid: Vmid,
    node: &Node,
    policy: &PolicyFile,
    has_chains: bool,
) -> Result<ReconcileOutcome> {
    if records::readable(vmid).is_some_and(|record| !record.is_running()) {
        return Ok(ReconcileOutcome::Busy);
    }
    if !records::exists(vmid) && !has_chains && !gather::container(vmid)?.is_guarded() {
        return Ok(ReconcileOutcome::Done(Vec::new()));
    }
    let Some(locked) = LockedContainer::take_with_timeout(vmid, LOCK_TIMEOUT)? else {
        return Ok(ReconcileOutcome::Busy);
    };
    if locked.init.is_none() {
        return Ok(ReconcileOutcome::Busy);
    }
    let Some(facts) = Facts::gather_with_node(&locked, node, policy)? else {
        return Ok(ReconcileOutcome::Busy);
    };
    if !facts.container().is_guarded() {
        // A container with a record was guarded when it started, and stays confined until it stops
        // or `disable` is run.
        if !records::exists(vmid) {
            apply::remove_rules(&locked)?;
        }
        return Ok(ReconcileOutcome::Done(Vec::new()));
    }
    let mut findings = reconcile(&facts, &[])?.findings;
    findings.retain(Finding::refuses);
    if labels::has_stale_block(node, facts.container()) {
        // Run outside the service's sandbox, where `pct` does not work.
        let _ = systemd::run_detached(
            &format!("notes-{vmid}"),
            &["internal", "notes", &vmid.to_string()],
        );
    }
    Ok(ReconcileOutcome::Done(findings))
}

/// Removes rules that a container's `post-stop` left behind. Returns false if the container is
/// locked or is running after all.
fn remove_stale_rules(vmid: Vmid) -> Result<bool> {
    match LockedContainer::take_with_timeout(vmid, Duration::ZERO)? {
        Some(locked) if locked.init.is_none() && !lxc::running().contains(&vmid) => {
            lifecycle::tear_down(&locked).map(|_| true)
        }
        _ => Ok(false),
    }
}

/// Summarizes the findings for the mail to the admin. Returns `None` if there are none.
fn describe(findings: &[Finding]) -> Option<String> {
    let first = findings.first()?;
    let effect = if findings.iter().any(invalidates_plan) {
        "keeps its last good rules"
    } else {
        "has a NIC whose traffic is blocked"
    };
    let location = match (&first.file, first.line) {
        (Some(file), Some(line)) => format!(" ({file}:{line})"),
        _ => String::new(),
    };
    Some(format!(
        "the container {effect}: {}{location}; see `agentguard check`",
        refusal_reasons(findings)
    ))
}

struct Planner {
    schedule: Schedule<PolicyFile>,
    /// The last problem reported to the admin for each container.
    reported: BTreeMap<Vmid, String>,
    /// When to remove expired entries from the policy, in seconds since the epoch.
    next_expiry: Option<i64>,
    cluster: ClusterWatch,
    error_log: RateLimitedLog,
}

impl Planner {
    fn poll(&mut self) -> Result<()> {
        let policy = PolicyFile::read();
        // Read this after the policy. If pmxcfs is unavailable this fails, and the policy just read
        // is discarded.
        let versions = pmxcfs::guests()?
            .into_iter()
            .map(|(vmid, guest)| (vmid, guest.version))
            .collect();
        self.schedule
            .observe_pmxcfs(versions, policy, Instant::now());
        if self.schedule.take_cluster_poll(Instant::now()) && self.cluster.exchange()? {
            self.schedule
                .trigger(ReplanTrigger::NodeNetwork, Instant::now());
        }
        Ok(())
    }

    fn clean_up_when_due(&mut self, vmid: Vmid) {
        let is_done =
            self.schedule
                .is_cleanup_due(vmid, records::is_starting(vmid), Instant::now())
                && self.error_log.log_err(
                    &format!("remove the rules of CT {vmid}"),
                    remove_stale_rules(vmid),
                ) == Some(true);
        if !is_done {
            self.schedule
                .reconcile_by(vmid, Instant::now() + STOP_TIMEOUT);
        }
    }

    fn reconcile_all(
        &mut self,
        vmids: &BTreeSet<Vmid>,
        node: &Node,
        policy: &PolicyFile,
        loaded: &BTreeSet<Vmid>,
    ) {
        let mut alerts: BTreeMap<String, Vec<Vmid>> = BTreeMap::new();
        for &vmid in vmids {
            let outcome = reconcile_container(vmid, node, policy, loaded.contains(&vmid));
            match self
                .error_log
                .log_err(&format!("apply the policy to CT {vmid}"), outcome)
            {
                Some(ReconcileOutcome::Done(findings)) => match describe(&findings) {
                    Some(text) if self.reported.get(&vmid) == Some(&text) => {}
                    Some(text) => {
                        self.reported.insert(vmid, text.clone());
                        alerts.entry(text).or_default().push(vmid);
                    }
                    None => drop(self.reported.remove(&vmid)),
                },
                Some(ReconcileOutcome::Busy) => {
                    self.schedule.reconcile_by(vmid, Instant::now() + SETTLE)
                }
                None => self.schedule.reconcile_by(vmid, Instant::now() + RETRY),
            }
        }
        for (text, vmids) in alerts {
            mail::alert("policy", &vmids, EventKind::Policy, &text);
        }
    }

    fn process_due(&mut self, due: DueWork) -> Result<()> {
        let loaded = inspect::loaded(&mut Nftables::open()?)?;
        let recorded = records::recorded();
        let mut running = lxc::running();
        running.extend(
            recorded
                .iter()
                .filter(|vmid| records::running(**vmid).is_some()),
        );
        let mut vmids = due.containers;
        if due.everything {
            vmids.extend(running.iter().chain(&recorded).chain(&loaded));
        }
        for &vmid in &vmids {
            if running.contains(&vmid) {
                self.schedule.cancel_cleanup(vmid);
            } else if loaded.contains(&vmid) || recorded.contains(&vmid) {
                self.clean_up_when_due(vmid);
            } else {
                self.schedule.cancel_cleanup(vmid);
                self.reported.remove(&vmid);
            }
        }
        vmids.retain(|vmid| running.contains(vmid));
        let must_check_network = due.network && !recorded.is_empty();
        if vmids.is_empty() && !must_check_network {
            return Ok(());
        }
        // Every container becomes due again once the policy has been read.
        let Some(policy) = self.schedule.policy().cloned() else {
            return Ok(());
        };
        let node = gather::node_with(policy.parse())?;
        if self.schedule.observe_network(&node.environment) {
            vmids = running;
        }
        self.reconcile_all(&vmids, &node, &policy, &loaded);
        Ok(())
    }

    /// Removes expired entries from the policy file, which also takes them out of `VMID.fw`. The
    /// rules have stopped applying them by then.
    fn remove_expired_entries(&mut self) {
        let now = clock::now();
        if self.next_expiry.is_some_and(|time| time <= now)
            && let Some(policy) = self.schedule.policy()
        {
            self.next_expiry = Some(now + EXPIRY_RETRY);
            self.error_log.log_err(
                "remove expired entries from the policy",
                policy.remove_expired(now),
            );
        }
    }

    fn round(&mut self) -> Result<()> {
        let polled = if self.schedule.take_poll(Instant::now()) {
            self.poll()
        } else {
            Ok(())
        };
        let due = self.schedule.take_due(Instant::now());
        if due.network || due.everything {
            self.cluster.invalidate_published_networks();
        }
        if due != DueWork::default() {
            let is_sweep = due.everything;
            let outcome = self.process_due(due);
            // Record the history after updating the rules, because it may have to wait for the
            // cluster lock.
            if is_sweep && let Some(policy) = self.schedule.policy() {
                self.error_log
                    .log_err("record the policy's history", policy.record_history());
                self.next_expiry = policy.parse().first_deadline();
            }
            outcome.inspect_err(|_| self.schedule.sweep_by(Instant::now() + POLL))?;
        }
        self.remove_expired_entries();
        polled
    }
}

/// Runs the planner thread.
pub fn run(triggers: &Receiver<ReplanTrigger>) -> Result<Infallible> {
    let mut planner = Planner {
        schedule: Schedule::new(Instant::now()),
        reported: BTreeMap::new(),
        next_expiry: None,
        cluster: ClusterWatch::default(),
        error_log: RateLimitedLog::default(),
    };
    loop {
        let outcome = planner.round();
        planner
            .error_log
            .log_err("apply the policy (the current rules stay loaded)", outcome);
        match triggers.recv_timeout(
            planner
                .schedule
                .next_wake()
                .saturating_duration_since(Instant::now()),
        ) {
            Ok(first) => {
                for trigger in [first].into_iter().chain(triggers.try_iter()) {
                    planner.schedule.trigger(trigger, Instant::now());
                }
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => bail!("the repair thread has stopped"),
        }
    }
}
