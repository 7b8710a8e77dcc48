//! The `doctor` command. Reports problems before they cause failures, and changes nothing.

use std::cell::LazyCell;
use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use serde::Serialize;

use agentguard_dns::reachability;
use agentguard_guard::admins::AdminAccess;
use agentguard_guard::gather;
use agentguard_guard::node::container::{lxc, veths};
use agentguard_guard::node::filter::interlock::{self, BPF_FILE_SYSTEM, Unsupported};
use agentguard_guard::node::filter::records::{self, RulesetLock};
use agentguard_guard::node::host::{service, surroundings, systemd};
use agentguard_guard::node::proxmox::{cluster_lock, ha, layer, pct, peers, pmxcfs, pools};
use agentguard_plan::command;
use agentguard_plan::judge::assess::Assessment;
use agentguard_plan::judge::facts::{Container, Node, StartFacts};
use agentguard_plan::judge::free_space::StorageUsages;
use agentguard_plan::judge::snapshots::add_storage;
use agentguard_plan::judge::{self, guest_firewall, health, lockout};
use agentguard_plan::model::facts::{HOOK_BINARY, HOOKSCRIPT, ProxmoxRules, SERVICE};
use agentguard_plan::model::finding::{Finding, Id, Severity};
use agentguard_plan::model::fix::Fix;
use agentguard_plan::model::text::join;
use agentguard_plan::policy::SnapshotMode;
use agentguard_pve::disk::disks;
use agentguard_pve::firewall::GuestFirewall;
use agentguard_pve::logs;
use agentguard_pve::property::Nic;
use agentguard_sys::files;

use crate::change::settings::broken_nat;
use crate::datacenter::trial_record::REVERT_UNIT;
use crate::host_firewall::forwarding::foreign_drops;
use crate::host_firewall::{gather as forwarding, nat};
use crate::status::{RulesStatus, Status, status};

fn installation(node: &Node) -> Vec<Finding> {
    let mut findings = Vec::new();
    findings.extend(lxc::missing_hook_file().map(health::missing_hook_file));
    let snippet = node.storages.snippet(HOOKSCRIPT).unwrap_or_default();
    if files::io_with_timeout(&snippet, |link| link.canonicalize()).ok()
        != Path::new(HOOK_BINARY).canonicalize().ok()
    {
        let link = snippet.display();
        let finding = Finding::refuse(
            Id::Snippet,
            format!("{HOOKSCRIPT} does not point to {HOOK_BINARY}"),
        );
        let directory = snippet.parent().unwrap_or(&snippet).display();
        findings.push(finding.fix(Fix::run_all(
            "",
            [
                command!["mkdir", "-p", directory],
                command!["ln", "-sT", "--backup=numbered", HOOK_BINARY, link],
            ],
        )));
    }
    if !service::is_running() || !systemd::is_enabled(SERVICE) {
        let message = format!("{} is not running, or not enabled", SERVICE);
        let finding = Finding::warn(Id::Service, message).because(
            "without the service, flushed rules are not loaded again, and no name resolves under an allowlist",
        );
        findings.push(finding.fix(command!["systemctl", "enable", "--now", SERVICE]));
    }
    if !systemd::is_enabled(REVERT_UNIT) {
        let finding = Finding::warn(
            Id::Service,
            format!("{REVERT_UNIT} is not enabled, and `datacenter enable` needs it"),
        );
        findings.push(finding.fix(command!["systemctl", "enable", REVERT_UNIT]));
    }
    findings
}

fn firewall(node: &Node) -> Result<Vec<Finding>> {
    let firewall = gather::firewall(node)?;
    let admins = AdminAccess::discover(node, &[])?;
    let mut findings = lockout::judge(
        &firewall,
        &admins.admins,
        &admins.ssh_ports,
        !node.policy.lockout_only_warns,
    );
    findings.extend(health::hosts_file(
        &node.name,
        &surroundings::resolve([&*node.name])?.0,
        &node.environment,
    ));
    if !firewall.enabled() {
        let finding = Finding::note(
            Id::DatacenterOff,
            "the datacenter firewall is off, so there is no second layer",
        );
        findings.push(finding.fix(command!["agentguard", "datacenter", "enable"]));
    } else if !layer::is_loaded(&firewall) {
        findings.push(health::layer_not_loaded(firewall.backend()));
    }
    Ok(findings)
}

