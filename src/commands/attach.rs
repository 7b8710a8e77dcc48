//! `enable` and `disable`.

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Result, bail};

use super::labels::update_notes;
use super::{Steps, edit_policy, require_changeable, snapshots};
use crate::guard::apply::{edit_firewall, is_in_force, remove_rules, write_firewall};
use crate::guard::assess::Assessment;
use crate::guard::gather::{Container, Node};
use crate::guard::reconcile::{Locked, await_leases, enforce, reconcile};
use crate::judge::identity::has_hookscript;
use crate::judge::network::{is_routed, with_firewall};
use crate::judge::process;
use crate::judge::snapshots::{BASE, is_complete, lasting_obstacle};
use crate::model::event::Kind;
use crate::model::facts::{HOOKSCRIPT, POLICY_FILE, Process, firewall_file, is_our_hookscript};
use crate::model::finding::{Finding, Id, Severity};
use crate::model::plan::NetworkPlan;
use crate::node::container::lxc::{self, Init};
use crate::node::filter::records::{self, ContainerLock, running};
use crate::node::host::nat;
use crate::node::log::journal;
use crate::node::netlink::nftables::Nftables;
use crate::node::proxmox::{pct, pmxcfs};
use crate::policy::Snapshots;
use crate::pve::container::Section;
use crate::pve::id::Vmid;
use crate::pve::property::Nic;
use crate::render::firewall::{with_guard, without_guard};
use crate::render::labels;

type Changes = Vec<(String, Option<String>)>;

/// Whether `firewall=1` on a NIC with this bridge would cut the container off.
pub(super) fn breaks_nat(steps: &mut Steps, node: &Node, bridge: &str, gateway: Option<Ipv4Addr>) -> bool {
    let breaks = is_routed(bridge, gateway, &node.around) && nat::is_fragile();
    let message = format!("firewall=1 stays off on {bridge}, where it would break the node's NAT");
    steps.findings.extend(breaks.then(|| Finding::note(Id::Nat, message).fix(nat::ZONE_FIX)));
    breaks
}

/// What `pct set` has to change for the guard to be attached.
pub(super) fn settings(steps: &mut Steps, node: &Node, section: &Section) -> Changes {
    let mut changes =
        Vec::from_iter((!has_hookscript(section)).then(|| ("hookscript".into(), Some(HOOKSCRIPT.into()))));
    changes.extend(
        labels::tags(section.get("tags").unwrap_or_default(), true).map(|tags| ("tags".into(), Some(tags))),
    );
    for entry in section.numbered("net") {
        if Nic::parse(entry)
            .is_ok_and(|nic| !nic.firewall && !breaks_nat(steps, node, &nic.bridge, nic.gateway))
        {
            changes.push((entry.key.clone(), Some(with_firewall(&entry.value))));
        }
    }
    changes
}

pub(super) fn set(steps: &mut Steps, vmid: Vmid, changes: &Changes) -> Result<()> {
    let describe = |(key, value): &(String, Option<String>)| match value {
        Some(_) if key.starts_with("net") => format!("firewall=1 on {key}"),
        Some(value) => format!("{key} to {value}"),
        None => format!("{key} to none"),
    };
    if !changes.is_empty() {
        let what = changes.iter().map(describe).collect::<Vec<_>>().join(", ");
        steps.run(format!("set {what}"), || pct::set(vmid, changes))?;
    }
    Ok(())
}

/// Keeps the admin's hookscript as `chain`, before ours takes its place.
pub(super) fn keep_hookscript(steps: &mut Steps, container: &Container) -> Result<()> {
    let Some(script) = container.config.current.get("hookscript").filter(|script| !is_our_hookscript(script))
    else {
        return Ok(());
    };
    let vmid = container.vmid;
    let policy = pmxcfs::policy();
    if let Some(chain) = policy.own_chain(vmid).filter(|chain| *chain != script) {
        bail!(
            "CT {vmid} has the hookscript {script}, and {POLICY_FILE} chains {chain} to it; remove one of them"
        );
    }
    edit_policy(
        steps,
        &format!("keep {script} as `chain`"),
        container,
        &[&|editor, _| editor.set("chain", script)],
    )
    .map(drop)
}

fn is_confined(plan: &NetworkPlan) -> Result<bool> {
    match running(plan.vmid).filter(|applied| applied.plan == *plan) {
        Some(applied) => is_in_force(&mut Nftables::open()?, &applied),
        None => Ok(false),
    }
}

