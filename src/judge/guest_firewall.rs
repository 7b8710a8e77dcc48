//! What the admin's own part of `VMID.fw` does beside agentguard's rules, and whether Proxmox applies any of it.

use std::net::Ipv4Addr;

use super::lockout::skipped_lines;
use crate::model::facts::{config_file, firewall_file, ipv4};
use crate::model::finding::{Finding, Id};
use crate::model::mark::TAG;
use crate::model::net::{AllowEntry, Net, Protocol};
use crate::model::plan::{Egress, NetworkPlan};
use crate::model::text::{join, shell_word};
use crate::pve::container::Section;
use crate::pve::firewall::{
    Action, Addresses, Backend, Direction, GuestFirewall, NodeFirewall, Rule, Service,
};
use crate::pve::id::Vmid;
use crate::pve::property::Nic;

/// Limits the warnings, because they go to the task log.
const MAX_SHOWN: usize = 10;

pub fn is_ours(rule: &Rule) -> bool {
    rule.comment.as_ref().is_some_and(|comment| comment.starts_with(TAG))
}

/// Which of Proxmox's switches keep it from applying `VMID.fw`. agentguard sets the file's own `enable`.
pub fn switches_off(section: &Section, node: &NodeFirewall) -> Vec<String> {
    let mut off = Vec::new();
    if !node.enabled() {
        off.push("the datacenter firewall is off".into());
    }
    for entry in section.numbered("net") {
        if Nic::parse(entry).is_ok_and(|nic| !nic.firewall) {
            off.push(format!("{} lacks firewall=1", entry.key));
        }
    }
    off
}

pub fn judge(
    plan: &NetworkPlan,
    section: &Section,
    guest: &GuestFirewall,
    node: &NodeFirewall,
) -> Vec<Finding> {
    let vmid = plan.vmid;
    let mut findings = skipped_lines(guest.skipped());
    let accepts =
        guest.rules().filter(|rule| rule.enabled && rule.action == Action::Accept && !is_ours(rule));
    for rule in accepts.filter(|rule| !can_take_effect(rule, plan)).take(MAX_SHOWN) {
        let key = if rule.direction == Direction::In { "inbound" } else { "allow" };
        let finding =
            Finding::warn(Id::RuleWithoutEffect, format!("the rule `{}` cannot take effect", rule.text))
                .at(&*rule.file, Some(rule.line))
                .because(
                    "rules in the Proxmox firewall can block more, but cannot allow what agentguard blocks",
                )
                .fix(format!("remove it, or add it to `{key}` under [container.{vmid}] in the policy"));
        findings.push(finding);
    }
    if node.backend() == Backend::Nftables {
        findings.extend(stops_nftables(vmid, section));
    }
    let off = switches_off(section, node);
    if !off.is_empty() && !plan.nics.is_empty() {
        let message = format!("the kernel rules confine it alone, without Proxmox's layer: {}", join(off));
        findings.push(Finding::note(Id::ProxmoxLayerOff, message).at(firewall_file(vmid), None));
    }
    findings
}

/// Once a container has a firewall file, proxmox-firewall reads its NICs too, more strictly than `pct` does.
fn stops_nftables(vmid: Vmid, section: &Section) -> impl Iterator<Item = Finding> {
    section.numbered("net").filter_map(move |entry| {
        let key = &entry.key;
        let fix = if key == "net31" {
            "give the NIC a number from 0 to 30".into()
        } else if entry.value.split(',').any(|part| part == "type=veth") {
            return None;
        } else {
            format!("pct set {vmid} --{key} {}", shell_word(&format!("{},type=veth", entry.value)))
        };
        let message =
            format!("proxmox-firewall cannot read {key}, and would stop updating this node's firewall");
        Some(
            Finding::refuse(Id::NicUnreadable, message)
                .key(key)
                .at(config_file(vmid), Some(entry.line))
                .fix(fix),
        )
    })
}

/// Whether the plan lets through anything that this rule accepts.
fn can_take_effect(rule: &Rule, plan: &NetworkPlan) -> bool {
    let peers = if rule.direction == Direction::In { &rule.source } else { &rule.destination };
    let ranges: Vec<(Ipv4Addr, Ipv4Addr)> = match peers {
        Addresses::Only(set) => {
            set.ranges().filter_map(|(first, last)| ipv4(first).zip(ipv4(last))).collect()
        }
        Addresses::Any | Addresses::Unknown => vec![(Net::ALL.first(), Net::ALL.last())],
    };
    let opens = |allowed: AllowEntry| {
        ranges.iter().any(|&(first, last)| first <= allowed.net.last() && allowed.net.first() <= last)
            && rule.services().any(|service| shares_service(allowed, service))
    };
    if rule.direction == Direction::In {
        return plan.inbound.iter().any(|entry| opens(entry.as_allow_entry()));
    }
    let is_local = |&(first, last): &(Ipv4Addr, Ipv4Addr)| {
        plan.local_nets().any(|net| net.contains(first) && net.contains(last))
    };
    let dhcp_dns = plan.nics.iter().filter_map(|nic| plan.dhcp_resolver_net(nic)).map(AllowEntry::dns);
    (plan.egress != Egress::None && !ranges.iter().all(is_local))
        || plan.openings().chain(dhcp_dns).any(opens)
}

fn shares_service(allowed: AllowEntry, service: &Service) -> bool {
    let protocol = |own: Protocol| service.protocol.is_none_or(|number| number == own.number());
    let ports = match (allowed.ports, &service.ports) {
        (Some(own), Some(ranges)) => {
            ranges.iter().any(|range| *range.start() <= own.last() && own.first() <= *range.end())
        }
        _ => true,
    };
    allowed.is_whole() || (allowed.protocols().any(protocol) && ports)
}