fn storage(node: &Node, containers: &[Container]) -> Result<Vec<Finding>> {
    let storages = pct::storages(&node.name)?;
    let volumes = containers
        .iter()
        .flat_map(|container| disks(&container.config.current));
    let used: BTreeSet<_> = volumes.map(|disk| disk.storage).collect();
    let in_use = storages
        .iter()
        .filter(|status| used.contains(&*status.storage));
    let mut findings: Vec<_> = in_use
        .filter_map(|status| health::low_space(&status.storage, status.avail, status.total))
        .collect();
    let can_snapshot = |id: &str| {
        node.storages
            .get(id)
            .is_some_and(|storage| storage.can_snapshot() != Some(false))
    };
    let has_one = storages
        .iter()
        .any(|status| status.supports("rootdir") && can_snapshot(&status.storage));
    if !has_one && node.policy.defaults().snapshots == SnapshotMode::Required {
        let finding = Finding::warn(
            Id::NoSnapshotStorage,
            "no storage on this node can snapshot containers",
        );
        findings.push(finding.fix(add_storage()));
    }
    Ok(findings)
}

/// Node-wide facts, read once and used for all containers.
struct DoctorContext {
    start: StartFacts,
    proxmox_rules: ProxmoxRules,
    nat_is_fragile: LazyCell<bool>,
    clustered: bool,
    usages: StorageUsages,
}

/// Reports why Proxmox does not apply the container's firewall rules. A disabled datacenter
/// firewall is reported separately.
fn second_layer(node: &Node, container: &Container, shared: &DoctorContext) -> Vec<Finding> {
    let vmid = container.vmid;
    let section = &container.config.current;
    let enable = command!["agentguard", "enable", vmid];
    let mut findings = broken_nat(node, vmid, section, || *shared.nat_is_fragile);
    let routed = health::routed_nics(section, &node.environment);
    for entry in section
        .numbered("net")
        .filter(|entry| Nic::parse(entry).is_ok_and(|nic| !nic.firewall))
    {
        let message = format!("{} lacks firewall=1, so it has no second layer", entry.key);
        let finding = Finding::note(Id::NicFirewallOff, message);
        findings.push(
            if routed.contains(&(entry, false)) && *shared.nat_is_fragile {
                finding
                    .because("without a conntrack zone, firewall=1 would break the node's NAT")
                    .fix(nat::zone_fix(Some(enable.clone())))
            } else {
                finding.fix(enable.clone())
            },
        );
    }
    let Ok(facts) = &shared.start.lockout else {
        return findings;
    };
    let file = container.firewall.as_deref().unwrap_or_default();
    if matches!(container.mark, Ok(Some(_)))
        && !GuestFirewall::read(file, &facts.firewall).enabled()
    {
        let finding = Finding::warn(
            Id::GuestFirewallOff,
            "its firewall is switched off in its options",
        );
        findings.push(finding.fix(enable));
    }
    if findings.is_empty()
        && container.active_rules.is_some()
        && shared.proxmox_rules != ProxmoxRules::Absent
    {
        let off =
            guest_firewall::inactive_reasons(vmid, section, &facts.firewall, &shared.proxmox_rules);
        if !off.is_empty() {
            let finding = Finding::note(
                Id::ProxmoxLayerOff,
                format!("the container has no second layer: {}", join(off)),
            );
            findings
                .push(finding.fix("that takes up to 10 s; after that, see `pve-firewall status`"));
        }
    }
    findings
}

