//! `quarantine` and `release`.
//!
//! The mark in `VMID.fw` records a quarantine, and follows the container wherever it goes. A flag on this node
//! stands in for it from the first moment until it is written, which without quorum it cannot be.

use anyhow::Result;
use time::OffsetDateTime;

use super::labels::update_notes;
use super::{Steps, require_quorum, snapshots};
use crate::guard::apply::{edit_firewall, write_firewall};
use crate::guard::assess::Assessment;
use crate::guard::gather::{Container, Node};
use crate::guard::reconcile::{Locked, enforce, reconcile, spoils_plan};
use crate::judge::snapshots::{QUARANTINE, fresh_name};
use crate::model::event::Kind;
use crate::model::finding::{Finding, Id};
use crate::model::plan::NetworkPlan;
use crate::node::container::lxc;
use crate::node::filter::load;
use crate::node::filter::records::{self, running};
use crate::node::log::journal;
use crate::pve::id::Vmid;
use crate::render::firewall::with_guard;

/// Sets the quarantine in the mark. Whose mark it is stays, so that a copy is still known for one.
fn write_mark(container: &Container, quarantined: bool) -> Result<()> {
    let mut plan = NetworkPlan { quarantined, ..NetworkPlan::cut_off(container.vmid) };
    if let Ok(Some(mark)) = &container.mark {
        (plan.vmid, plan.egress) = (mark.vmid, mark.egress);
    }
    edit_firewall(container.vmid, |old| Some(with_guard(old, &plan)))?;
    records::flag_quarantine(container.vmid, false)
}

fn cut(vmid: Vmid) -> Result<()> {
    let plan = NetworkPlan { quarantined: true, ..NetworkPlan::cut_off(vmid) };
    // Neither a full disk nor a busy lock may delay the cut.
    let flagged = records::flag_quarantine(vmid, true);
    if lxc::running().contains(&vmid) {
        load::swap(&plan)?;
    }
    enforce(&Locked::take(vmid)?, &plan, running(vmid).and_then(|applied| applied.chain))?;
    journal::record(vmid, Kind::Quarantine, "quarantined");
    flagged.or_else(|_| write_firewall(&plan).map(drop))
}

pub fn quarantine(steps: &mut Steps, vmid: Vmid) -> Result<String> {
    let container = Container::guarded(vmid)?;
    let runs = lxc::running().contains(&vmid);
    steps.run("cut all its traffic", || cut(vmid))?;
    let again = format!("it is cut off all the same; to try again: agentguard quarantine {vmid}");
    if runs {
        steps.try_run("freeze it", &again, || lxc::freeze(vmid, true));
    }
    steps.try_run("record the quarantine for the whole cluster", &again, || write_mark(&container, true));
    let name = fresh_name(QUARANTINE, &container.config, OffsetDateTime::now_utc());
    steps.try_run(format!("take snapshot {name}"), &again, || {
        let taken = snapshots::create(vmid, &name, "agentguard: quarantined for later study");
        // Proxmox thaws a container after its snapshot.
        if runs { lxc::freeze(vmid, true).and(taken) } else { taken }
    });
    if let Err(error) = update_notes(steps, vmid) {
        steps.findings.push(Finding::warn(Id::Step, format!("could not update its Notes: {error:#}")));
    }
    Ok(format!("CT {vmid} is quarantined until `agentguard release {vmid}`"))
}

pub fn release(steps: &mut Steps, vmid: Vmid) -> Result<String> {
    let (node, container) = (Node::gather()?, Container::guarded(vmid)?);
    if !container.is_quarantined() {
        return Ok(format!("CT {vmid} is not quarantined"));
    }
    require_quorum()?;
    let findings = Assessment::of_network(&node, &container, &container.config.current)?.findings;
    if steps.refused_by(findings.into_iter().filter(spoils_plan)) {
        return Ok(format!("CT {vmid} stays quarantined"));
    }
    // First, so that a failure leaves it quarantined and the command can be repeated.
    if lxc::running().contains(&vmid) {
        steps.run("thaw it", || lxc::freeze(vmid, false))?;
    }
    steps.run("give it its network back", || {
        let locked = Locked::take(vmid)?;
        write_mark(&container, false)?;
        journal::record(vmid, Kind::Quarantine, "released");
        reconcile(&locked, &node)
    })?;
    update_notes(steps, vmid)?;
    Ok(format!("CT {vmid} is released; the snapshot of its quarantine stays"))
}
