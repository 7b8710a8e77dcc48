//! `doctor`: problems that would show up later. Changes nothing.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;

use super::status::{Kernel, Status, status};
use crate::guard::admins::AdminAccess;
use crate::guard::gather;
use crate::judge::assess::Assessment;
use crate::judge::facts::{Container, Node};
use crate::judge::forwarding::foreign_drops;
use crate::judge::snapshots::ADD_STORAGE;
use crate::judge::{health, lockout};
use crate::model::facts::{BINARY, HOOKSCRIPT, SERVICE};
use crate::model::finding::{Finding, Id, Severity};
use crate::model::text::shell_word;
use crate::node::container::lxc;
use crate::node::dns::reach;
use crate::node::filter::records;
use crate::node::host::forwarding;
use crate::node::host::trial::REVERT_UNIT;
use crate::node::host::{service, surroundings, systemd};
use crate::node::proxmox::{cluster_lock, pct, peers, pmxcfs};
use crate::pve::firewall::GuestFirewall;
use crate::pve::logs;
use crate::pve::property::Nic;
use crate::sys::files;

fn installation(node: &Node) -> Vec<Finding> {
    let mut findings = Vec::new();
    findings.extend(lxc::missing_hook_file().map(health::missing_hook_file));
    let snippet = node.storages.snippet(HOOKSCRIPT).unwrap_or_default();
    if files::bounded(&snippet, |link| link.canonicalize()).ok() != Path::new(BINARY).canonicalize().ok() {
        let link = shell_word(&snippet.to_string_lossy());
        let finding = Finding::refuse(Id::Snippet, format!("{HOOKSCRIPT} does not lead to {BINARY}"));
        findings.push(finding.fix(format!("move away whatever is there, then: ln -s {BINARY} {link}")));
    }
    if !service::is_up() || !systemd::is_enabled(SERVICE) {
        let message = format!("{} is not running, or not enabled", SERVICE);
        let finding = Finding::warn(Id::Service, message).because(
            "without it, flushed rules are not loaded again, and no name resolves under an allowlist",
        );
        findings.push(finding.fix(format!("systemctl enable --now {}", SERVICE)));
    }
    if !systemd::is_enabled(REVERT_UNIT) {
        let finding = Finding::warn(
            Id::Service,
            format!("{REVERT_UNIT} is not enabled, and `datacenter enable` needs it"),
        );
        findings.push(finding.fix(format!("systemctl enable {REVERT_UNIT}")));
    }
    findings
}

fn firewall(node: &Node) -> Result<Vec<Finding>> {
    let firewall = gather::firewall(node)?;
    let admins = AdminAccess::discover(node, &[])?;
    let mut findings =
        lockout::judge(&firewall, &admins.who, &admins.ssh_ports, !node.policy.lockout_only_warns);
    findings.extend(health::hosts_file(&node.name, &surroundings::resolve([&*node.name])?.0, &node.around));
    if !firewall.enabled() {
        let finding =
            Finding::note(Id::DatacenterOff, "the datacenter firewall is off, so there is no second layer");
        findings.push(finding.fix("agentguard datacenter enable"));
    }
    Ok(findings)
}

fn storage(node: &Node, containers: &[Container]) -> Result<Vec<Finding>> {
    let storages = pct::storages(&node.name)?;
    let used: BTreeSet<_> =
        containers.iter().flat_map(|container| health::storages_of(&container.config)).collect();
    let in_use = storages.iter().filter(|status| used.contains(&*status.storage));
    let mut findings: Vec<_> =
        in_use.filter_map(|status| health::space(&status.storage, status.avail, status.total)).collect();
    let can_snapshot =
        |id: &str| node.storages.get(id).is_some_and(|storage| storage.can_snapshot() != Some(false));
    if !storages.iter().any(|status| status.takes("rootdir") && can_snapshot(&status.storage)) {
        let finding = Finding::warn(Id::NoSnapshotStorage, "no storage on this node can snapshot containers");
        findings.push(finding.fix(ADD_STORAGE));
    }
    Ok(findings)
}

