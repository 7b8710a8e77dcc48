//! Checks how the admin's rules in `VMID.fw` interact with agentguard's, and whether Proxmox
//! applies the file at all.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use agentguard_pve::container::ConfigSection;
use agentguard_pve::firewall::{
    Action, Addresses, Backend, FirewallRule, GuestFirewall, NodeFirewall, RuleDirection,
    ServiceMatch,
};
use agentguard_pve::id::Vmid;
use agentguard_pve::property::Nic;

use super::fixes;
use super::lockout::skipped_lines;
use crate::command;
use crate::model::entries::{AllowEntry, Inbound};
use crate::model::facts::{ProxmoxRules, config_file, firewall_file, ipv4};
use crate::model::finding::{Finding, Id};
use crate::model::fix::Fix;
use crate::model::mark::TAG;
use crate::model::net::{Net, Protocol};
use crate::model::plan::{Egress, NetworkPlan};
use crate::model::text::join;

/// Limits the warnings, because they go to the task log.
const MAX_SHOWN: usize = 10;

/// Returns whether agentguard wrote this rule.
pub fn is_agentguard_rule(rule: &FirewallRule) -> bool {
    rule.comment
        .as_ref()
        .is_some_and(|comment| comment.starts_with(TAG))
}

/// Returns the reasons why Proxmox does not apply `VMID.fw`, or an empty list if it does. The
/// file's own `enable` option is not checked, because agentguard sets it.
pub fn inactive_reasons(
    vmid: Vmid,
    section: &ConfigSection,
    node: &NodeFirewall,
    rules: &ProxmoxRules,
) -> Vec<String> {
    let mut off = Vec::new();
    if !node.enabled() {
        off.push("the datacenter firewall is off".into());
    } else if *rules == ProxmoxRules::Absent {
        off.push("Proxmox's firewall rules are not loaded".into());
    }
    for entry in section.numbered("net") {
        let Ok(nic) = Nic::parse(entry) else { continue };
        if !nic.firewall {
            off.push(format!("{} lacks firewall=1", entry.key));
        } else if matches!(rules, ProxmoxRules::For(veths) if !veths.contains(&vmid.veth(nic.index)))
        {
            off.push(format!(
                "Proxmox has not loaded the rules for {} yet",
                entry.key
            ));
        }
    }
    off
}

/// Returns a note if the Proxmox firewall is inactive for the container.
pub fn layer_off(
    plan: &NetworkPlan,
    section: &ConfigSection,
    node: &NodeFirewall,
    rules: &ProxmoxRules,
) -> Option<Finding> {
    let off = inactive_reasons(plan.vmid, section, node, rules);
    if off.is_empty() || plan.nics.is_empty() {
        return None;
    }
    let message = format!(
        "only the kernel rules confine the container, without Proxmox's layer: {}",
        join(off)
    );
    Some(Finding::note(Id::ProxmoxLayerOff, message).at(firewall_file(plan.vmid), None))
}

/// Reports skipped lines, ACCEPT rules that have no effect, and NICs that proxmox-firewall cannot
/// parse.
pub fn judge(
    plan: &NetworkPlan,
    section: &ConfigSection,
    guest: &GuestFirewall,
    node: &NodeFirewall,
) -> Vec<Finding> {
    let vmid = plan.vmid;
    let mut findings = skipped_lines(guest.skipped());
    let accepts = guest
        .rules()
        .filter(|rule| rule.enabled && rule.action == Action::Accept && !is_agentguard_rule(rule));
    for rule in accepts
        .filter(|rule| !can_take_effect(rule, plan))
        .take(MAX_SHOWN)
    {
        let finding = Finding::warn(
            Id::RuleWithoutEffect,
            format!("the rule `{}` cannot take effect", rule.text),
        )
        .at(&*rule.file, Some(rule.line))
        .because(
            "rules in the Proxmox firewall can block more, but cannot allow what agentguard blocks",
        )
        .fix(remove_or_allow(&rule, plan));
        findings.push(finding);
    }
    if node.backend() == Backend::Nftables {
        findings.extend(unparsable_nics(vmid, section));
    }
    findings
}

fn remove_or_allow(rule: &FirewallRule, plan: &NetworkPlan) -> Fix {
    let removal: Fix = match rule.called_at {
        Some(_) => "remove it from its security group, unless other guests need it".into(),
        None => fixes::delete_rule(&rule.file, &rule.text).into(),
    };
    match allow_arguments(rule, plan) {
        Some(arguments) => removal.and(Fix::run(
            "or allow it",
            command!["agentguard", "allow", plan.vmid].args(arguments),
        )),
        None => removal,
    }
}

