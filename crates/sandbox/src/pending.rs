//! The `pending` command. Lists the targets that a container or one of its runs was denied, and
//! that the admin has neither allowed nor dismissed.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use serde::Serialize;

use agentguard_admin::change::steps::Steps;
use agentguard_admin::change::summary::Summary;
use agentguard_guard::node::filter::denial_log;
use agentguard_guard::node::host::service;
use agentguard_guard::node::log::{journal, ledger};
use agentguard_guard::{admins, gather};
use agentguard_plan::judge::assess::Assessment;
use agentguard_plan::judge::denials::{ProtectedHosts, withdraw_unsafe_suggestion};
use agentguard_plan::judge::facts::{Container, Node};
use agentguard_plan::judge::identity::Identity;
use agentguard_plan::model::container_id::ContainerId;
use agentguard_plan::model::event::EventKind;
use agentguard_plan::model::pending::{DenialLedger, DeniedTarget, drop_oldest};
use agentguard_plan::model::plan::NetworkPlan;
use agentguard_plan::policy::arguments;
use agentguard_pve::id::Vmid;
use agentguard_sys::clock;

use crate::run::record::RunRecord;
use crate::run::store as runs;

/// A target that was denied, and that awaits a decision.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct PendingTarget {
    pub target: String,
    /// The number of denied lookups or packets.
    pub count: u64,
    /// The time of the first denial, in seconds since the epoch.
    pub first: i64,
    pub last: i64,
    /// The argument to `agentguard allow` that permits the target, or `None` if it must not be
    /// suggested.
    pub allow: Option<String>,
    /// Whether `allow` is a value for `--inbound`.
    pub inbound: bool,
    /// The numbers of the runs that were denied the target.
    pub runs: Vec<u64>,
}

/// The pending targets of one container, the most recently denied first.
#[derive(Serialize)]
pub struct ContainerPending {
    pub vmid: Vmid,
    pub pending: Vec<PendingTarget>,
}

/// The result of `pending`.
#[derive(Serialize)]
pub struct PendingReport {
    pub containers: Vec<ContainerPending>,
}

/// The denials of a container and its runs that no recorded decision hides.
#[derive(Default)]
struct Undecided {
    targets: BTreeMap<String, DeniedTarget>,
    runs: BTreeMap<String, Vec<u64>>,
}

impl Undecided {
    fn merge(own: &DenialLedger, runs: impl Iterator<Item = (u64, DenialLedger)>) -> Self {
        let mut all = Self {
            targets: own.targets.clone(),
            runs: BTreeMap::new(),
        };
        for (number, ledger) in runs {
            for (target, denied) in ledger.targets {
                if own.has_decided(&target, &denied) {
                    continue;
                }
                all.runs.entry(target.clone()).or_default().push(number);
                match all.targets.get_mut(&target) {
                    Some(known) => known.merge(denied),
                    None => drop(all.targets.insert(target, denied)),
                }
            }
        }
        all
    }

    fn read(id: ContainerId, history: &[RunRecord]) -> Self {
        let own = ledger::read(id).unwrap_or_else(|| DenialLedger::new(id));
        let runs = history.iter().filter(|run| run.source == id);
        Self::merge(
            &own,
            runs.filter_map(|run| Some((run.number, runs::denials(run)?))),
        )
    }

    /// Returns the denials that the container's policy does not allow yet.
    fn pending(node: &Node, container: &Container, history: &[RunRecord]) -> Self {
        let Some(id) = Identity::of(container, &node.policy).known_id() else {
            return Self::default();
        };
        let mut all = Self::read(id, history);
        if !all.targets.is_empty() {
            let plan = current_plan(node, container);
            all.targets.retain(|_, denied| denied.needs_entry(&plan));
            drop_oldest(&mut all.targets);
        }
        all
    }

    /// Builds the list. Without `protected`, any address could be an admin's, so none is suggested.
    fn into_list(mut self, protected: Option<&ProtectedHosts>) -> Vec<PendingTarget> {
        let mut list = Vec::new();
        for (target, denied) in self.targets {
            let last = denied.latest.time;
            let inbound = denied.is_inbound();
            let event = denied.latest;
            let allow = match protected {
                _ if inbound => event.fix.map(|_| target.clone()),
                Some(protected) => withdraw_unsafe_suggestion(event, protected).allow,
                None => event.allow.filter(|_| event.destination.is_none()),
            };
            list.push(PendingTarget {
                runs: self.runs.remove(&target).unwrap_or_default(),
                target,
                count: denied.count,
                first: denied.first,
                last,
                allow,
                inbound,
            });
        }
        list.sort_by_key(|pending| Reverse(pending.last));
        list
    }
}

/// Returns what the policy allows now. A quarantine is ignored, because it decides no target.
fn current_plan(node: &Node, container: &Container) -> NetworkPlan {
    let container = Container {
        is_quarantined: false,
        ..container.clone()
    };
    let assessment = Assessment::of_network(node, &container, &container.config.current);
    assessment.network.at(clock::now()).into_owned()
}

