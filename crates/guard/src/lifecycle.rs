//! What happens at each moment of a guarded container's life.

use std::time::Duration;

use anyhow::{Result, ensure};

use agentguard_plan::model::event::Kind;
use agentguard_plan::model::facts::SERVICE;
use agentguard_plan::model::finding::{Finding, Id};
use agentguard_plan::model::plan::NetworkPlan;
use agentguard_pve::id::Vmid;
use agentguard_sys::files;

use crate::node::container::lxc::{self, Init};
use crate::node::container::{frames, veths};
use crate::node::filter::records::{self, RulesetLock};
use crate::node::filter::{denial_log, inspect};
use crate::node::host::service;
use crate::node::log::journal;
use crate::node::netlink::nftables::Nftables;
use crate::node::netlink::route::Rtnetlink;
use crate::node::proxmox::{policy_store, snapshots};
use crate::node::proxy;
use crate::permit::{Facts, Locked};
use crate::warm_up::await_dns;
use crate::{apply, chain, snapshot};

/// Mounting a volume that was not cleanly unmounted can take a minute.
const SLOWEST_START: Duration = Duration::from_secs(300);

/// Judges, and unless it refuses: runs the chained script, snapshots, writes `VMID.fw` and loads the rules.
pub fn pre_start(vmid: Vmid) -> Result<Vec<Finding>> {
    if let Some(findings) = prepare_start(vmid, false)? {
        return Ok(findings);
    }
    // Outside our lock, as it may call agentguard's commands. What it changed is judged too.
    chain::run(vmid, "pre-start")?;
    Ok(prepare_start(vmid, true)?.unwrap_or_default())
}

/// None if the container may start, but has a chained script that must run first.
fn prepare_start(vmid: Vmid, chain_has_run: bool) -> Result<Option<Vec<Finding>>> {
    let locked = Locked::in_hook(vmid)?;
    let facts = Facts::gather(&locked)?;
    journal::claim(&facts.identity());
    let (mut findings, permit) = facts.judge_start();
    let Some(permit) = permit else {
        return Ok(Some(findings));
    };
    ensure!(
        locked.init.is_none(),
        "it is already running; this phase is for Proxmox to call"
    );
    if permit.approved().chain().is_some() && !chain_has_run {
        return Ok(None);
    }
    findings.extend(snapshot::take(&permit, &facts));
    if !findings.iter().any(Finding::refuses) {
        // The service may be stopped. It tries again when it runs, and reports a failure.
        let _ = policy_store::record_history();
        apply::write_firewall(&permit)?;
        apply::load_for_start(&permit)?;
    }
    Ok(Some(findings))
}

/// Runs on every kind of start, when the process and its NICs exist and init has not run.
/// None for a container that is not guarded after all.
pub fn start_host(vmid: Vmid, init: Init) -> Result<Option<Vec<Finding>>> {
    let locked = Locked::in_hook(vmid)?;
    let facts = Facts::gather(&locked)?;
    if !facts.container().is_guarded() {
        return apply::remove_rules(&locked).map(|()| None);
    }
    journal::claim(&facts.identity());
    let (mut findings, permit) = facts.judge_boot(&init.inspect_with_links(vmid)?);
    let Some(permit) = permit else {
        return Ok(Some(findings));
    };
    let plan = permit.approved().network();

    if records::is_starting(vmid) {
        // `pre-start` has said the rest.
        findings.clear();
    } else {
        // No `post-stop` comes before a reboot from inside, and the counts are about to be reset.
        if records::exists(vmid)
            && let Ok(summary) = denial_log::sum_up(vmid)
        {
            findings.push(Finding::note(Id::Blocked, summary));
        }
        if let Err(error) = apply::write_firewall(&permit) {
            let finding = Finding::warn(Id::FirewallFile, format!("{error:#}"));
            findings.push(finding.fix("the next `pct start` writes it"));
        }
    }
    apply::load_for_start(&permit)?;
    prove(plan, init)?;
    if let Some(task) = snapshots::fresh_rollback(vmid) {
        // At worst a full disk costs one snapshot, which is no reason to refuse.
        let _ = snapshots::spend_rollback(vmid, &task);
    }
    apply::record_init(&permit, init)?;
    if !await_dns(plan, init) && service::is_up() {
        let finding = Finding::warn(
            Id::Dns,
            "agentguard's service has not taken over its DNS yet, so no name resolves",
        );
        findings.push(finding.fix(format!("see `journalctl -u {SERVICE}`")));
    }
    findings.extend(proxy::fault(vmid));
    journal::record(vmid, Kind::Start, &plan.summary());
    Ok(Some(findings))
}

