//! Updates a container's rules to match its config and the policy, between starts.

use std::time::Duration;

use anyhow::Result;

use agentguard_plan::judge::facts::Container;
use agentguard_plan::judge::identity::known_ids;
use agentguard_plan::model::finding::Finding;
use agentguard_plan::model::plan::NetworkPlan;
use agentguard_plan::policy::AccessEntry;
use agentguard_pve::id::Vmid;

use crate::gather;
use crate::held_lock::HeldLock;
use crate::node::container::quarantine_flag;
use crate::permit::{Facts, LockedContainer};

/// The result of [`reconcile`].
pub struct Reconciled {
    /// The active plan, or the one that would be active if the container were running.
    pub plan: NetworkPlan,
    /// If any of these findings invalidates the new plan, the last good rules were kept.
    pub findings: Vec<Finding>,
}

/// Evaluates the facts and applies the plan to the kernel and `VMID.fw`. The `revoked` entries are
/// blocked even if the policy cannot be trusted.
pub fn reconcile(facts: &Facts<impl HeldLock>, revoked: &[AccessEntry]) -> Result<Reconciled> {
    let (findings, permit) = facts.judge_change(revoked);
    HeldLock::enforce(&permit)?;
    HeldLock::write_firewall(&permit)?;
    Ok(Reconciled {
        plan: permit.approved().network().clone(),
        findings,
    })
}

/// Copies a quarantine from this node's flag into the mark, also if someone has removed it there.
/// Does nothing if another process holds the container's lock.
pub fn record_quarantine(vmid: Vmid) -> Result<()> {
    let is_marked = |container: &Container| {
        container
            .readable_mark()
            .is_some_and(|mark| mark.quarantined)
    };
    let container = gather::container(vmid)?;
    let is_unbound = quarantine_flag::is_set(vmid, &[]);
    if !container.is_quarantined || (is_marked(&container) && !is_unbound) {
        return Ok(());
    }
    let Some(locked) = LockedContainer::take_with_timeout(vmid, Duration::ZERO)? else {
        return Ok(());
    };
    let facts = Facts::gather(&locked)?;
    if !facts.container().is_quarantined {
        return Ok(());
    }
    reconcile(&facts, &[])?;
    let container = gather::container(vmid)?;
    if let Some(id) = known_ids(&container)
        .first()
        .filter(|_| is_marked(&container))
    {
        quarantine_flag::bind(*id)?;
    }
    Ok(())
}