fn container(node: &Node, container: &Container, clustered: bool) -> Result<Vec<Finding>> {
    let vmid = container.vmid;
    let config = &container.config;
    let start = gather::start_facts(node, container);
    let mut findings = Assessment::of_start(node, container, &config.next_start(), &start).findings;
    // The datacenter's switch has a finding of its own.
    findings.retain(|finding| finding.severity != Severity::Note);
    let nics =
        config.current.numbered("net").filter(|entry| Nic::parse(entry).is_ok_and(|nic| !nic.firewall));
    findings.extend(nics.map(|entry| {
        let finding = Finding::note(
            Id::NicFirewallOff,
            format!("{} lacks firewall=1, so it has no second layer", entry.key),
        );
        finding.fix(format!("agentguard enable {vmid}"))
    }));
    if matches!(container.mark, Ok(Some(_))) {
        let file = container.firewall.as_deref().unwrap_or_default();
        if !GuestFirewall::read(file, &gather::firewall(node)?).enabled() {
            let finding = Finding::warn(Id::GuestFirewallOff, "its firewall is switched off in its options");
            findings.push(finding.fix(format!("agentguard enable {vmid}")));
        }
    }
    let has_task = logs::has_running_task(&files::tail("/var/log/pve/tasks/active", 256 << 10), vmid);
    findings.extend(health::stale_lock(vmid, config, has_task));
    let managed = files::read_text("/etc/pve/ha/resources.cfg")?;
    let under_ha = managed.lines().any(|line| {
        line.split_once(':').is_some_and(|(kind, id)| kind == "ct" && id.trim() == vmid.to_string())
    });
    if clustered {
        findings.extend(health::migration(vmid, config, &node.storages, under_ha));
    }
    Ok(findings)
}

/// A check that cannot run is a finding, and the others still do.
fn or_failure(what: &str, findings: Result<Vec<Finding>>) -> Vec<Finding> {
    findings.unwrap_or_else(|error| {
        vec![
            Finding::warn(Id::Unchecked, format!("could not check {what}"))
                .because(format!("{error:#}"))
                .fix("fix that, and run this again"),
        ]
    })
}

fn kernel() -> Result<Vec<Finding>> {
    let finding = |status: Status| {
        let vmid = status.vmid;
        Some(match status.kernel {
            Kernel::Unconfined => {
                Finding::refuse(Id::Unconfined, format!("CT {vmid} runs without its kernel rules"))
                    .fix(format!("agentguard enable {vmid}"))
            }
            Kernel::Outdated => {
                Finding::warn(Id::Outdated, format!("CT {vmid} runs under rules older than its policy")).fix(
                    format!("fix what `agentguard check {vmid}` refuses, then: agentguard enable {vmid}"),
                )
            }
            _ => return None,
        })
    };
    Ok(status(None)?.into_iter().filter_map(finding).collect())
}

/// Once for each bridge.
fn forward_drops(node: &Node, containers: &[Container]) -> Vec<Finding> {
    let forwarding = forwarding::gather();
    let entries = containers.iter().flat_map(|container| container.config.current.numbered("net"));
    let nics = entries.filter_map(|entry| Nic::parse(entry).ok());
    let mut findings: Vec<_> = nics.flat_map(|nic| foreign_drops(&forwarding, &nic, &node.around)).collect();
    // The fix for a NIC with firewall=1 is the longer one, and serves the others too.
    findings.sort_by_key(|finding| (finding.message.clone(), Reverse(finding.fix.as_ref().map(String::len))));
    findings.dedup_by_key(|finding| finding.message.clone());
    findings
}

pub fn doctor() -> Result<Vec<Finding>> {
    let node = gather::node()?;
    let containers = gather::guarded_on(&node.name)?;
    let members = peers::members()?;
    let guests = pmxcfs::guests()?;
    let mut findings = installation(&node);
    findings.extend(node.policy.global_errors().iter().cloned());
    findings.extend_from_slice(node.policy.global_warnings());
    if !pmxcfs::has_quorum() {
        findings.push(health::no_quorum());
    }
    findings.extend(or_failure("the firewall", firewall(&node)));
    findings.extend(or_failure("the storage", storage(&node, &containers)));
    findings.extend(or_failure("the kernel rules", kernel()));
    let running = containers.iter().filter_map(|container| records::running(container.vmid));
    findings.extend(reach::unreachable(&running.map(|record| record.plan).collect::<Vec<_>>()));
    findings.extend(forward_drops(&node, &containers));
    findings.extend(cluster_lock::stale().into_iter().map(|path| {
        Finding::warn(Id::StaleLock, format!("the lock {path} has been held for over two minutes"))
            .fix(format!("rmdir {}", shell_word(&path)))
    }));
    let is_gone = |vmid: &_| guests.get(vmid).is_none_or(|guest| guest.kind != "lxc");
    findings.extend(
        node.policy.containers().filter(is_gone).map(|vmid| health::orphaned_policy(vmid, &node.policy)),
    );
    for (name, member) in members.iter().filter(|(name, _)| **name != node.name) {
        let version = if member.online == 1 {
            peers::version(name, member).map_err(|e| format!("{e:#}"))
        } else {
            Err("it is offline".into())
        };
        findings.extend(health::peer(name, version));
    }
    let general = findings.clone();
    for own in &containers {
        let found = or_failure("it", container(&node, own, members.len() > 1));
        let new = found.into_iter().filter(|finding| !general.contains(finding));
        findings.extend(
            new.map(|finding| Finding {
                message: format!("CT {}: {}", own.vmid, finding.message),
                ..finding
            }),
        );
    }
    Ok(findings)
}
