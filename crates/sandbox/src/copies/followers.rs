//! Applies changes of a container to its followers: the copies of its runs, and the template that
//! they are linked to.
//!
//! Each follower has a complete section of its own, so it keeps its limits when the source is
//! destroyed.

use std::fmt;

use anyhow::{Context, Result, ensure};

use agentguard_admin::access::allow::{self, AccessResult, apply_edit};
use agentguard_admin::change::section::{Edit, EditPurpose, edit_section};
use agentguard_admin::change::steps::Steps;
use agentguard_admin::platform::LocalNode;
use agentguard_admin::quarantine::{self, QuarantineResult, ReleaseResult};
use agentguard_guard::gather;
use agentguard_guard::node::proxmox::policy_store;
use agentguard_guard::permit::{Facts, LockedContainer};
use agentguard_plan::command;
use agentguard_plan::judge::assess::Assessment;
use agentguard_plan::judge::facts::Container;
use agentguard_plan::judge::identity::{Identity, known_ids};
use agentguard_plan::model::container_id::ContainerId;
use agentguard_plan::model::event::refusal_reasons;
use agentguard_plan::model::finding::{Finding, Id};
use agentguard_plan::model::fix::Fix;
use agentguard_plan::policy::{AccessEntry, SectionSettings};
use agentguard_pve::id::Vmid;

use super::remove::{container_with_id, local_container};
use super::store as copies;
use crate::pending;
use crate::run::record::RunRecord;
use crate::run::store::{self as runs, FOLLOWED};

struct Follower {
    id: ContainerId,
    source: ContainerId,
    /// The run that this copy belongs to, or `None` for a template.
    run: Option<RunRecord>,
}

impl fmt::Display for Follower {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.run {
            Some(run) => write!(f, "CT {}, the copy of {run}", self.id.vmid),
            None => write!(f, "CT {}, its template for linked copies", self.id.vmid),
        }
    }
}

/// Returns the settings in a container's own section.
pub fn own_settings(vmid: Vmid) -> Result<SectionSettings> {
    SectionSettings::of(policy_store::read()?.bytes(), Some(vmid))
        .context("the policy file is not valid TOML")
}

/// Returns the source's settings, or `None` if it is unguarded or its policy is invalid. The
/// followers then keep their settings.
fn settings_to_follow(source: &Container) -> Result<Option<SectionSettings>> {
    let file = policy_store::read()?;
    let node = gather::node_with(file.parse())?;
    if !source.is_guarded()
        || Assessment::of_network(&node, source, &source.config.current).is_untrusted()
    {
        return Ok(None);
    }
    let identity = Identity::of(source, &node.policy);
    let settings = SectionSettings::of(file.bytes(), identity.section());
    Ok(settings.map(|settings| match &identity.inherited {
        Some(name) => {
            settings.with_inherited_profile(name.to_string(), node.policy.profile_has_secrets(name))
        }
        None => settings,
    }))
}

impl Follower {
    fn of_run(run: RunRecord) -> Option<Self> {
        let id = run.copy.as_ref()?.id;
        Some(Self {
            id,
            source: run.source,
            run: Some(run),
        })
    }

    fn all() -> Vec<Self> {
        let templates = copies::all().into_iter().filter_map(|record| {
            let source = record.template_of?.id?;
            let template = local_container(&LocalNode, record.vmid).ok()??;
            let id = *known_ids(&template)
                .first()
                .filter(|_| record.matches_config(&template.config.current))?;
            Some(Self {
                id,
                source,
                run: None,
            })
        });
        runs::open()
            .into_iter()
            .filter_map(Self::of_run)
            .chain(templates)
            .collect()
    }

    /// Returns the followers of a container that still exist.
    fn of_source(vmid: Vmid) -> Result<Vec<Self>> {
        let ids = local_container(&LocalNode, vmid)?
            .as_ref()
            .map(known_ids)
            .unwrap_or_default();
        let mut followers = Self::all();
        followers
            .retain(|it| ids.contains(&it.source) && !matches!(container_with_id(it.id), Ok(None)));
        Ok(followers)
    }

    /// Finds the source anywhere in the cluster. It may have been migrated, and its section is the
    /// same on every node.
    fn find_source(&self) -> Result<Option<Container>> {
        let source = gather::container_in_cluster(self.source.vmid)?;
        Ok(source.filter(|source| known_ids(source).contains(&self.source)))
    }

    /// Returns the source's settings as last applied to this follower and as they are now, if they
    /// differ.
    fn pending_change(&self) -> Result<Option<(SectionSettings, SectionSettings)>> {
        let Some(source) = self.find_source()? else {
            return Ok(None);
        };
        let Some(new) = settings_to_follow(&source)? else {
            return Ok(None);
        };
        let followed = self
            .run
            .as_ref()
            .map(|run| runs::read(run.number, FOLLOWED))
            .transpose()?
            .flatten();
        let old = followed.map_or_else(|| own_settings(self.id.vmid), Ok)?;
        Ok((old != new).then_some((old, new)))
    }

    fn follow(&self) -> Result<()> {
        let locked = LockedContainer::take(self.id.vmid)?;
        if container_with_id(self.id)?.is_none_or(|container| !container.is_guarded()) {
            return Ok(());
        }
        let Some((old, new)) = self.pending_change()? else {
            return Ok(());
        };
        let steps = &mut Steps::silent();
        let edit: Edit = Box::new(|editor, _| old.apply_changes(&new, editor));
        edit_section(
            steps,
            Facts::gather(&locked)?,
            "follow its source",
            EditPurpose::Close,
            vec![edit],
        )?;
        let policy_errors = apply_edit(steps, &locked, &[])?;
        if let Some(run) = &self.run {
            runs::write(run.number, FOLLOWED, &new)?;
        }
        ensure!(policy_errors.is_empty(), refusal_reasons(&policy_errors));
        Ok(())
    }

