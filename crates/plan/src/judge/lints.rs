//! Lints for policy entries that are probably mistakes, either in general or on this network.

use agentguard_pve::container::ConfigSection;
use agentguard_pve::property::Nic;

use super::facts::Node;
use super::identity::Identity;
use crate::model::facts::{NodeNetwork, POLICY_FILE, ipv4};
use crate::model::finding::{Finding, Id};
use crate::model::fix::CommandLine;
use crate::model::net::Net;
use crate::policy::{EffectivePolicy, SectionPath, replace_list_command};

/// The policy sections that apply, lowest precedence first, each with the effective policy up to
/// and including that section.
type Layers = [(SectionPath, EffectivePolicy)];

/// Returns the lint warnings for a container's policy.
pub fn judge(node: &Node, identity: &Identity, section: &ConfigSection) -> Vec<Finding> {
    let vmid = identity.id.vmid;
    let mut findings = node
        .policy
        .warnings(identity.section(), identity.inherited.as_ref());
    let nics: Vec<_> = Nic::all_in(section).collect();
    let mut layers = vec![(SectionPath::Defaults, node.policy.defaults())];
    if let Some(name) = &identity.policy.profile {
        layers.push((
            SectionPath::Profile(name.clone()),
            node.policy.resolve(None, Some(name)),
        ));
    }
    layers.push((SectionPath::Container(vmid), identity.policy.clone()));
    let mut more = ineffective_public(&identity.policy, &layers, &nics, &node.environment);
    more.extend(bad_gateway(&identity.policy, &layers, &nics));
    more.retain(|new| findings.iter().all(|old| old.key != new.key));
    findings.extend(more);
    findings
}

fn warning(key: &str, problem: &str, fix: CommandLine) -> Finding {
    let finding = Finding::warn(Id::DoubtfulEntry, format!("policy key `{key}`: {problem}"));
    finding.key(key).at(POLICY_FILE, None).fix(fix)
}

/// Warns about `public` entries whose addresses all remain blocked.
fn ineffective_public(
    policy: &EffectivePolicy,
    layers: &Layers,
    nics: &[Nic],
    environment: &NodeNetwork,
) -> Vec<Finding> {
    let of_node = environment.addresses.iter().filter_map(|address| {
        Some(Net::new(
            ipv4(address.network.ip())?,
            address.network.prefix(),
        ))
    });
    let attached: Vec<Net> = of_node
        .chain(nics.iter().filter_map(|nic| nic.address.map(Net::from)))
        .collect();
    let source_of = |entry| {
        layers
            .iter()
            .find(|(_, layer)| layer.public.contains(&entry))
    };
    let mut findings = Vec::new();
    for &entry in &policy.public {
        let Some((place, layer)) = source_of(entry) else {
            continue;
        };
        // Check only this layer's `deny`: a container may deliberately deny a range that the
        // defaults treat as public.
        let denied = &layer.deny;
        let problem = if let Some(net) = denied.iter().find(|net| net.covers(entry)) {
            format!("{entry} has no effect, because `deny` has {net}")
        } else if let Some(net) = attached.iter().find(|net| net.covers(entry)) {
            format!(
                "{entry} has no effect, because the node or the container is on {net}; use `allow` for a host there"
            )
        } else {
            continue;
        };
        let is_sibling = |net: &&Net| {
            **net != entry && source_of(**net).is_some_and(|(source, _)| source == place)
        };
        let siblings = policy.public.iter().filter(is_sibling);
        let rest: Vec<_> = siblings.map(Net::to_string).collect();
        findings.push(warning(
            "public",
            &problem,
            replace_list_command(place, "public", &rest),
        ));
    }
    findings
}

fn bad_gateway(policy: &EffectivePolicy, layers: &Layers, nics: &[Nic]) -> Option<Finding> {
    let gateway = policy.gateway?;
    let (place, _) = layers
        .iter()
        .find(|(_, layer)| layer.gateway == Some(gateway))?;
    let is_shared = !matches!(place, SectionPath::Container(_));
    let without_gateway: Vec<_> = nics.iter().filter(|nic| nic.gateway.is_none()).collect();
    let could_use = |nic: &&Nic| {
        let Some(cidr) = nic.address else { return true };
        let is_host =
            cidr.contains(gateway) && gateway != cidr.network() && gateway != cidr.broadcast();
        gateway != cidr.ip() && (is_host || cidr.prefix() >= 31)
    };
    let problem = if without_gateway.is_empty() {
        if is_shared || nics.iter().any(|nic| nic.gateway == Some(gateway)) {
            return None;
        }
        format!("{gateway} has no effect, because every NIC has gw= in the container's config")
    } else if without_gateway.iter().any(could_use) {
        return None;
    } else {
        format!("{gateway} is not another host on the container's subnet")
    };
    Some(warning(
        "gateway",
        &problem,
        replace_list_command(place, "gateway", &[]),
    ))
}
