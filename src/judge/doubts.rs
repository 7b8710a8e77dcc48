//! Warnings about entries of the policy that cannot be meant, on any network or on this one.

use super::facts::Node;
use super::identity::{Identity, Owner};
use crate::model::facts::{POLICY_FILE, Surroundings, ipv4};
use crate::model::finding::{Finding, Id};
use crate::model::net::Net;
use crate::policy::{Effective, Place, without_entry};
use crate::pve::container::Section;
use crate::pve::id::Vmid;
use crate::pve::property::Nic;

pub fn judge(node: &Node, identity: &Identity, section: &Section) -> Vec<Finding> {
    let vmid = identity.id.vmid;
    let mut findings = match identity.owner {
        Owner::Earlier => node.policy.global_warnings().to_vec(),
        _ => node.policy.warnings(vmid),
    };
    let nics: Vec<_> = section.numbered("net").filter_map(|entry| Nic::parse(entry).ok()).collect();
    let defaults = node.policy.defaults();
    let mut more = idle_public(vmid, &identity.policy, &defaults, &nics, &node.around);
    more.extend(bad_gateway(vmid, &identity.policy, &defaults, &nics));
    more.retain(|new| findings.iter().all(|old| old.key != new.key));
    findings.extend(more);
    findings
}

fn warning(key: &str, problem: &str, fix: String) -> Finding {
    let finding = Finding::warn(Id::DoubtfulEntry, format!("policy key `{key}`: {problem}"));
    finding.key(key).at(POLICY_FILE, None).fix(fix)
}

/// Entries of `public` of which every address stays blocked.
fn idle_public(
    vmid: Vmid,
    policy: &Effective,
    defaults: &Effective,
    nics: &[Nic],
    around: &Surroundings,
) -> Vec<Finding> {
    let of_node = around
        .addresses
        .iter()
        .filter_map(|own| Some(Net::new(ipv4(own.network.ip())?, own.network.prefix())));
    let attached: Vec<Net> =
        of_node.chain(nics.iter().filter_map(|nic| nic.address.map(Net::from))).collect();
    let mut findings = Vec::new();
    for &entry in &policy.public {
        let is_default = defaults.public.contains(&entry);
        // A container may well deny what the defaults count as internet.
        let denied = if is_default { &defaults.deny } else { &policy.deny };
        let problem = if let Some(net) = denied.iter().find(|net| net.covers(entry)) {
            format!("{entry} has no effect, because `deny` has {net}")
        } else if let Some(net) = attached.iter().find(|net| net.covers(entry)) {
            format!(
                "{entry} has no effect, because the node or the container is on {net}; use `allow` for a host there"
            )
        } else {
            continue;
        };
        let place = if is_default { Place::Defaults } else { Place::Container(vmid) };
        let beside =
            policy.public.iter().filter(|net| **net != entry && defaults.public.contains(net) == is_default);
        let rest: Vec<_> = beside.map(Net::to_string).collect();
        findings.push(warning("public", &problem, without_entry(place, "public", &rest)));
    }
    findings
}

fn bad_gateway(vmid: Vmid, policy: &Effective, defaults: &Effective, nics: &[Nic]) -> Option<Finding> {
    let gateway = policy.gateway?;
    let is_default = defaults.gateway == Some(gateway);
    let without_gateway: Vec<_> = nics.iter().filter(|nic| nic.gateway.is_none()).collect();
    let could_use = |nic: &&Nic| {
        let Some(own) = nic.address else { return true };
        let is_host = own.contains(gateway) && gateway != own.network() && gateway != own.broadcast();
        gateway != own.ip() && (is_host || own.prefix() >= 31)
    };
    let problem = if without_gateway.is_empty() {
        if is_default || nics.iter().any(|nic| nic.gateway == Some(gateway)) {
            return None;
        }
        format!("{gateway} has no effect, because every NIC has gw= in the container's config")
    } else if without_gateway.iter().any(could_use) {
        return None;
    } else {
        format!("{gateway} is not another host on the container's subnet")
    };
    let place = if is_default { Place::Defaults } else { Place::Container(vmid) };
    Some(warning("gateway", &problem, without_entry(place, "gateway", &[])))
}
