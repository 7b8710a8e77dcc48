//! `allow` and `revoke`. They need no `pct`, so they work on a locked container too.

use anyhow::Result;

use super::labels::update_notes;
use super::{Edit, Steps, edit_policy, require_quorum};
use crate::guard::assess::Assessment;
use crate::guard::gather::{Container, Node};
use crate::guard::reconcile::{Locked, reconcile, spoils_plan};
use crate::judge::network::{door_to_node, idle_domains};
use crate::model::facts::POLICY_FILE;
use crate::model::finding::{Finding, Id};
use crate::model::plan::Egress;
use crate::model::text::join;
use crate::node::container::lxc;
use crate::policy::{Editor, Effective, Opening};
use crate::pve::id::Vmid;

type Change = fn(&Opening, &mut Editor, &Effective) -> Result<(), String>;

/// Returns the container's policy afterwards, or None if it was refused.
fn change(
    steps: &mut Steps,
    vmid: Vmid,
    verb: &str,
    openings: &[Opening],
    how: Change,
) -> Result<Option<Effective>> {
    let (node, container) = (Node::gather()?, Container::guarded(vmid)?);
    require_quorum()?;
    let findings = Assessment::of_network(&node, &container, &container.config.current)?.findings;
    if steps.refused_by(findings.into_iter().filter(spoils_plan)) {
        return Ok(None);
    }
    let edits = Vec::from_iter(
        openings
            .iter()
            .map(|opening| move |editor: &mut Editor, policy: &Effective| how(opening, editor, policy)),
    );
    let edits = Vec::from_iter(edits.iter().map(|edit| edit as Edit));
    let policy = edit_policy(steps, &format!("{verb} {}", join(openings)), &container, &edits)?;

    // Also without a change: an earlier try may have ended halfway.
    let apply = || {
        let locked = Locked::take(vmid)?;
        reconcile(&locked, &Node::gather()?)
    };
    let reconciled = match (steps.done.is_empty(), lxc::running().contains(&vmid)) {
        (true, _) => (!steps.dry_run).then(apply).transpose()?,
        (false, true) => steps.run("apply it to the running container", apply)?,
        (false, false) => steps.run("update its firewall file", apply)?,
    };
    steps.findings.extend(reconciled.into_iter().flat_map(|done| done.findings).filter(spoils_plan));
    if openings.iter().any(Opening::is_name) {
        steps.findings.extend(idle_domains(&policy.effective(vmid)));
    }
    steps.findings.extend(door_to_node(vmid, &policy.effective(vmid), &node.around));
    if container.is_quarantined() {
        let note = Finding::note(Id::Quarantined, "it is quarantined, so nothing passes yet");
        steps.findings.push(note.fix(format!("agentguard release {vmid}")));
    }
    update_notes(steps, vmid)?;
    Ok(Some(policy.effective(vmid)))
}

pub fn allow(steps: &mut Steps, vmid: Vmid, openings: &[Opening]) -> Result<String> {
    Ok(match change(steps, vmid, "allow", openings, Opening::add)? {
        Some(_) => format!("CT {vmid}: {} is allowed", join(openings)),
        None => format!("CT {vmid} was not changed"),
    })
}

pub fn revoke(steps: &mut Steps, vmid: Vmid, openings: &[Opening]) -> Result<String> {
    let Some(policy) = change(steps, vmid, "revoke", openings, Opening::remove)? else {
        return Ok(format!("CT {vmid} was not changed"));
    };

    if policy.egress >= Egress::Learn && openings.iter().any(Opening::is_name) {
        let finding =
            Finding::refuse(Id::StillOpen, format!("with egress = \"{}\" every name is open", policy.egress));
        steps.findings.push(
            finding.key("egress").fix(format!("set egress = \"allowlist\" in its section of {POLICY_FILE}")),
        );
        return Ok(format!("CT {vmid}: not all of {} is closed", join(openings)));
    }
    let remains = |opening: &Opening| {
        let entry = opening.left_open_by(&policy)?;
        let finding =
            Finding::refuse(Id::StillOpen, format!("{opening} is still opened by the entry `{entry}`"));
        let fix =
            "revoke that entry, and allow the parts that you need; if it is in [defaults], edit it there";
        Some(finding.key(opening.key()).at(POLICY_FILE, None).fix(fix))
    };
    Ok(match steps.refused_by(openings.iter().filter_map(remains)) {
        true => format!("CT {vmid}: not all of {} is closed", join(openings)),
        false if steps.done.is_empty() => format!(
            "CT {vmid}: no entry matched {}; `agentguard status {vmid}` lists what is open",
            join(openings)
        ),
        false => format!("CT {vmid}: {} is closed", join(openings)),
    })
}
