//! The `allow` and `revoke` commands. They do not call `pct`, so they also work on a locked
//! container.

use anyhow::{Result, ensure};
use serde::Serialize;

use agentguard_guard::gather;
use agentguard_guard::held_lock::HeldLock;
use agentguard_guard::permit::Facts;
use agentguard_guard::reconcile::reconcile;
use agentguard_plan::command;
use agentguard_plan::judge::assess::invalidates_plan;
use agentguard_plan::judge::network::{ineffective_domains, node_login_exposed};
use agentguard_plan::model::duration::format_seconds;
use agentguard_plan::model::facts::POLICY_FILE;
use agentguard_plan::model::finding::{Finding, Id, Severity};
use agentguard_plan::model::plan::Egress;
use agentguard_plan::model::temporary::format_deadline;
use agentguard_plan::model::text::join;
use agentguard_plan::policy::{
    AccessEntry, Editor, EffectivePolicy, MaskedPolicy, Policy, TemporaryEntry, arguments,
};
use agentguard_pve::id::Vmid;
use agentguard_sys::{clock, files};

use super::{Revocation, after_allow};
use crate::change::section::{Edit, EditPurpose, edit_section};
use crate::change::steps::Steps;
use crate::change::summary::Summary;
use crate::explain::network_state::NetworkState;
use crate::labels::update_notes;
use crate::platform::Platform;

type OpeningEdit = fn(&AccessEntry, &mut Editor, &EffectivePolicy) -> Result<(), String>;

/// The effect of `allow` or `revoke`, as checked against the active rules.
pub enum AccessOutcome {
    Refused,
    AllowedAfterRelease,
    StillBlocked,
    AllowedForOtherSources,
    Allowed,
    PartlyAllowed,
    ClosedButNotSaved,
    PartlyClosed,
    NoMatch,
    ClosedExceptDns,
    Closed,
}

/// The result of `allow` or `revoke`.
#[derive(Serialize)]
pub struct AccessResult {
    #[serde(skip)]
    pub vmid: Vmid,
    #[serde(skip)]
    pub entries: Vec<AccessEntry>,
    #[serde(skip)]
    pub outcome: AccessOutcome,
    /// When the first of the entries expires, in seconds since the epoch.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expires: Option<i64>,
    /// For `allow --for`, each entry's deadline, or `None` for an entry that was already permanent.
    #[serde(skip)]
    pub deadlines: Vec<Option<i64>>,
}

impl Summary for AccessResult {
    fn summary(&self) -> String {
        let mut summary = self.describe_outcome();
        let is_uniform = self.deadlines.iter().all(|until| *until == self.expires);
        for (entry, until) in self.entries.iter().zip(&self.deadlines) {
            let lifetime = match until {
                Some(until) => format!("expires at {}", format_deadline(*until)),
                None => "was already allowed permanently, and does not expire".into(),
            };
            if is_uniform {
                return format!("{summary}; it {lifetime}");
            }
            summary += &format!("; {entry} {lifetime}");
        }
        summary
    }
}

impl AccessResult {
    fn new(vmid: Vmid, entries: &[AccessEntry], outcome: AccessOutcome) -> Self {
        Self {
            vmid,
            entries: entries.to_vec(),
            outcome,
            expires: None,
            deadlines: Vec::new(),
        }
    }

    fn describe_outcome(&self) -> String {
        let vmid = self.vmid;
        let what = join(&self.entries);
        match self.outcome {
            AccessOutcome::Refused => format!("CT {vmid} was not changed"),
            AccessOutcome::AllowedAfterRelease => {
                format!("CT {vmid}: {what} is allowed once it is released")
            }
            AccessOutcome::StillBlocked => {
                format!("CT {vmid}: {what} is in its policy, but not open")
            }
            AccessOutcome::AllowedForOtherSources => {
                format!("CT {vmid}: {what} is allowed, and so are other sources")
            }
            AccessOutcome::Allowed => format!("CT {vmid}: {what} is allowed"),
            AccessOutcome::PartlyAllowed => {
                format!("CT {vmid}: {what} is allowed, but not all of it may be open")
            }
            AccessOutcome::ClosedButNotSaved => format!("CT {vmid}: {what} is closed only for now"),
            AccessOutcome::PartlyClosed => {
                format!("CT {vmid}: {what} is still reachable, at least in part")
            }
            AccessOutcome::NoMatch => format!(
                "CT {vmid}: no entry matched {what}; `agentguard status {vmid}` lists what is open"
            ),
            AccessOutcome::ClosedExceptDns => {
                format!("CT {vmid}: {what} is closed, except for DNS")
            }
            AccessOutcome::Closed => format!("CT {vmid}: {what} is closed"),
        }
    }
}