/// Returns the pending targets of one container, or of each guarded container on this node. In the
/// latter case, the copy of a run is listed only as part of its source.
pub fn report(only: Option<Vmid>) -> Result<PendingReport> {
    let node = gather::node()?;
    let history = runs::all();
    let containers = match only {
        Some(vmid) => vec![gather::guarded_container(vmid)?],
        None => {
            let mut all = gather::guarded_on(&node.name)?;
            all.retain(|container| {
                let id = Identity::of(container, &node.policy).id;
                history.iter().all(|run| run.copy_id() != Some(id))
            });
            all
        }
    };
    let mut protected = None;
    let mut report = Vec::new();
    for container in containers {
        if !service::is_running() {
            // The stored denials can be listed even if the latest ones cannot be written.
            let _ = denial_log::flush(container.vmid);
        }
        let undecided = Undecided::pending(&node, &container, &history);
        let mut events = undecided.targets.values().map(|denied| &denied.latest);
        if events.any(|event| event.destination.is_some() && event.allow.is_some()) {
            protected.get_or_insert_with(|| admins::protected(&node).ok());
        }
        report.push(ContainerPending {
            vmid: container.vmid,
            pending: undecided.into_list(protected.as_ref().and_then(Option::as_ref)),
        });
    }
    Ok(PendingReport { containers: report })
}

/// Returns the pending targets of a guarded container on this node, the most recently denied first.
pub fn list(vmid: Vmid) -> Result<Vec<PendingTarget>> {
    let containers = report(Some(vmid))?.containers;
    Ok(containers.into_iter().flat_map(|it| it.pending).collect())
}

/// Returns the number of pending targets of each guarded container on this node.
pub fn counts() -> Result<BTreeMap<Vmid, usize>> {
    let node = gather::node()?;
    let history = runs::all();
    let count = |container: Container| {
        let pending = Undecided::pending(&node, &container, &history);
        (container.vmid, pending.targets.len())
    };
    Ok(gather::guarded_on(&node.name)?
        .into_iter()
        .map(count)
        .collect())
}

/// Records that the targets which the policy now allows are decided, so that their earlier denials
/// stay hidden after the entry has expired or was revoked.
pub(crate) fn record_approvals(vmid: Vmid) -> Result<()> {
    let node = gather::node()?;
    let container = gather::guarded_container(vmid)?;
    let Some(id) = Identity::of(&container, &node.policy).known_id() else {
        return Ok(());
    };
    let history = runs::all();
    let plan = current_plan(&node, &container);
    let approved = || {
        let mut targets = Undecided::read(id, &history).targets;
        targets.retain(|_, denied| !denied.needs_entry(&plan));
        targets
    };
    if plan.nics.is_empty() || approved().is_empty() {
        return Ok(());
    }
    // Repeated denials are logged up to a minute late, and would then look like new ones.
    let active = history
        .iter()
        .filter(|run| run.source == id && run.is_active());
    for vmid in active.filter_map(RunRecord::vmid).chain([vmid]) {
        let _ = denial_log::flush(vmid);
    }
    let targets = approved();
    ledger::update(id, |ledger| {
        for target in targets.keys() {
            ledger.approve(target, clock::now());
        }
    })
}

/// The result of `pending --dismiss`.
#[derive(Serialize)]
pub struct Dismissal {
    pub vmid: Vmid,
    pub target: String,
}

impl Summary for Dismissal {
    fn summary(&self) -> String {
        let Self { vmid, target } = self;
        format!("CT {vmid}: {target} stays blocked, and is no longer listed as pending")
    }
}

/// Returns the targets that the admin may mean by `text`, the most literal first.
fn spellings(text: &str) -> Vec<String> {
    let text = text.trim();
    let mut all = vec![text.to_owned()];
    if let Ok(entry) = arguments::inbound(text.trim_start_matches("inbound ")) {
        all.push(entry.to_string());
    } else if let Ok(entry) = arguments::target(text) {
        all.extend(["", "/tcp", "/udp", " (icmp)"].map(|suffix| format!("{entry}{suffix}")));
    }
    all
}

/// Removes a target from the list, also for its future denials. The target stays blocked.
pub fn dismiss(steps: &mut Steps, vmid: Vmid, text: &str) -> Result<Dismissal> {
    let node = gather::node()?;
    let container = gather::guarded_container(vmid)?;
    let id = Identity::of(&container, &node.policy)
        .known_id()
        .with_context(|| format!("CT {vmid} has no pending targets"))?;
    let pending = Undecided::pending(&node, &container, &runs::all()).targets;
    let stored = ledger::read(id);
    for target in spellings(text) {
        if pending.contains_key(&target) {
            steps.run(format!("dismiss {target}"), || {
                ledger::update(id, |ledger| ledger.dismiss(&target, clock::now()))?;
                journal::record(vmid, EventKind::Policy, &format!("dismissed {target}"));
                Ok(())
            })?;
        } else if !stored.as_ref().is_some_and(|it| it.is_dismissed(&target)) {
            continue;
        }
        return Ok(Dismissal { vmid, target });
    }
    bail!("that target is not pending for CT {vmid}; `agentguard pending {vmid}` lists the targets")
}

#[cfg(test)]
mod tests;
