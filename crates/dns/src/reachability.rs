//! Finds a container's resolvers that do not respond to queries from the node.

use std::collections::BTreeSet;
use std::net::IpAddr;

use agentguard_plan::model::finding::Finding;
use agentguard_plan::model::plan::NetworkPlan;
use agentguard_sys::run;

use crate::{findings, resolv_conf, upstream};

/// Tests the resolvers concurrently. A resolver that could not be tested appears in neither list.
fn test(resolvers: impl IntoIterator<Item = IpAddr>) -> findings::ResolverProbes {
    let start = |resolver| {
        Some((
            resolver,
            run::background(move || upstream::is_responsive(resolver)).ok()?,
        ))
    };
    let tests: Vec<_> = resolvers.into_iter().filter_map(start).collect();
    let mut tested = findings::ResolverProbes::default();
    for (resolver, outcome) in tests {
        match outcome.recv() {
            Ok(true) => tested.responsive.push(resolver),
            Ok(false) => tested.unresponsive.push(resolver),
            Err(_) => {}
        }
    }
    tested
}

/// Returns a finding for each plan that has an unresponsive resolver. Takes up to four seconds.
pub fn unreachable(plans: &[NetworkPlan]) -> Vec<Finding> {
    let served: Vec<_> = plans
        .iter()
        .filter(|plan| plan.uses_service_dns())
        .collect();
    if served.is_empty() {
        return Vec::new();
    }
    let mut resolvers: BTreeSet<_> = served
        .iter()
        .flat_map(|plan| &plan.forwarders)
        .copied()
        .collect();
    resolvers.extend(resolv_conf::nameservers());
    let tested = test(resolvers);
    served
        .into_iter()
        .filter_map(|plan| findings::unreachable(plan, &tested))
        .collect()
}

/// Like [`unreachable()`], for one plan whose `silent` resolvers have just failed the test.
pub fn unreachable_among(plan: &NetworkPlan, silent: &[IpAddr]) -> Option<Finding> {
    let mut others: BTreeSet<_> = plan
        .forwarders
        .iter()
        .copied()
        .chain(resolv_conf::nameservers())
        .collect();
    others.retain(|resolver| !silent.contains(resolver));
    let mut tested = test(others);
    tested.unresponsive.extend(silent);
    findings::unreachable(plan, &tested)
}
