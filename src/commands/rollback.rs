//! `rollback`.

use anyhow::{Context, Result};

use super::labels::update_notes;
use super::{Steps, attach, require_changeable, snapshots};
use crate::guard::gather::{Container, Node};
use crate::judge::snapshots::{Role, in_the_way, is_complete};
use crate::model::event::Kind;
use crate::model::finding::{Finding, Id};
use crate::model::text::join;
use crate::node::container::lxc;
use crate::node::log::journal;
use crate::node::proxmox::pct::pct;
use crate::node::proxmox::zfs;
use crate::pve::container::Config;
use crate::pve::id::Vmid;

pub fn rollback(steps: &mut Steps, vmid: Vmid, name: &str) -> Result<String> {
    let (node, container) = (Node::gather()?, Container::guarded(vmid)?);
    require_changeable(&container)?;
    let snapshots = &container.config.snapshots;
    let target = snapshots.get(name).filter(|snapshot| is_complete(snapshot)).with_context(|| {
        format!("CT {vmid} has no complete snapshot `{name}`; `agentguard snapshots {vmid}` lists them")
    })?;

    let newer = in_the_way(name, &zfs::snapshots(target, &node.storages)?);
    let (ours, others): (Vec<_>, Vec<_>) =
        newer.iter().partition(|name| snapshots.contains_key(*name) && Role::of(name).is_deletable());
    if !others.is_empty() {
        let message =
            format!("ZFS rolls back only to its newest snapshot, and these are newer: {}", join(&others));
        let fix = format!(
            "agentguard does not delete those; if you can spare them: pct delsnapshot {vmid} NAME\n\
             (for one that `pct listsnapshot {vmid}` lacks: zfs destroy DATASET@NAME)\n\
             or copy the old state instead: pct clone {vmid} NEWID --snapname {name}"
        );
        steps.findings.push(Finding::refuse(Id::NewerSnapshots, message).fix(fix));
        return Ok(format!("CT {vmid} was not rolled back"));
    }
    let deletions = match ours.is_empty() {
        true => String::new(),
        false => format!(" ZFS also needs these newer snapshots deleted: {}.", join(&ours)),
    };
    steps.confirm(&format!("Everything in CT {vmid} since {name} will be lost.{deletions} Roll back?"))?;
    // The snapshot's config comes back too, and may be from before the guard.
    let restored = Container::with_config(vmid, Config { current: target.clone(), ..Config::default() })?;
    attach::keep_hookscript(steps, &restored)?;
    for name in ours {
        snapshots::delete(steps, &container, name)?;
    }

    let was_running = lxc::running().contains(&vmid);
    steps.run(format!("roll back to {name}"), || {
        pct("rollback", vmid, &[name])?;
        journal::record(vmid, Kind::Snapshot, &format!("rolled back to {name}"));
        Ok(())
    })?;
    let changes = attach::settings(steps, &node, target);
    attach::set(steps, vmid, &changes)?;
    update_notes(steps, vmid)?;
    if was_running {
        steps.run("start it again", || pct("start", vmid, &[]))?;
    }
    Ok(format!("CT {vmid} is back at {name}, and guarded"))
}
