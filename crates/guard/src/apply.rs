//! The one path to the kernel's rules and to `VMID.fw`. Whatever could open something takes a [`Permit`].

use std::collections::BTreeSet;

use anyhow::{Context, Result};

use agentguard_plan::model::event::Kind;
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
use crate::permit::{Locked, Permit};
use crate::warm_up::{await_dns, relearn};

const CANNOT_LOAD: &str = "cannot load its kernel rules";

/// Changes `VMID.fw` under Proxmox's lock for it.
fn edit_firewall(locked: &Locked, change: impl Fn(Option<&[u8]>) -> Option<Vec<u8>>) -> Result<()> {
    let vmid = locked.lock.vmid;
    let is_changed = pmxcfs::edit(
        &firewall_file(vmid),
        &format!("firewall-vm-{vmid}"),
        |old| Ok(change(old)),
    )?;
    // `pct destroy` takes no lock on the file. If it has just removed it, our mark would guard the next container.
    if is_changed && pmxcfs::is_destroyed(vmid)? {
        files::remove(firewall_file(vmid))?;
    }
    Ok(())
}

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
    // Without the service, nothing would correct the lease of its last run.
    if !service::is_up() || leases::expire(plan.vmid).is_err() {
        leases::forget(plan.vmid)?;
    }
    load::for_start(&permit.locked().lock, permit.approved()).context(CANNOT_LOAD)?;
    // On all but a few networks, the gateway's own answer does the same.
    let _ = learned::seed_gateways(&mut Nftables::open()?, plan);
    Ok(())
}

/// From here on the container counts as running under its rules.
pub fn record_init(permit: &Permit, init: Init) -> Result<()> {
    load::record_init(&permit.locked().lock, init)?;
    let plan = permit.approved().network();
    // Without its proxy it is only offline, and the start warns of that.
    let _ = proxy::follow(plan, init);
    if !plan.is_proxied() && !plan.quarantined {
        placeholders::remove_stale(plan.vmid, init);
    }
    Ok(())
}

/// Puts the plan in force, if the container runs.
pub fn enforce(permit: &Permit) -> Result<()> {
    let Locked {
        lock,
        init: Some(init),
    } = permit.locked()
    else {
        return Ok(());
    };
    let plan = permit.approved().network();
    journal::claim(permit.identity());
    let loaded = load::for_running(lock, permit.approved(), *init).context(CANNOT_LOAD);
    // The proxy follows the record. If that could not be written, it must not go on under the old one.
    let followed = if loaded.is_ok() {
        proxy::follow(plan, *init)
    } else {
        proxy::stop(plan.vmid)
    };
    let loaded = loaded?;
    followed.context("cannot bring its proxy up to date")?;
    if loaded == Loaded::NewPlan {
        journal::record(
            plan.vmid,
            Kind::Policy,
            &format!("now in force: {}", plan.summary()),
        );
    }
    if loaded != Loaded::Nothing {
        // The guest can make this fail, by taking its link down. Its own traffic then teaches the rules.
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

/// Puts back what was recorded, for those of the suspects that have lost it. Needs no pmxcfs.
pub fn repair(suspects: &BTreeSet<Vmid>) -> Result<()> {
    // A second flush can come between the load and its check.
    for record in load::repair(suspects).or_else(|_| load::repair(suspects))? {
        if let Some(init) = record.init {
            let _ = relearn(&record.plan, init);
        }
    }
    Ok(())
}

/// For a container that has stopped, or is not guarded.
pub fn remove_rules(locked: &Locked) -> Result<()> {
    load::remove(&locked.lock)
        .context("cannot remove its kernel rules")
        .and(proxy::remove(locked.lock.vmid))
}

/// Takes agentguard's rules out of `VMID.fw` and out of the kernel.
pub fn remove_guard(locked: &Locked) -> Result<()> {
    edit_firewall(locked, |old| old.and_then(without_guard))?;
    leases::forget(locked.lock.vmid)?;
    load::remove(&locked.lock).context("cannot remove its kernel rules")?;
    proxy::await_end(locked.lock.vmid)
}