pub fn enable(steps: &mut Steps, vmid: Vmid) -> Result<String> {
    let (node, container) = (Node::gather()?, Container::gather(vmid)?);
    require_changeable(&container)?;
    let changes = settings(steps, &node, &container.config.current);

    let mut attached = Container::with_config(vmid, container.config.clone())?;
    for (key, value) in &changes {
        attached
            .config
            .current
            .keys
            .entry(key.clone())
            .and_modify(|entry| entry.value = value.clone().unwrap_or_default());
    }
    let Assessment { mut findings, policy, network, .. } =
        Assessment::of_isolation(&node, &attached, &attached.config.current)?;
    // This command is how the admin accepts a copy, or replaces a damaged mark.
    findings.retain(|finding| !matches!(finding.id, Id::Clone | Id::Mark));
    let init = if lxc::running().contains(&vmid) { Init::find(vmid)? } else { None };
    if let Some(init) = init.filter(|_| !findings.iter().any(Finding::refuses)) {
        // Its veths are about to be plugged again.
        let process = Process { outside: Vec::new(), ..init.inspect(vmid)? };
        findings.extend(process::judge(vmid, &process, &policy.waive));
    }
    if steps.refused_by(findings) {
        return Ok(format!("CT {vmid} cannot be guarded as it is, and was not changed"));
    }

    keep_hookscript(steps, &container)?;
    let is_marked = container.firewall.as_ref() == Some(&with_guard(container.firewall.as_deref(), &network));
    if init.is_some() && !is_confined(&network)? {
        steps.run("confine it now", || enforce(&Locked::take(vmid)?, &network, policy.chain.clone()))?;
    }
    if !is_marked {
        steps.run(format!("write {}", firewall_file(vmid)), || write_firewall(&network))?;
    }
    set(steps, vmid, &changes)?;
    update_notes(steps, vmid)?;
    let has_base = container.config.snapshots.get(BASE).is_some_and(is_complete);
    let can_snapshot = lasting_obstacle(vmid, &container.config.current, &node.storages).is_none();
    // A snapshot would thaw a quarantined container, whose state is none to return to.
    if policy.snapshots != Snapshots::Off && !has_base && can_snapshot && !container.is_quarantined() {
        snapshots::take_base(steps, &container)?;
    }
    if !steps.dry_run {
        foresee(steps, vmid)?;
    }
    Ok(format!("CT {vmid} is guarded: {}", network.summary()))
}

/// Tells what would still keep the container offline, or from starting.
fn foresee(steps: &mut Steps, vmid: Vmid) -> Result<()> {
    let (node, container) = (Node::gather()?, Container::gather(vmid)?);
    let locked = Locked::take(vmid)?;
    let (plan, init) = (reconcile(&locked, &node)?.plan, locked.init);
    drop(locked);
    if let Some(init) = init
        && !await_leases(&plan, init, Duration::from_secs(5))?
    {
        let message = "no DHCP server confirmed its address, so it is offline until its next lease";
        steps.findings.push(Finding::warn(Id::NoLease, message).fix(format!("pct reboot {vmid}")));
    }
    let findings = Assessment::of_start(&node, &container, &container.config.next_start())?.findings;
    steps.findings.extend(findings.into_iter().filter_map(|finding| match finding.severity {
        Severity::Refuse => {
            let message = format!("its next start would be refused: {}", finding.message);
            Some(Finding { severity: Severity::Warn, message, ..finding })
        }
        Severity::Warn => Some(finding),
        Severity::Note => None,
    }));
    Ok(())
}

pub fn disable(steps: &mut Steps, vmid: Vmid) -> Result<String> {
    let (node, container) = (Node::gather()?, Container::gather(vmid)?);
    require_changeable(&container)?;
    if container.is_quarantined() {
        bail!("CT {vmid} is quarantined; first run: agentguard release {vmid}");
    }
    let section = &container.config.current;
    let mut changes = Changes::new();
    let chain = node.policy.own_chain(vmid).filter(|_| container.is_guarded());
    if has_hookscript(section) {
        // A policy that cannot be read may name a hookscript that would be lost.
        if steps.refused_by(node.policy.errors(vmid)) {
            return Ok(format!("CT {vmid} was not changed"));
        }
        changes.push(("hookscript".into(), chain.map(String::from)));
    }
    let tags = labels::tags(section.get("tags").unwrap_or_default(), false);
    changes.extend(tags.map(|tags| ("tags".into(), Some(tags).filter(|tags| !tags.is_empty()))));
    set(steps, vmid, &changes)?;
    if chain.is_some() && (has_hookscript(section) || section.get("hookscript") == chain) {
        edit_policy(
            steps,
            "remove `chain`",
            &container,
            &[&|editor, _| {
                editor.unset("chain");
                Ok(())
            }],
        )?;
    }
    if container.is_guarded() || records::applied(vmid).is_some() {
        steps.run(format!("remove its rules from {} and from the kernel", firewall_file(vmid)), || {
            // Under the lock, or the service might write the mark again.
            let held = ContainerLock::take(vmid)?;
            edit_firewall(vmid, |old| old.and_then(without_guard))?;
            remove_rules(&held)?;
            journal::record(vmid, Kind::Policy, "the guard was removed");
            Ok(())
        })?;
    }
    update_notes(steps, vmid)?;
    Ok(format!("CT {vmid} is not guarded; its snapshots stay"))
}
