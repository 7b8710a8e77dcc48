//! Takes a container's NICs down when the filter cannot confine them.

use anyhow::Result;

use agentguard_guard::node::container::veths;
use agentguard_guard::node::filter::{inspect, records};
use agentguard_guard::node::log::mail;
use agentguard_guard::node::netlink::nftables::Nftables;
use agentguard_guard::node::netlink::route::Rtnetlink;
use agentguard_plan::judge::process::escapes_filter;
use agentguard_plan::model::event::EventKind;
use agentguard_plan::model::facts::Link;
use agentguard_pve::id::Vmid;

fn take_down(vmid: Vmid, which: impl Fn(&Link) -> bool) -> Result<Vec<Link>> {
    let veths: Vec<_> = veths::of(vmid)?
        .into_iter()
        .map(|(_, veth)| veth)
        .filter(which)
        .collect();
    let mut links = Rtnetlink::open()?;
    veths
        .iter()
        .try_for_each(|veth| links.set_up(veth, false))?;
    Ok(veths)
}

/// Takes down the container's veths that are attached where the filter cannot see their traffic,
/// and alerts the admin.
pub fn take_down_unfiltered(vmid: Vmid) -> Result<()> {
    if records::running(vmid).is_none() && !records::is_damaged(vmid) {
        return Ok(());
    }
    for veth in take_down(vmid, escapes_filter)? {
        let text = format!(
            "{} was on {}, where the filter cannot see it, and was taken down; see `agentguard check {vmid}`",
            veth.name, veth.master_kind
        );
        mail::alert(&format!("ct{vmid}-nic"), &[vmid], EventKind::Repair, &text);
    }
    Ok(())
}

fn lacks_rules(vmid: Vmid) -> Result<bool> {
    let mut nftables = Nftables::open()?;
    Ok(match records::readable(vmid) {
        Some(record) => record.is_running() && !inspect::is_active(&mut nftables, &record)?,
        None => records::exists(vmid) && !inspect::is_mapped(&mut nftables, &vmid.veth(0))?,
    })
}

/// Takes down the NICs of containers whose rules are missing. Called when a repair has failed with
/// `error`.
pub fn unplug_unconfined(error: &anyhow::Error) -> Result<()> {
    let mut vmids = Vec::new();
    let mut veths = records::unplugged();
    for vmid in records::recorded()
        .into_iter()
        .filter(|&vmid| lacks_rules(vmid).unwrap_or(true))
    {
        let down = take_down(vmid, |veth| veth.up).unwrap_or_default();
        if !down.is_empty() {
            vmids.push(vmid);
            veths.extend(down.iter().map(|veth| veth.index));
        }
    }
    let text = format!(
        "the container's kernel rules cannot be restored, so its NICs stay down until a repair succeeds: {error:#}"
    );
    mail::alert("unplugged", &vmids, EventKind::Repair, &text);
    records::set_unplugged(&veths)
}

/// Brings up the NICs that [`unplug_unconfined`] took down.
pub fn replug() -> Result<()> {
    let veths = records::unplugged();
    if veths.is_empty() {
        return Ok(());
    }
    let mut links = Rtnetlink::open()?;
    for index in veths {
        if let Some(veth) = links.link_at(index)? {
            links.set_up(&veth, true)?;
        }
    }
    records::set_unplugged(&[])
}
