//! Brings a container's rules in line with its config and the policy, between its starts.

use anyhow::Result;

use super::apply;
use super::permit::Facts;
use crate::model::finding::Finding;
use crate::model::plan::NetworkPlan;
use crate::policy::Opening;

pub struct Reconciled {
    /// The plan that is in force, or would be.
    pub plan: NetworkPlan,
    /// With any that spoils the plan, the last good rules stayed.
    pub findings: Vec<Finding>,
}

/// What is `revoked` is closed even if the policy cannot be trusted.
pub fn reconcile(facts: &Facts, revoked: &[Opening]) -> Result<Reconciled> {
    let (findings, permit) = facts.judge_change(revoked);
    apply::enforce(&permit)?;
    apply::write_firewall(&permit)?;
    Ok(Reconciled { plan: permit.approved().network().clone(), findings })
}