    /// Runs a step for this follower. A failure makes the command fail, but the other followers are
    /// still processed.
    fn step(&self, steps: &mut Steps, verb: &str, work: impl FnOnce() -> Result<()>) {
        let Err(error) = steps.run_bare(format!("{verb} {self}"), work) else {
            return;
        };
        // Ignore the error if the follower is gone, because its run may have just ended.
        if !matches!(container_with_id(self.id), Ok(None)) {
            let vmid = self.id.vmid;
            let fix = Fix::run("repeat the command, or", command!["pct", "stop", vmid]);
            steps
                .findings
                .push(Finding::refuse(Id::Step, format!("{error:#}")).fix(fix));
        }
    }
}

/// Runs a command that changes the policy of a container, and then applies the change to its
/// followers.
pub fn change<T>(
    steps: &mut Steps,
    vmid: Vmid,
    command: impl FnOnce(&mut Steps) -> Result<T>,
) -> Result<T> {
    let result = command(steps)?;
    let has_changed = !steps.done.is_empty();
    for follower in Follower::of_source(vmid)? {
        if has_changed || follower.pending_change()?.is_some() {
            follower.step(steps, "apply it to", || follower.follow());
        }
    }
    if has_changed && !steps.dry_run {
        // After an error, an allowed target is merely listed again once its entry is gone.
        let _ = pending::record_approvals(vmid);
    }
    Ok(result)
}

/// Like [`change`], but also revokes entries that only a follower has, such as those from `run
/// --allow`.
pub fn revoke(steps: &mut Steps, vmid: Vmid, openings: &[AccessEntry]) -> Result<AccessResult> {
    allow::reject_unknown_targets(vmid, openings)?;
    let result = allow::revoke(steps, vmid, openings)?;
    let is_closed = !steps.findings.iter().any(Finding::refuses);
    for follower in Follower::of_source(vmid)? {
        follower.step(steps, "apply it to", || {
            follower.follow()?;
            let mut follower_steps = Steps::silent();
            allow::revoke(&mut follower_steps, follower.id.vmid, openings)?;
            ensure!(
                !is_closed || !follower_steps.findings.iter().any(Finding::refuses),
                refusal_reasons(&follower_steps.findings)
            );
            Ok(())
        });
    }
    Ok(result)
}

/// Quarantines a container and its followers. All traffic is blocked before the first snapshot is
/// taken, because snapshots are slow.
pub fn quarantine(steps: &mut Steps, vmid: Vmid) -> Result<QuarantineResult> {
    let source = gather::guarded_container(vmid)?;
    // Block the source first, so that a run that starts too late to be listed below detects the
    // quarantine itself.
    if !steps.dry_run {
        quarantine::block_immediately(steps.platform, &source);
    }
    let followers = Follower::of_source(vmid);
    for follower in followers.iter().flatten().filter(|_| !steps.dry_run) {
        container_with_id(follower.id)
            .iter()
            .flatten()
            .for_each(|container| quarantine::block_immediately(steps.platform, container));
    }
    let result = quarantine::quarantine(steps, vmid);
    let followers = followers?;
    for follower in &followers {
        let mut follower_steps = Steps::silent();
        follower.step(steps, "quarantine", || {
            quarantine::quarantine(&mut follower_steps, follower.id.vmid).map(drop)
        });
        let name = |finding: Finding| Finding {
            message: format!("{follower}: {}", finding.message),
            ..finding
        };
        steps
            .findings
            .extend(follower_steps.findings.into_iter().map(name));
    }
    result
}

/// Releases a container and its template. The copy of a run contains the suspect agent, so it stays
/// quarantined.
pub fn release(steps: &mut Steps, vmid: Vmid) -> Result<ReleaseResult> {
    let result = quarantine::release(steps, vmid)?;
    if steps.findings.iter().any(Finding::refuses) {
        return Ok(result);
    }
    for follower in Follower::of_source(vmid)? {
        let follower_vmid = follower.id.vmid;
        if !gather::container(follower_vmid)?.is_quarantined {
            continue;
        } else if follower.run.is_none() {
            follower.step(steps, "release", || {
                quarantine::release(&mut Steps::silent(), follower_vmid).map(drop)
            });
        } else {
            let note = Finding::note(Id::Quarantined, format!("{follower}, stays quarantined"));
            steps
                .findings
                .push(note.fix(command!["agentguard", "release", follower_vmid]));
        }
    }
    Ok(result)
}

/// Applies to a new copy the policy changes made to its source since the copy was created.
pub fn catch_up(run: &RunRecord) -> Result<()> {
    let source = container_with_id(run.source)?;
    ensure!(
        source.is_none_or(|source| !source.is_quarantined),
        "CT {} was quarantined",
        run.source.vmid
    );
    match Follower::of_run(run.clone()) {
        Some(follower) if follower.pending_change()?.is_some() => follower.follow(),
        _ => Ok(()),
    }
}

/// Returns whether any source's section has a change that was not propagated to its followers, such
/// as a manual edit.
pub fn any_outdated() -> bool {
    Follower::all()
        .iter()
        .any(|follower| matches!(follower.pending_change(), Ok(Some(_))))
}

/// Brings every follower up to date, and returns the failures.
pub fn follow_all() -> Vec<anyhow::Error> {
    let follow = |follower: Follower| {
        follower
            .follow()
            .with_context(|| format!("cannot update {follower}"))
            .err()
    };
    Follower::all().into_iter().filter_map(follow).collect()
}
