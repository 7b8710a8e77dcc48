//! The only code path that changes the kernel rules and `VMID.fw`. Every function that could allow
//! traffic requires a [`Permit`].

use std::collections::BTreeSet;

use anyhow::{Context, Result};

use agentguard_plan::model::event::EventKind;
use agentguard_plan::model::facts::firewall_file;
use agentguard_plan::render::firewall::{with_guard, without_guard};
use agentguard_pve::id::Vmid;
use agentguard_sys::files;

use crate::node::container::lxc::Init;
use crate::node::filter::load::{self, Loaded};
use crate::node::filter::{learned, leases};
use crate::node::host::service;
use crate::node::log::journal;
use crate::node::netlink::nftables::Nftables;
use crate::node::proxmox::pmxcfs;
use crate::node::{placeholders, proxy};
use crate::permit::{LockedContainer, Permit};
use crate::warm_up::{await_dns, relearn};

const CANNOT_LOAD: &str = "cannot load the container's kernel rules";

/// Edits `VMID.fw` while holding Proxmox's lock for that file.
fn edit_firewall(
    locked: &LockedContainer,
    change: impl Fn(Option<&[u8]>) -> Option<Vec<u8>>,
) -> Result<()> {
    let vmid = locked.lock.vmid;
    let is_changed = pmxcfs::edit(
        &firewall_file(vmid),
        &format!("firewall-vm-{vmid}"),
        |old| Ok(change(old)),
    )?;
    // `pct destroy` does not take that lock. If the container was just destroyed, remove the file
    // again, or the next container with this VMID would be treated as guarded.
    if is_changed && pmxcfs::is_destroyed(vmid)? {
        files::remove(firewall_file(vmid))?;
    }
    Ok(())
}

/// Writes the approved rules to `VMID.fw`, along with the mark that identifies the container as
/// guarded. Does nothing if the plan has no mark.
pub fn write_firewall(permit: &Permit) -> Result<()> {
    let Some(mark) = permit.approved().mark() else {
        return Ok(());
    };
    edit_firewall(permit.locked(), |old| {
        Some(with_guard(old, permit.approved().network(), mark))
    })?;
    journal::claim(permit.identity());
    Ok(())
}

/// Loads the rules of a container that is about to run.
pub fn load_for_start(permit: &Permit) -> Result<()> {
    journal::claim(permit.identity());
    let plan = permit.approved().network();
    // Discard the DHCP lease from the last run if the service is down, because nothing would update
    // it.
    if !service::is_running() || leases::expire(plan.vmid).is_err() {
        leases::remove(plan.vmid)?;
    }
    load::for_start(&permit.locked().lock, permit.approved()).context(CANNOT_LOAD)?;
    // Failure is harmless: on almost all networks, the rules also learn the MAC address from the
    // gateway's ARP reply.
    let _ = learned::seed_gateways(&mut Nftables::open()?, plan);
    Ok(())
}

/// Records the container's init process and starts its proxy if it needs one. From then on, the
/// container counts as running under its rules.
pub fn record_init(permit: &Permit, init: Init) -> Result<()> {
    load::record_init(&permit.locked().lock, init)?;
    let plan = permit.approved().network();
    // If the proxy fails to start, the container is only offline, and `start-host` warns about it.
    let _ = proxy::apply_plan(plan, init);
    if !plan.is_proxied() && !plan.quarantined {
        placeholders::remove_stale(plan.vmid, init);
    }
    Ok(())
}

/// Applies the plan to the kernel rules and the proxy. Does nothing if the container is not
/// running.
pub fn enforce(permit: &Permit) -> Result<()> {
    let LockedContainer {
        lock,
        init: Some(init),
    } = permit.locked()
    else {
        return Ok(());
    };
    let plan = permit.approved().network();
    journal::claim(permit.identity());
    let loaded = load::for_running(lock, permit.approved(), *init).context(CANNOT_LOAD);
    // The proxy takes its configuration from the record. If the record could not be written, stop
    // the proxy so that it does not keep using the old one.
    let proxy_updated = if loaded.is_ok() {
        proxy::apply_plan(plan, *init)
    } else {
        proxy::stop(plan.vmid)
    };
    let loaded = loaded?;
    proxy_updated.context("cannot update the container's proxy")?;
    if loaded == Loaded::NewPlan {
        journal::record(
            plan.vmid,
            EventKind::Policy,
            &format!("now in force: {}", plan.summary()),
        );
    }
    if loaded != Loaded::Nothing {
        // The guest can make this fail by taking its link down. The rules then learn the addresses
        // from its own traffic.
        let _ = relearn(plan, *init);
        await_dns(plan, *init);
    }
    Ok(())
}

/// Drops all of the container's traffic, without waiting for its lock.
pub fn cut_off(vmid: Vmid, quarantined: bool) -> Result<()> {
    load::cut_off(vmid, quarantined)
        .context(CANNOT_LOAD)
        .and(proxy::stop(vmid))
}

/// Reloads the recorded rules of each container in `suspects` that has lost them. Does not need
/// pmxcfs.
pub fn repair(suspects: &BTreeSet<Vmid>) -> Result<()> {
    // Retry once, because another flush can happen between loading the rules and verifying them.
    for record in load::repair(suspects).or_else(|_| load::repair(suspects))? {
        if let Some(init) = record.init {
            let _ = relearn(&record.plan, init);
        }
    }
    Ok(())
}

/// Removes the kernel rules and the proxy of a container that has stopped or is not guarded.
pub fn remove_rules(locked: &LockedContainer) -> Result<()> {
    load::remove(&locked.lock)
        .context("cannot remove the container's kernel rules")
        .and(proxy::remove(locked.lock.vmid))
}

/// Removes agentguard's rules from `VMID.fw` and from the kernel.
pub fn remove_guard(locked: &LockedContainer) -> Result<()> {
    edit_firewall(locked, |old| old.and_then(without_guard))?;
    leases::remove(locked.lock.vmid)?;
    load::remove(&locked.lock).context("cannot remove the container's kernel rules")?;
    proxy::await_exit(locked.lock.vmid)
}
