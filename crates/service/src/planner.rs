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
use agentguard_guard::permit::{Facts, Locked};
use agentguard_guard::reconcile::reconcile;
use agentguard_guard::{apply, gather, lifecycle};
use agentguard_plan::judge::assess::spoils_plan;
use agentguard_plan::judge::facts::Node;
use agentguard_plan::model::event::{Kind, reasons};
use agentguard_plan::model::finding::Finding;
use agentguard_pve::id::Vmid;

use crate::cluster::ClusterWatch;
use crate::rate_limited_log::Complaints;
use crate::schedule::{Cue, Due, POLL, SETTLE, STOP_PATIENCE, Schedule};

const RETRY: Duration = Duration::from_secs(5);
const LOCK_PATIENCE: Duration = Duration::from_millis(200);

enum Visit {
    /// The container was reconciled. The findings explain where its rules fall short of its config
    /// and the policy.
    Done(Vec<Finding>),
    /// Another process is working on the container, so it must be retried.
    Later,
}

/// Reconciles a running container with its config and the policy. A container that got the
/// hookscript while running is confined here.
fn visit(vmid: Vmid, node: &Node, policy: &PolicyFile, has_chains: bool) -> Result<Visit> {
    if records::readable(vmid).is_some_and(|record| !record.runs()) {
        return Ok(Visit::Later);
    }
    if !records::exists(vmid) && !has_chains && !gather::container(vmid)?.is_guarded() {
        return Ok(Visit::Done(Vec::new()));
    }
    let Some(locked) = Locked::within(vmid, LOCK_PATIENCE)? else {
        return Ok(Visit::Later);
    };
    if locked.init.is_none() {
        return Ok(Visit::Later);
    }
    let Some(facts) = Facts::gather_on(&locked, node, policy)? else {
        return Ok(Visit::Later);
    };
    if !facts.container().is_guarded() {
        // A container with a record was guarded when it started, and stays confined until it stops
        // or `disable` is run.
        if !records::exists(vmid) {
            apply::remove_rules(&locked)?;
        }
        return Ok(Visit::Done(Vec::new()));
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
    Ok(Visit::Done(findings))
}

/// Removes rules that a container's `post-stop` left behind. Returns false if the container is
/// locked or is running after all.
fn retire(vmid: Vmid) -> Result<bool> {
    match Locked::within(vmid, Duration::ZERO)? {
        Some(locked) if locked.init.is_none() && !lxc::running().contains(&vmid) => {
            lifecycle::tear_down(&locked).map(|_| true)
        }
        _ => Ok(false),
    }
}

/// Summarizes the findings for the mail to the admin. Returns `None` if there are none.
fn describe(findings: &[Finding]) -> Option<String> {
    let first = findings.first()?;
    let effect = if findings.iter().any(spoils_plan) {
        "keeps its last good rules"
    } else {
        "has a NIC that passes nothing"
    };
    let location = match (&first.file, first.line) {
        (Some(file), Some(line)) => format!(" ({file}:{line})"),
        _ => String::new(),
    };
    Some(format!(
        "it {effect}: {}{location}; see `agentguard check`",
        reasons(findings)
    ))
}

struct Planner {
    schedule: Schedule<PolicyFile>,
    /// The last problem reported to the admin for each container.
    told: BTreeMap<Vmid, String>,
    cluster: ClusterWatch,
    complaints: Complaints,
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
        self.schedule.saw_pmxcfs(versions, policy, Instant::now());
        if self.schedule.take_cluster_poll(Instant::now()) && self.cluster.exchange()? {
            self.schedule.cue(Cue::Surroundings, Instant::now());
        }
        Ok(())
    }

    fn retire_in_time(&mut self, vmid: Vmid) {
        let is_done = self
            .schedule
            .may_retire(vmid, records::is_starting(vmid), Instant::now())
            && self
                .complaints
                .about(&format!("remove the rules of CT {vmid}"), retire(vmid))
                == Some(true);
        if !is_done {
            self.schedule.visit_by(vmid, Instant::now() + STOP_PATIENCE);
        }
    }

    fn visit_all(
        &mut self,
        vmids: &BTreeSet<Vmid>,
        node: &Node,
        policy: &PolicyFile,
        loaded: &BTreeSet<Vmid>,
    ) {
        let mut alerts: BTreeMap<String, Vec<Vmid>> = BTreeMap::new();
        for &vmid in vmids {
            let outcome = visit(vmid, node, policy, loaded.contains(&vmid));
            match self
                .complaints
                .about(&format!("bring CT {vmid} in line with the policy"), outcome)
            {
                Some(Visit::Done(findings)) => match describe(&findings) {
                    Some(text) if self.told.get(&vmid) == Some(&text) => {}
                    Some(text) => {
                        self.told.insert(vmid, text.clone());
                        alerts.entry(text).or_default().push(vmid);
                    }
                    None => drop(self.told.remove(&vmid)),
                },
                Some(Visit::Later) => self.schedule.visit_by(vmid, Instant::now() + SETTLE),
                None => self.schedule.visit_by(vmid, Instant::now() + RETRY),
            }
        }
        for (text, vmids) in alerts {
            mail::alert("policy", &vmids, Kind::Policy, &text);
        }
    }

    fn work(&mut self, due: Due) -> Result<()> {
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
                self.schedule.keep(vmid);
            } else if loaded.contains(&vmid) || recorded.contains(&vmid) {
                self.retire_in_time(vmid);
            } else {
                self.schedule.keep(vmid);
                self.told.remove(&vmid);
            }
        }
        vmids.retain(|vmid| running.contains(vmid));
        let must_check_network = due.surroundings && !recorded.is_empty();
        if vmids.is_empty() && !must_check_network {
            return Ok(());
        }
        // Every container becomes due again once the policy has been read.
        let Some(policy) = self.schedule.policy().cloned() else {
            return Ok(());
        };
        let node = gather::node_with(policy.parse())?;
        if self.schedule.saw_surroundings(&node.around) {
            vmids = running;
        }
        self.visit_all(&vmids, &node, &policy, &loaded);
        Ok(())
    }

    fn round(&mut self) -> Result<()> {
        let polled = if self.schedule.take_poll(Instant::now()) {
            self.poll()
        } else {
            Ok(())
        };
        let due = self.schedule.take_due(Instant::now());
        if due.surroundings || due.everything {
            self.cluster.forget_own_networks();
        }
        if due != Due::default() {
            let is_sweep = due.everything;
            let outcome = self.work(due);
            // Record the history after updating the rules, because it may have to wait for the
            // cluster lock.
            if is_sweep && let Some(policy) = self.schedule.policy() {
                self.complaints
                    .about("record the policy's history", policy.record_history());
            }
            outcome.inspect_err(|_| self.schedule.sweep_by(Instant::now() + POLL))?;
        }
        polled
    }
}

/// Runs the planner thread.
pub fn run(triggers: &Receiver<Cue>) -> Result<Infallible> {
    let mut planner = Planner {
        schedule: Schedule::new(Instant::now()),
        told: BTreeMap::new(),
        cluster: ClusterWatch::default(),
        complaints: Complaints::default(),
    };
    loop {
        let outcome = planner.round();
        planner
            .complaints
            .about("apply the policy (the current rules stay loaded)", outcome);
        match triggers.recv_timeout(
            planner
                .schedule
                .next_wake()
                .saturating_duration_since(Instant::now()),
        ) {
            Ok(first) => {
                for trigger in [first].into_iter().chain(triggers.try_iter()) {
                    planner.schedule.cue(trigger, Instant::now());
                }
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => bail!("the repair thread has stopped"),
        }
    }
}