/// Returns the arguments for `agentguard allow` that open exactly what the rule accepts. Returns
/// None if they would open more than that, or nothing.
fn allow_arguments(rule: &FirewallRule, plan: &NetworkPlan) -> Option<Vec<String>> {
    let is_inbound = rule.direction == RuleDirection::In;
    if plan.quarantined || (rule.interface.is_some() && plan.nics.len() > 1) {
        return None;
    }
    let nets = match if is_inbound {
        &rule.source
    } else {
        &rule.destination
    } {
        Addresses::Only(set) => {
            let ranges = set
                .ranges()
                .filter_map(|(first, last)| ipv4(first).zip(ipv4(last)));
            ranges
                .map(|(first, last)| unicast_net(first, last))
                .collect::<Option<_>>()?
        }
        Addresses::Any if is_inbound => vec![Net::ALL],
        _ => return None,
    };
    let mut arguments = BTreeSet::new();
    for service in rule.services() {
        let protocol = match service.protocol {
            Some(number) => Some(
                Protocol::BOTH
                    .into_iter()
                    .find(|known| known.number() == number)?,
            ),
            None => None,
        };
        if service.source_ports.is_some() {
            return None;
        }
        let ports = match &service.ports {
            Some(ranges) => {
                let parsed = ranges
                    .iter()
                    .map(|range| format!("{}-{}", range.start(), range.end()).parse().ok());
                parsed.map(|ports| ports.map(Some)).collect::<Option<_>>()?
            }
            None => vec![None],
        };
        for &net in &nets {
            for &ports in &ports {
                arguments.insert(if is_inbound {
                    let entry = Inbound {
                        ports: ports?,
                        protocol: protocol?,
                        from: net,
                    };
                    vec!["--inbound".to_owned(), entry.to_string()]
                } else {
                    let entry = AllowEntry {
                        net,
                        ports,
                        protocol,
                    };
                    vec![entry.to_string()]
                });
            }
        }
    }
    let arguments: Vec<_> = arguments.into_iter().collect();
    (1..=MAX_SHOWN)
        .contains(&arguments.len())
        .then(|| arguments.concat())
}

fn unicast_net(first: Ipv4Addr, last: Ipv4Addr) -> Option<Net> {
    let mut nets = (0..=32).map(|prefix| Net::new(first, prefix));
    nets.find(|net| {
        net.first() == first && net.last() == last && !last.is_multicast() && !last.is_broadcast()
    })
}

/// Refuses NICs that proxmox-firewall cannot parse. Once a container has a firewall file,
/// proxmox-firewall also parses its NICs, more strictly than `pct` does.
fn unparsable_nics(vmid: Vmid, section: &ConfigSection) -> impl Iterator<Item = Finding> {
    section.numbered("net").filter_map(move |entry| {
        let key = &entry.key;
        let fix: Fix = if key == "net31" {
            "give the NIC a number from 0 to 30".into()
        } else if entry.value.split(',').any(|part| part == "type=veth") {
            return None;
        } else {
            fixes::set_config(vmid, key, format!("{},type=veth", entry.value)).into()
        };
        let message = format!(
            "proxmox-firewall cannot read {key}, and would stop updating this node's firewall"
        );
        Some(
            Finding::refuse(Id::NicUnreadable, message)
                .key(key)
                .at(config_file(vmid), Some(entry.line))
                .fix(fix),
        )
    })
}

/// Returns whether the plan allows any of the traffic that this rule accepts.
fn can_take_effect(rule: &FirewallRule, plan: &NetworkPlan) -> bool {
    let peers = if rule.direction == RuleDirection::In {
        &rule.source
    } else {
        &rule.destination
    };
    let ranges: Vec<(Ipv4Addr, Ipv4Addr)> = match peers {
        Addresses::Only(set) => set
            .ranges()
            .filter_map(|(first, last)| ipv4(first).zip(ipv4(last)))
            .collect(),
        Addresses::Any | Addresses::Unknown => vec![(Net::ALL.first(), Net::ALL.last())],
    };
    let opens = |allowed: AllowEntry| {
        ranges
            .iter()
            .any(|&(first, last)| first <= allowed.net.last() && allowed.net.first() <= last)
            && rule
                .services()
                .any(|service| shares_service(allowed, service))
    };
    if rule.direction == RuleDirection::In {
        return plan
            .inbound
            .iter()
            .any(|entry| opens(entry.as_allow_entry()));
    }
    let is_local = |&(first, last): &(Ipv4Addr, Ipv4Addr)| {
        plan.local_nets()
            .any(|net| net.contains(first) && net.contains(last))
    };
    let dhcp_dns = plan
        .nics
        .iter()
        .filter_map(|nic| plan.dhcp_resolver_net(nic))
        .map(AllowEntry::dns);
    (plan.egress != Egress::None && !ranges.iter().all(is_local))
        || plan.allowed_destinations().chain(dhcp_dns).any(opens)
}

fn shares_service(allowed: AllowEntry, service: &ServiceMatch) -> bool {
    let protocol = |candidate: Protocol| {
        service
            .protocol
            .is_none_or(|number| number == candidate.number())
    };
    let ports = match (allowed.ports, &service.ports) {
        (Some(allowed_ports), Some(ranges)) => ranges.iter().any(|range| {
            *range.start() <= allowed_ports.last() && allowed_ports.first() <= *range.end()
        }),
        _ => true,
    };
    allowed.allows_all_protocols() || (allowed.protocols().any(protocol) && ports)
}
