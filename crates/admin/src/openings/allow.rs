//! `allow` and `revoke`. They need no `pct`, so they work on a locked container too.

use std::time::Duration;

use anyhow::Result;

use agentguard_dns::upstream;
use agentguard_guard::gather;
use agentguard_guard::node::filter::records;
use agentguard_guard::node::proxmox::pmxcfs::require_quorum;
use agentguard_guard::permit::{Facts, Locked};
use agentguard_guard::reconcile::reconcile;
use agentguard_plan::judge::assess::spoils_plan;
use agentguard_plan::judge::network::{door_to_node, idle_domains};
use agentguard_plan::model::finding::{Finding, Id, Severity};
use agentguard_plan::model::learned::Admission;
use agentguard_plan::model::plan::Egress;
use agentguard_plan::model::text::join;
use agentguard_plan::policy::{Editor, Effective, Opening};
use agentguard_pve::id::Vmid;
use agentguard_sys::run;

use super::{Revocation, after_allow};
use crate::change::section::{Edit, Purpose, edit_section};
use crate::change::steps::Steps;
use crate::explain::situation::Situation;
use crate::explain::situation_of;
use crate::labels::update_notes;

const MAX_LOOKUPS: usize = 32;
/// For each resolver. A slower one only costs the check.
const LOOKUP_PATIENCE: Duration = Duration::from_secs(1);

type Change = fn(&Opening, &mut Editor, &Effective) -> Result<(), String>;

fn edits(openings: &[Opening], change: Change) -> Vec<Edit<'_>> {
    let edit = |opening| {
        Box::new(move |editor: &mut Editor, policy: &Effective| change(opening, editor, policy))
            as Edit
    };
    openings.iter().map(edit).collect()
}

fn lock(vmid: Vmid) -> Result<Locked> {
    gather::guarded_container(vmid)?;
    require_quorum()?;
    Locked::take(vmid)
}

fn guarded_facts(locked: &Locked) -> Result<Facts<'_>> {
    let facts = Facts::gather(locked)?;
    gather::require_guarded(facts.container())?;
    Ok(facts)
}

/// Brings the rules in line with the edited policy. Returns the reasons why the policy cannot be trusted.
pub fn apply_edit(steps: &mut Steps, locked: &Locked, revoked: &[Opening]) -> Result<Vec<Finding>> {
    let vmid = locked.lock.vmid;
    let facts = Facts::gather(locked)?;
    if facts.container().is_quarantined {
        let note = Finding::note(Id::Quarantined, "it is quarantined, so nothing passes yet");
        steps
            .findings
            .push(note.fix(format!("agentguard release {vmid}")));
    }
    let apply = || reconcile(&facts, revoked);
    let reconciled = if steps.done.is_empty() {
        // An earlier try may have ended halfway.
        if steps.dry_run { None } else { Some(apply()?) }
    } else if locked.init.is_some() {
        steps.run("apply it to the running container", apply)?
    } else {
        steps.run("update its firewall file", apply)?
    };
    Ok(reconciled
        .into_iter()
        .flat_map(|done| done.findings)
        .filter(spoils_plan)
        .collect())
}

/// Asks the plan in force, the kernel and Proxmox's rules. The change stands even if that fails.
fn check_result(
    steps: &Steps,
    locked: &Locked,
    policy: &Effective,
    judge: impl FnOnce(&mut Situation) -> Vec<Finding>,
) -> Vec<Finding> {
    match situation_of(locked.lock.vmid, steps.dry_run.then_some(policy)) {
        Ok(mut situation) => judge(&mut situation),
        Err(error) => {
            vec![
                Finding::warn(Id::Unchecked, "could not check the result")
                    .because(format!("{error:#}")),
            ]
        }
    }
}

/// What the exact names resolve to, so that one which leads to the LAN is not called allowed.
fn look_up(vmid: Vmid, openings: &[Opening]) -> Vec<Admission> {
    let Some(record) = records::running(vmid).filter(|record| record.plan.is_served()) else {
        return Vec::new();
    };
    let mut lookups = Vec::new();
    for name in openings
        .iter()
        .filter_map(Opening::exact_name)
        .take(MAX_LOOKUPS)
    {
        let name = name.clone();
        let resolvers = record.plan.forwarders.clone();
        lookups.extend(run::background(move || {
            let addresses = upstream::addresses(&resolvers, &name, LOOKUP_PATIENCE);
            let admission = |address| Admission {
                address,
                name: name.clone(),
                until: u64::MAX,
            };
            addresses.into_iter().map(admission).collect::<Vec<_>>()
        }));
    }
    lookups
        .into_iter()
        .filter_map(|lookup| lookup.recv().ok())
        .flatten()
        .collect()
}