fn edits(openings: &[AccessEntry], change: OpeningEdit) -> Vec<Edit<'_>> {
    let edit = |opening| {
        Box::new(move |editor: &mut Editor, policy: &EffectivePolicy| {
            change(opening, editor, policy)
        }) as Edit
    };
    openings.iter().map(edit).collect()
}

fn temporary_edits(openings: &[AccessEntry], now: i64, seconds: u32) -> Vec<Edit<'static>> {
    let edit = |opening: &AccessEntry| {
        let entry = TemporaryEntry {
            entry: opening.clone(),
            until: now + i64::from(seconds),
        };
        Box::new(move |editor: &mut Editor, policy: &EffectivePolicy| {
            entry.add(editor, policy, now)
        }) as Edit
    };
    openings.iter().map(edit).collect()
}

fn lock<P: Platform>(platform: &P, vmid: Vmid) -> Result<P::ContainerLock> {
    platform.guarded_container(vmid)?;
    platform.require_quorum()?;
    platform.lock_container(vmid)
}

fn guarded_facts<L: HeldLock>(locked: &L) -> Result<Facts<'_, L>> {
    let facts = Facts::gather(locked)?;
    gather::require_guarded(facts.container())?;
    Ok(facts)
}

/// Updates the container's rules to match the edited policy. Returns the findings that make the
/// policy invalid.
pub fn apply_edit<P: Platform>(
    steps: &mut Steps<P>,
    locked: &P::ContainerLock,
    revoked: &[AccessEntry],
) -> Result<Vec<Finding>> {
    let facts = Facts::gather(locked)?;
    let vmid = facts.container().vmid;
    if facts.container().is_quarantined {
        let note = Finding::note(
            Id::Quarantined,
            "the container is quarantined, so all traffic is still blocked",
        );
        steps
            .findings
            .push(note.fix(command!["agentguard", "release", vmid]));
    }
    let apply = || reconcile(&facts, revoked);
    let reconciled = if steps.done.is_empty() {
        // The policy is unchanged, but an earlier attempt may have been interrupted before it
        // updated the rules.
        if steps.dry_run { None } else { Some(apply()?) }
    } else if locked.init().is_some() {
        steps.run("apply it to the running container", apply)?
    } else {
        steps.run("update its firewall file", apply)?
    };
    Ok(reconciled
        .into_iter()
        .flat_map(|done| done.findings)
        .filter(invalidates_plan)
        .collect())
}

/// Checks the effect of a change against the active plan, the kernel and the Proxmox firewall
/// rules. If the check cannot run, it returns a warning and the change stays in place. The caller
/// must hold the container's lock.
fn check_result(
    steps: &Steps<impl Platform>,
    vmid: Vmid,
    policy: &EffectivePolicy,
    judge: impl FnOnce(&mut NetworkState) -> Vec<Finding>,
) -> Vec<Finding> {
    match steps
        .platform
        .network_state(vmid, steps.dry_run.then_some(policy))
    {
        Ok(mut situation) => judge(&mut situation),
        Err(error) => {
            vec![
                Finding::warn(Id::Unchecked, "could not check the result")
                    .because(format!("{error:#}")),
            ]
        }
    }
}

/// Adds entries to the container's policy, applies them, and checks that they take effect.
pub fn allow(
    steps: &mut Steps<impl Platform>,
    vmid: Vmid,
    openings: &[AccessEntry],
) -> Result<AccessResult> {
    allow_for(steps, vmid, openings, None)
}

