//! The work done in each hook phase of a guarded container.

use std::time::Duration;

use anyhow::{Result, ensure};

use agentguard_plan::model::event::EventKind;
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
use crate::permit::{Facts, LockedContainer};
use crate::warm_up::await_dns;
use crate::{apply, chain, snapshot};

/// How long `post-start` waits for a start in progress. Mounting a volume that was not cleanly
/// unmounted can take a minute.
const START_TIMEOUT: Duration = Duration::from_secs(300);

/// Handles `pre-start`. Checks the container and, unless the start is refused, runs the chained
/// script, takes the snapshot, writes `VMID.fw` and loads the rules.
pub fn pre_start(vmid: Vmid) -> Result<Vec<Finding>> {
    if let Some(findings) = prepare_start(vmid, false)? {
        return Ok(findings);
    }
    // Run the script without the lock, because it may call agentguard commands. Then check again,
    // to cover its changes.
    chain::run(vmid, "pre-start")?;
    Ok(prepare_start(vmid, true)?.unwrap_or_default())
}

/// Checks and prepares a start under the lock. Returns `None` if the container may start but its
/// chained script must run first.
fn prepare_start(vmid: Vmid, chain_has_run: bool) -> Result<Option<Vec<Finding>>> {
    let locked = LockedContainer::take_in_hook(vmid)?;
    let facts = Facts::gather(&locked)?;
    journal::claim(&facts.identity());
    let (mut findings, permit) = facts.judge_start();
    let Some(permit) = permit else {
        return Ok(Some(findings));
    };
    ensure!(
        locked.init.is_none(),
        "the container is already running; only Proxmox should invoke this phase"
    );
    if permit.approved().chain().is_some() && !chain_has_run {
        return Ok(None);
    }
    findings.extend(snapshot::take(&permit, &facts));
    if !findings.iter().any(Finding::refuses) {
        // Record the policy history here in case the service is stopped. Ignore errors: the service
        // retries and reports them.
        let _ = policy_store::record_history();
        apply::write_firewall(&permit)?;
        apply::load_for_start(&permit)?;
    }
    Ok(Some(findings))
}

/// Handles LXC's `start-host`, which runs on every kind of start, after the process and its NICs
/// exist and before init runs. Returns `None` if the container turns out not to be guarded.
pub fn start_host(vmid: Vmid, init: Init) -> Result<Option<Vec<Finding>>> {
    let locked = LockedContainer::take_in_hook(vmid)?;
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
        // `pre-start` has already reported these findings.
        findings.clear();
    } else {
        // A reboot from inside the container skips `post-stop`, so log the drop counters before
        // they are reset.
        if records::exists(vmid)
            && let Ok(summary) = denial_log::summarize(vmid)
        {
            findings.push(Finding::note(Id::Blocked, summary));
        }
        if let Err(error) = apply::write_firewall(&permit) {
            let finding = Finding::warn(Id::FirewallFile, format!("{error:#}"));
            findings.push(finding.fix("the next `pct start` writes it"));
        }
    }
    apply::load_for_start(&permit)?;
    verify_filter(plan, init)?;
    if let Some(task) = snapshots::fresh_rollback(vmid) {
        // Do not refuse the start if this fails, as on a full disk: at worst, one snapshot is
        // skipped.
        let _ = snapshots::clear_fresh_rollback(vmid, &task);
    }
    apply::record_init(&permit, init)?;
    if !await_dns(plan, init) && service::is_running() {
        let finding = Finding::warn(
            Id::Dns,
            "the agentguard service has not taken over the container's DNS yet, so name resolution fails",
        );
        findings.push(finding.fix(format!("see `journalctl -u {SERVICE}`")));
    }
    findings.extend(proxy::fault(vmid));
    journal::record(vmid, EventKind::Start, &plan.summary());
    Ok(Some(findings))
}

/// Sends a test frame from inside the container through each NIC, to confirm that the rules drop
/// it.
fn verify_filter(plan: &NetworkPlan, init: Init) -> Result<()> {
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
        // Skip disconnected NICs, and bridges that run STP, where a new port does not forward
        // frames yet.
        if veth.up && !bridge.is_some_and(|bridge| bridge.stp) {
            frames::verify_filter(init, &veth, nic.mac)?;
        }
    }
    Ok(())
}

/// Returns the plan that is enforced on the running container, or `None` if the container has
/// already stopped. An error means that it is not confined.
fn confirm_confined(vmid: Vmid, found: Result<Option<Init>>) -> Result<Option<NetworkPlan>> {
    let _ruleset = RulesetLock::take()?;
    let Some(record) = records::running(vmid) else {
        ensure!(
            !found?.is_some_and(Init::is_alive),
            "agentguard's LXC hook did not check this start; look for lxc.include or lxc.hook lines"
        );
        return Ok(None);
    };
    ensure!(
        inspect::is_active(&mut Nftables::open()?, &record)?,
        "the container's kernel rules were changed or removed during the start"
    );
    Ok(Some(record.plan))
}

/// Handles `post-start`. Proxmox ignores this phase's exit status, so this function itself stops a
/// container that is not confined.
pub fn post_start(vmid: Vmid) -> Result<Option<NetworkPlan>> {
    // Wait for init before taking the lock. If Proxmox cannot listen to the LXC monitor, it does
    // not wait for the start, so `start-host` may still need the lock.
    let found = if records::running(vmid).is_some() {
        Ok(None)
    } else {
        Init::find_within(vmid, START_TIMEOUT)
    };
    // After a reboot from inside the container, `start-host` may be running again. Taking the lock
    // waits for it.
    let locked = LockedContainer::take_in_hook(vmid);
    let error = match confirm_confined(vmid, found) {
        Ok(plan) => return Ok(plan),
        Err(error) => error,
    };
    let cut_off = apply::cut_off(vmid, false);
    drop(locked);
    journal::record(
        vmid,
        EventKind::Refusal,
        &format!("stopped after its start: {error:#}"),
    );
    Err(error.context(match (lxc::kill(vmid), cut_off) {
        (Ok(()), _) => "the container was not confined, so it was stopped".to_owned(),
        (Err(kill), Ok(())) => {
            format!("the container was not confined; its traffic is blocked, but it is still running ({kill:#}); run `pct stop {vmid}`")
        }
        (Err(kill), Err(_)) => {
            format!("the container is NOT CONFINED and is still running ({kill:#}); run `pct stop {vmid}` now")
        }
    }))
}

/// Handles `post-stop`. Removes the rules, and returns a summary of what they blocked. Does not
/// need the container's config.
pub fn post_stop(vmid: Vmid) -> Result<String> {
    tear_down(&LockedContainer::take_in_hook(vmid)?)
}

/// Like [`post_stop`], for a caller that already holds the lock.
pub fn tear_down(locked: &LockedContainer) -> Result<String> {
    let vmid = locked.lock.vmid;
    // The kernel destroys a network namespace asynchronously. Keep the rules while a veth exists,
    // because it can still carry frames.
    let gone = files::poll(Duration::from_secs(2), || {
        Ok(veths::of(vmid)?.is_empty().then_some(()))
    })?;
    ensure!(
        gone.is_some(),
        "the container's network interfaces still exist, so its rules were not removed"
    );
    let summary = denial_log::summarize(vmid)
        .unwrap_or_else(|error| format!("cannot determine what was blocked: {error:#}"));
    if records::readable(vmid).is_some_and(|record| record.init.is_some()) {
        journal::record(vmid, EventKind::Stop, &summary);
    }
    apply::remove_rules(locked).map(|()| summary)
}