fn prove(plan: &NetworkPlan, init: Init) -> Result<()> {
    let mut links = Rtnetlink::open()?;
    for (index, veth) in veths::of(plan.vmid)? {
        let Some(nic) = plan.nics.iter().find(|nic| nic.index == index) else {
            continue;
        };
        let bridge = veth
            .master
            .map(|master| links.link_at(master))
            .transpose()?
            .flatten();
        // A disconnected NIC carries no frame, nor does a port while the spanning tree makes it wait.
        if veth.up && !bridge.is_some_and(|bridge| bridge.stp) {
            frames::prove(init, &veth, nic.mac)?;
        }
    }
    Ok(())
}

/// What is enforced on the running container, or None if it has stopped again. An error means "not confined".
fn confirm(vmid: Vmid, found: Result<Option<Init>>) -> Result<Option<NetworkPlan>> {
    let _ruleset = RulesetLock::take()?;
    let Some(record) = records::running(vmid) else {
        ensure!(
            !found?.is_some_and(Init::is_alive),
            "agentguard's LXC hook did not check this start; look for lxc.include or lxc.hook lines"
        );
        return Ok(None);
    };
    ensure!(
        inspect::is_in_force(&mut Nftables::open()?, &record)?,
        "its kernel rules were changed or removed during the start"
    );
    Ok(Some(record.plan))
}

/// Proxmox ignores this phase's exit status, so a container that is not confined is stopped here.
pub fn post_start(vmid: Vmid) -> Result<Option<NetworkPlan>> {
    // Proxmox does not wait for a start whose monitor it cannot hear, so `start-host` may yet need the lock.
    let found = if records::running(vmid).is_some() {
        Ok(None)
    } else {
        Init::find_within(vmid, SLOWEST_START)
    };
    // After a reboot from inside, `start-host` may be at work again: the lock waits for it.
    let locked = Locked::in_hook(vmid);
    let error = match confirm(vmid, found) {
        Ok(plan) => return Ok(plan),
        Err(error) => error,
    };
    let cut_off = apply::cut_off(vmid, false);
    drop(locked);
    journal::record(
        vmid,
        Kind::Refusal,
        &format!("stopped after its start: {error:#}"),
    );
    Err(error.context(match (lxc::kill(vmid), cut_off) {
        (Ok(()), _) => "it was not confined, so it was stopped".to_owned(),
        (Err(kill), Ok(())) => {
            format!("it was not confined, and is cut off, but still runs ({kill:#}); run `pct stop {vmid}`")
        }
        (Err(kill), Err(_)) => {
            format!("it is NOT CONFINED and still runs ({kill:#}); run `pct stop {vmid}` now")
        }
    }))
}

/// Removes the rules, and returns what they blocked. Needs no config.
pub fn post_stop(vmid: Vmid) -> Result<String> {
    tear_down(&Locked::in_hook(vmid)?)
}

pub fn tear_down(locked: &Locked) -> Result<String> {
    let vmid = locked.lock.vmid;
    // The kernel takes a moment to tear a namespace down. A veth that stays can still carry frames.
    let gone = files::poll(Duration::from_secs(2), || {
        Ok(veths::of(vmid)?.is_empty().then_some(()))
    })?;
    ensure!(
        gone.is_some(),
        "its network interfaces still exist, so its rules stay"
    );
    let summary = denial_log::sum_up(vmid)
        .unwrap_or_else(|error| format!("cannot tell what was blocked: {error:#}"));
    if records::readable(vmid).is_some_and(|record| record.init.is_some()) {
        journal::record(vmid, Kind::Stop, &summary);
    }
    apply::remove_rules(locked).map(|()| summary)
}