pub fn allow(steps: &mut Steps, vmid: Vmid, openings: &[Opening]) -> Result<String> {
    let what = join(openings);
    let resolved = look_up(vmid, openings);
    let locked = lock(vmid)?;
    let facts = guarded_facts(&locked)?;
    let (findings, _) = facts.judge_change(&[]);
    if steps.refused_by(findings.into_iter().filter(spoils_plan)) {
        return Ok(format!("CT {vmid} was not changed"));
    }
    let mut is_quarantined = facts.container().is_quarantined;
    let around = facts.node().around.clone();
    let policy = edit_section(
        steps,
        facts,
        &format!("allow {what}"),
        Purpose::Open,
        edits(openings, Opening::add),
    )?;
    let mistakes = apply_edit(steps, &locked, &[])?;
    let obstacles = check_result(steps, &locked, &policy, |situation| {
        situation.admissions.extend(resolved);
        // `quarantine` cuts the traffic without waiting for our lock.
        is_quarantined |= situation.plan.quarantined;
        if is_quarantined {
            Vec::new()
        } else {
            after_allow(situation, openings)
        }
    });
    drop(locked);

    steps.findings.extend(mistakes);
    if policy.egress == Egress::Internet && openings.iter().any(Opening::is_name) {
        steps.findings.extend(idle_domains(vmid, &policy));
    }
    steps.findings.extend(door_to_node(vmid, &policy, &around));
    update_notes(steps, vmid);

    let is_blocked = obstacles
        .iter()
        .any(|finding| finding.refuses() && finding.id != Id::StillOpen);
    let verdict = if is_quarantined {
        "is allowed once it is released"
    } else if is_blocked {
        "is in its policy, but not open"
    } else if obstacles.iter().any(|finding| finding.id == Id::StillOpen) {
        "is allowed, and so are other sources"
    } else if obstacles.is_empty() {
        "is allowed"
    } else {
        "is allowed, but not all of it may be open"
    };
    steps.findings.extend(obstacles);
    Ok(format!("CT {vmid}: {what} {verdict}"))
}

pub fn revoke(steps: &mut Steps, vmid: Vmid, openings: &[Opening]) -> Result<String> {
    let what = join(openings);
    let locked = lock(vmid)?;
    let facts = guarded_facts(&locked)?;
    let file = facts.node().policy.clone();
    let edited = edit_section(
        steps,
        facts,
        &format!("revoke {what}"),
        Purpose::Close,
        edits(openings, Opening::remove),
    );
    let mistakes = apply_edit(steps, &locked, openings)?;
    let has_changed = !steps.done.is_empty();
    let still_open = match &edited {
        Ok(policy) => check_result(steps, &locked, policy, |situation| {
            let revocation = Revocation {
                situation,
                file: &file,
                policy,
                has_changed,
            };
            openings
                .iter()
                .flat_map(|opening| revocation.still_open(opening))
                .collect()
        }),
        Err(_) => Vec::new(),
    };
    drop(locked);

    let is_spoiled = !mistakes.is_empty();
    steps
        .findings
        .extend(mistakes.into_iter().map(|finding| Finding {
            severity: Severity::Warn,
            ..finding
        }));
    match edited {
        Ok(_) => {}
        // Then the rules were narrowed all the same.
        Err(error) if is_spoiled => {
            let finding = Finding::refuse(
                Id::NotSaved,
                "it opens again when the policy file is repaired",
            );
            let fix = "remove the entry when you repair the file";
            steps
                .findings
                .push(finding.because(format!("{error:#}")).fix(fix));
            return Ok(format!("CT {vmid}: {what} is closed only for now"));
        }
        Err(error) => return Err(error),
    }
    update_notes(steps, vmid);

    let message = if still_open.iter().any(Finding::refuses) {
        format!("CT {vmid}: not all of {what} is closed")
    } else if !has_changed {
        format!("CT {vmid}: no entry matched {what}; `agentguard status {vmid}` lists what is open")
    } else if still_open.iter().any(|finding| finding.id == Id::StillOpen) {
        format!("CT {vmid}: {what} is closed, except for DNS")
    } else {
        format!("CT {vmid}: {what} is closed")
    };
    for finding in still_open {
        if !steps.findings.contains(&finding) {
            steps.findings.push(finding);
        }
    }
    Ok(message)
}