/// Like [`allow`], but with a `lifetime` the entries expire after that many seconds.
pub fn allow_for(
    steps: &mut Steps<impl Platform>,
    vmid: Vmid,
    openings: &[AccessEntry],
    lifetime: Option<u32>,
) -> Result<AccessResult> {
    let what = join(openings);
    let result = |outcome| AccessResult::new(vmid, openings, outcome);
    let resolved = steps.platform.resolve_exact_names(vmid, openings);
    let locked = lock(steps.platform, vmid)?;
    let facts = guarded_facts(&locked)?;
    let (findings, _) = facts.judge_change(&[]);
    if steps.refused_by(findings.into_iter().filter(invalidates_plan)) {
        return Ok(result(AccessOutcome::Refused));
    }
    let mut is_quarantined = facts.container().is_quarantined;
    let around = facts.node().environment.clone();
    let now = clock::now();
    let (step, edits) = match lifetime {
        Some(seconds) => (
            format!("allow {what} for {}", format_seconds(seconds)),
            temporary_edits(openings, now, seconds),
        ),
        None => (format!("allow {what}"), edits(openings, AccessEntry::add)),
    };
    let policy = edit_section(steps, facts, &step, EditPurpose::Open, edits)?;
    let policy_errors = apply_edit(steps, &locked, &[])?;
    let obstacles = check_result(steps, vmid, &policy, |situation| {
        situation.admissions.extend(resolved);
        // `quarantine` blocks traffic without waiting for the container's lock, so it may have run
        // meanwhile.
        is_quarantined |= situation.plan.quarantined;
        if is_quarantined {
            Vec::new()
        } else {
            after_allow(situation, openings)
        }
    });
    drop(locked);

    steps.findings.extend(policy_errors);
    let deadlines: Vec<_> = match lifetime {
        Some(_) => openings.iter().map(|it| policy.expiry_of(it)).collect(),
        None => Vec::new(),
    };
    let policy = policy.at(now);
    if policy.egress == Egress::Internet && openings.iter().any(AccessEntry::is_name) {
        steps.findings.extend(ineffective_domains(vmid, &policy));
    }
    steps
        .findings
        .extend(node_login_exposed(vmid, &policy, &around));
    update_notes(steps, vmid);

    let is_blocked = obstacles
        .iter()
        .any(|finding| finding.refuses() && finding.id != Id::StillOpen);
    let verdict = if is_quarantined {
        AccessOutcome::AllowedAfterRelease
    } else if is_blocked {
        AccessOutcome::StillBlocked
    } else if obstacles.iter().any(|finding| finding.id == Id::StillOpen) {
        AccessOutcome::AllowedForOtherSources
    } else if obstacles.is_empty() {
        AccessOutcome::Allowed
    } else {
        AccessOutcome::PartlyAllowed
    };
    steps.findings.extend(obstacles);
    Ok(AccessResult {
        expires: deadlines.iter().flatten().min().copied(),
        deadlines,
        ..result(verdict)
    })
}

/// Removes entries from the container's policy, applies the change, and reports what is still open.
pub fn revoke(
    steps: &mut Steps<impl Platform>,
    vmid: Vmid,
    openings: &[AccessEntry],
) -> Result<AccessResult> {
    let what = join(openings);
    let result = |outcome| AccessResult::new(vmid, openings, outcome);
    let locked = lock(steps.platform, vmid)?;
    let facts = guarded_facts(&locked)?;
    let file = facts.node().policy.clone();
    let edited = edit_section(
        steps,
        facts,
        &format!("revoke {what}"),
        EditPurpose::Close,
        edits(openings, AccessEntry::remove),
    );
    let policy_errors = apply_edit(steps, &locked, openings)?;
    let has_changed = !steps.done.is_empty();
    let still_open = match &edited {
        Ok(policy) => check_result(steps, vmid, policy, |situation| {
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

    let is_policy_invalid = !policy_errors.is_empty();
    steps
        .findings
        .extend(policy_errors.into_iter().map(|finding| Finding {
            severity: Severity::Warn,
            ..finding
        }));
    match edited {
        Ok(_) => {}
        // The edit was not saved, but the revoked entries were still removed from the loaded rules.
        Err(error) if is_policy_invalid => {
            let finding = Finding::refuse(
                Id::NotSaved,
                "it opens again when the policy file is repaired",
            );
            let fix = "remove the entry when you repair the file";
            steps
                .findings
                .push(finding.because(format!("{error:#}")).fix(fix));
            return Ok(result(AccessOutcome::ClosedButNotSaved));
        }
        Err(error) => return Err(error),
    }
    update_notes(steps, vmid);

    let outcome = if still_open.iter().any(Finding::refuses) {
        AccessOutcome::PartlyClosed
    } else if !has_changed {
        AccessOutcome::NoMatch
    } else if still_open.iter().any(|finding| finding.id == Id::StillOpen) {
        AccessOutcome::ClosedExceptDns
    } else {
        AccessOutcome::Closed
    };
    for finding in still_open {
        if !steps.findings.contains(&finding) {
            steps.findings.push(finding);
        }
    }
    Ok(result(outcome))
}

/// Rejects a name that is not a valid target, unless the policy already contains it.
///
/// A stray word would otherwise widen the revocation: `ADDR udp` would revoke all of `ADDR`.
pub fn reject_unknown_targets(vmid: Vmid, openings: &[AccessEntry]) -> Result<()> {
    for opening in openings {
        if let AccessEntry::Name(entry) = opening
            && let Err(problem) = arguments::target(&entry.to_string())
        {
            let file = files::read(POLICY_FILE)?.unwrap_or_default();
            let stored = Policy::parse(&MaskedPolicy::of(&file).readable)
                .effective(vmid)
                .domains;
            ensure!(stored.iter().any(|(other, _)| other == entry), problem);
        }
    }
    Ok(())
}
