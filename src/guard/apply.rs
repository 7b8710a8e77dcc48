//! Carries a plan out.

use anyhow::{Context, Result};

use crate::model::facts::firewall_file;
use crate::model::plan::NetworkPlan;
use crate::node::filter::inspect::{self, Condition};
use crate::node::filter::load::{self, Job};
use crate::node::filter::records::{ContainerLock, Record};
use crate::node::netlink::nftables::Nftables;
use crate::node::proxmox::pmxcfs;
use crate::pve::id::Vmid;
use crate::render::firewall::with_guard;

/// Changes `VMID.fw` under Proxmox's lock for it. Returns whether it changed.
pub fn edit_firewall(vmid: Vmid, change: impl Fn(Option<&[u8]>) -> Option<Vec<u8>>) -> Result<bool> {
    pmxcfs::edit(&firewall_file(vmid), &format!("firewall-vm-{vmid}"), |old| Ok(change(old)))
}

pub fn write_firewall(plan: &NetworkPlan) -> Result<bool> {
    edit_firewall(plan.vmid, |old| Some(with_guard(old, plan)))
}

/// Loads the kernel rules, and records what was loaded.
pub fn load_rules(_: &ContainerLock, job: Job) -> Result<()> {
    load::load(job).context("cannot load its kernel rules")
}

/// Whether the kernel still holds exactly what was loaded.
pub fn is_in_force(nftables: &mut Nftables, applied: &Record) -> Result<bool> {
    Ok(inspect::shared(nftables)? != Condition::Damaged
        && inspect::own(nftables, applied)? != Condition::Damaged)
}

pub fn remove_rules(lock: &ContainerLock) -> Result<()> {
    load::remove(lock.vmid).context("cannot remove its kernel rules")
}
