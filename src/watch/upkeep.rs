//! What the service does for a container between its start and its stop.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;

use crate::commands::labels;
use crate::guard::apply::{is_in_force, remove_rules};
use crate::guard::gather::{Container, Node};
use crate::guard::lifecycle::tear_down;
use crate::guard::reconcile::{Locked, reconcile, relearn};
use crate::judge::process::escapes_filter;
use crate::model::event::Kind;
use crate::model::facts::Link;
use crate::model::finding::Finding;
use crate::node::container::{lxc, veths};
use crate::node::filter::records::{self, ContainerLock, RulesetLock, running};
use crate::node::filter::{learned, load};
use crate::node::host::systemd;
use crate::node::log::mail;
use crate::node::netlink::nftables::Nftables;
use crate::node::netlink::route::Rtnetlink;
use crate::node::proxmox::pmxcfs::PolicyFile;
use crate::pve::id::Vmid;

/// Puts back the rules of those that have lost them. Needs no pmxcfs.
pub fn mend(suspects: &BTreeSet<Vmid>) -> Result<()> {
    // A second flush can come between the load and its check.
    for applied in load::repair(suspects).or_else(|_| load::repair(suspects))? {
        // The guest can fail this, by taking its link down. Its own traffic then teaches the rules.
        let _ = applied.init.map(|init| relearn(&applied.plan, init));
    }
    Ok(())
}

fn take_down(vmid: Vmid, which: impl Fn(&Link) -> bool) -> Result<Vec<Link>> {
    let veths = Vec::from_iter(veths::of(vmid)?.into_iter().map(|(_, veth)| veth).filter(which));
    let mut links = Rtnetlink::open()?;
    veths.iter().try_for_each(|veth| links.set_up(veth, false))?;
    Ok(veths)
}

pub fn take_down_unfiltered(vmid: Vmid) -> Result<()> {
    for veth in running(vmid).map(|_| take_down(vmid, escapes_filter)).transpose()?.unwrap_or_default() {
        let text = format!(
            "{} was on {}, where the filter cannot see it, and was taken down; see `agentguard check {vmid}`",
            veth.name, veth.master_kind
        );
        mail::alert(&format!("ct{vmid}-nic"), &[vmid], Kind::Repair, &text);
    }
    Ok(())
}

/// For when the rules cannot be put back.
pub fn unplug_unconfined(why: &anyhow::Error) -> Result<()> {
    let (mut vmids, mut veths) = (Vec::new(), records::unplugged());
    for applied in records::recorded().into_iter().filter_map(running) {
        if !Nftables::open().and_then(|mut nftables| is_in_force(&mut nftables, &applied)).unwrap_or(false) {
            let down = take_down(applied.plan.vmid, |veth| veth.up).unwrap_or_default();
            vmids.extend((!down.is_empty()).then_some(applied.plan.vmid));
            veths.extend(down.iter().map(|veth| veth.index));
        }
    }
    let text = format!("its kernel rules cannot be put back, so its NICs are down until they can: {why:#}");
    mail::alert("unplugged", &vmids, Kind::Repair, &text);
    records::set_unplugged(&veths)
}

pub fn plug_in_again() -> Result<()> {
    let veths = records::unplugged();
    for &index in &veths {
        let mut links = Rtnetlink::open()?;
        links.link_at(index)?.map(|veth| links.set_up(&veth, true)).transpose()?;
    }
    if veths.is_empty() { Ok(()) } else { records::set_unplugged(&[]) }
}

/// Copies what its rules have learned. True once that is all they need, or it has stopped.
pub fn remember(nftables: &mut Nftables, vmid: Vmid) -> Result<bool> {
    let ruleset = RulesetLock::take()?;
    running(vmid).map_or(Ok(true), |applied| learned::copy_from_kernel(&ruleset, nftables, &applied.plan))
}

pub enum Visit {
    /// With the reasons for which its rules are not all that its config and the policy ask for.
    Done(Vec<Finding>),
    /// Something else is at work on it.
    Later,
}

/// Brings a running container in line with its config, and with the policy as long as the file is still that.
/// One that was given the hookscript while it ran is confined now.
pub fn visit(vmid: Vmid, node: &Node, policy: &PolicyFile, has_chains: bool) -> Result<Visit> {
    let record = records::applied(vmid);
    if record.is_some() && running(vmid).is_none() {
        return Ok(Visit::Later);
    }
    if record.is_none() && !has_chains && !Container::gather(vmid)?.is_guarded() {
        return Ok(Visit::Done(Vec::new()));
    }
    let Some(locked) = Locked::within(vmid, Duration::from_millis(200))? else { return Ok(Visit::Later) };
    if locked.init.is_none() || PolicyFile::read() != *policy {
        return Ok(Visit::Later);
    }
    let container = Container::gather(vmid)?;
    if !container.is_guarded() {
        // With a record it started guarded, and stays confined until `disable` or its stop.
        return records::applied(vmid)
            .map_or_else(|| remove_rules(&locked.held), |_| Ok(()))
            .map(|()| Visit::Done(Vec::new()));
    }
    let mut findings = reconcile(&locked, node)?.findings;
    findings.retain(Finding::refuses);
    if labels::has_stale_block(node, &container) {
        // Outside the service's sandbox, which `pct` would not fit in.
        let _ = systemd::run_detached(&format!("notes-{vmid}"), &["internal", "notes", &vmid.to_string()]);
    }
    Ok(Visit::Done(findings))
}

/// Removes the rules of a container whose `post-stop` did not. False if it is busy or runs after all.
pub fn retire(vmid: Vmid) -> Result<bool> {
    match ContainerLock::within(vmid, Duration::ZERO)? {
        Some(held) if running(vmid).is_none() && !lxc::running().contains(&vmid) => {
            tear_down(&held).map(|_| true)
        }
        _ => Ok(false),
    }
}