fn container(node: &Node, container: &Container, shared: &DoctorContext) -> Result<Vec<Finding>> {
    let vmid = container.vmid;
    let config = &container.config;
    let section = config.next_start();
    let mut assessment = Assessment::of_start(node, container, &section, &shared.start);
    assessment
        .findings
        .retain(|finding| finding.severity != Severity::Note || finding.id == Id::SnapshotLine);
    assessment.predict_free_space(container, &section, &shared.usages, shared.start.now);
    let mut findings = assessment.findings;
    findings.extend(second_layer(node, container, shared));
    let has_task =
        logs::has_running_task(&files::tail("/var/log/pve/tasks/active", 256 << 10), vmid);
    findings.extend(health::stale_lock(vmid, config, has_task));
    let resource = ha::resource(vmid)?;
    findings.extend(
        resource
            .as_ref()
            .and_then(|resource| judge::ha::failed(vmid, resource)),
    );
    let under_ha = resource.is_some();
    if shared.clustered {
        findings.extend(health::migration(
            vmid,
            config,
            &node.name,
            &node.storages,
            under_ha,
        ));
    }
    Ok(findings)
}

/// Converts the failure of a check into a warning, so that the remaining checks still run.
fn findings_or_warning(what: &str, findings: Result<Vec<Finding>>) -> Vec<Finding> {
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
            RulesStatus::Unconfined => Finding::refuse(
                Id::Unconfined,
                format!("CT {vmid} runs without its kernel rules"),
            )
            .fix(command!["agentguard", "enable", vmid]),
            RulesStatus::Outdated => Finding::warn(
                Id::Outdated,
                format!("CT {vmid} runs under rules older than its policy"),
            )
            .fix(Fix::run(
                format!("fix what `agentguard check {vmid}` refuses, then"),
                command!["agentguard", "enable", vmid],
            )),
            _ if !status.full.is_empty() => {
                let message = format!(
                    "CT {vmid}: in the last ten minutes, {}",
                    status.full.join("; ")
                );
                let fix = Fix::run(
                    "find the program in the container that opens so many connections, or empty the tables",
                    command!["pct", "reboot", vmid],
                );
                Finding::warn(Id::TableFull, message).fix(fix)
            }
            _ => return None,
        })
    };
    Ok(status(None)?.into_iter().filter_map(finding).collect())
}

/// Reports when a flush of the ruleset would open the LAN.
fn missing_interlock() -> Result<Vec<Finding>> {
    let warning = |message: String| {
        Finding::warn(Id::NoInterlock, message).because(
            "without the interlock, `nft flush ruleset` opens the LAN until the service reacts",
        )
    };
    let finding = match interlock::check_support() {
        Err(Unsupported::KernelTooOld) => {
            warning("this kernel cannot run the interlock, which needs Linux 6.7".into())
                .fix("upgrade Proxmox VE, and reboot into the new kernel")
        }
        Err(Unsupported::NoBpfFileSystem) => warning(format!(
            "the interlock is off, because {BPF_FILE_SYSTEM} is not mounted"
        ))
        .fix(command!["systemctl", "restart", SERVICE]),
        Err(Unsupported::CannotLoad(error)) => warning(format!(
            "this kernel does not load the interlock: {error:#}"
        ))
        .fix("boot a Proxmox kernel without lockdown=confidentiality"),
        Ok(()) => {
            let _ruleset = RulesetLock::take()?;
            let mut findings = Vec::new();
            for vmid in records::recorded()
                .into_iter()
                .filter(|&vmid| records::running(vmid).is_some())
            {
                for (nic, _) in veths::of(vmid)?
                    .iter()
                    .filter(|(_, veth)| !interlock::is_attached(vmid, veth))
                {
                    let fix = Fix::from(command!["agentguard", "enable", vmid]).and(Fix::run(
                        "if the warning stays",
                        command!["pct", "reboot", vmid],
                    ));
                    findings
                        .push(warning(format!("CT {vmid}: net{nic} has no interlock")).fix(fix));
                }
            }
            return Ok(findings);
        }
    };
    Ok(vec![finding])
}

/// Reports other firewalls that drop the containers' forwarded traffic, once per bridge.
fn forward_drops(node: &Node, containers: &[Container]) -> Vec<Finding> {
    let forwarding = forwarding::gather();
    let nics = containers
        .iter()
        .flat_map(|container| Nic::all_in(&container.config.current));
    let mut findings: Vec<_> = nics
        .flat_map(|nic| foreign_drops(&forwarding, &nic, &node.environment))
        .collect();
    // Keep the longest fix. It is the one for a NIC with firewall=1, and also works for the other
    // NICs.
    findings.sort_by_key(|finding| {
        (
            finding.message.clone(),
            Reverse(finding.fix.as_ref().map(|fix| fix.to_string().len())),
        )
    });
    findings.dedup_by_key(|finding| finding.message.clone());
    findings
}

/// Runs all checks on this node and its guarded containers.
fn all_findings() -> Result<Vec<Finding>> {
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
    findings.extend(findings_or_warning("the firewall", firewall(&node)));
    findings.extend(findings_or_warning(
        "the storage",
        storage(&node, &containers),
    ));
    findings.extend(findings_or_warning("the kernel rules", kernel()));
    findings.extend(findings_or_warning("the interlock", missing_interlock()));
    let running = containers
        .iter()
        .filter_map(|container| records::running(container.vmid));
    findings.extend(reachability::unreachable(
        &running.map(|record| record.plan).collect::<Vec<_>>(),
    ));
    findings.extend(forward_drops(&node, &containers));
    findings.extend(cluster_lock::stale().into_iter().map(|path| {
        Finding::warn(
            Id::StaleLock,
            format!("the lock {path} has been held for over two minutes"),
        )
        .fix(command!["rmdir", path])
    }));
    let is_gone = |vmid: &_| guests.get(vmid).is_none_or(|guest| guest.kind != "lxc");
    findings.extend(
        node.policy
            .containers()
            .filter(is_gone)
            .map(|vmid| health::orphaned_policy(vmid, &node.policy)),
    );
    for (name, member) in members.iter().filter(|(name, _)| **name != node.name) {
        let version = if member.online == 1 {
            peers::version(name, member).map_err(|e| format!("{e:#}"))
        } else {
            Err("the node is offline".into())
        };
        findings.extend(health::peer(name, version));
    }
    let sections = containers.iter().map(|container| &container.config.current);
    let usages = pools::usage_of_sections(sections, &node.storages).unwrap_or_else(|error| {
        findings.extend(findings_or_warning(
            "the free space for snapshots",
            Err(error),
        ));
        StorageUsages::new()
    });
    let general = findings.clone();
    let start = gather::node_start_facts(&node);
    let mut shared = DoctorContext {
        proxmox_rules: start
            .lockout
            .as_ref()
            .map_or(ProxmoxRules::Absent, |facts| layer::loaded(&facts.firewall)),
        start,
        nat_is_fragile: LazyCell::new(nat::needs_conntrack_zone),
        clustered: members.len() > 1,
        usages,
    };
    for guarded in &containers {
        gather::add_start_facts(&mut shared.start, &node, guarded);
        let found = findings_or_warning("it", container(&node, guarded, &shared));
        let new = found
            .into_iter()
            .filter(|finding| !general.contains(finding));
        findings.extend(new.map(|finding| Finding {
            message: format!("CT {}: {}", guarded.vmid, finding.message),
            ..finding
        }));
    }
    Ok(findings)
}

/// The result of `doctor`.
#[derive(Serialize)]
pub struct DoctorReport {
    pub passed: bool,
    /// The number of findings that are more severe than a note.
    #[serde(skip)]
    pub problems: usize,
    pub findings: Vec<Finding>,
}

/// Runs all checks, and counts the problems.
pub fn doctor() -> Result<DoctorReport> {
    let findings = all_findings()?;
    let problems = findings
        .iter()
        .filter(|finding| finding.severity != Severity::Note)
        .count();
    Ok(DoctorReport {
        passed: problems == 0,
        problems,
        findings,
    })
}
