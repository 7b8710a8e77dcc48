//! The `rollback` command.

pub mod check;
pub(crate) mod replication;
pub(crate) mod replication_jobs;
pub(crate) mod zfs;

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde::Serialize;

use agentguard_guard::permit::Facts;
use agentguard_guard::reconcile::reconcile;
use agentguard_plan::judge;
use agentguard_plan::judge::facts::{Container, Node, has_hookscript};
use agentguard_plan::judge::identity::{Identity, SectionOwner};
use agentguard_plan::judge::network::with_firewall;
use agentguard_plan::judge::snapshots::{SnapshotRole, blocking_snapshots, is_complete};
use agentguard_plan::model::event::EventKind;
use agentguard_plan::model::facts::HOOKSCRIPT;
use agentguard_plan::model::finding::{Finding, Id};
use agentguard_plan::model::fix::Fix;
use agentguard_plan::model::text::join;
use agentguard_pve::container::{ConfigEntry, ConfigSection};
use agentguard_pve::id::Vmid;
use agentguard_pve::property::Nic;
use agentguard_pve::replication::replicated;
use agentguard_sys::clock;

use crate::change::lock::require_changeable;
use crate::change::section::{Edit, EditPurpose, edit_section};
use crate::change::settings::{self, ConfigChanges, hookscript_to_keep, keep_hookscript};
use crate::change::steps::Steps;
use crate::change::summary::Summary;
use crate::labels::{has_block, render, update_notes};
use crate::platform::Platform;
use crate::snapshots;
use check::Rollback;

/// How long to wait for a running replication job before refusing the rollback.
const REPLICATION_PRECHECK_TIMEOUT: Duration = Duration::from_secs(10);
/// How long to wait for a replication job that starts later, when the rollback can no longer be
/// refused.
const REPLICATION_WAIT_TIMEOUT: Duration = Duration::from_secs(600);

/// How the container is restarted after the rollback.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Restart {
    No,
    Directly,
    ThroughHa,
}

/// Returns how to restart the container, and a finding if its HA state prevents a rollback now.
fn restart_method(
    platform: &impl Platform,
    vmid: Vmid,
    node: &Node,
) -> Result<(Restart, Option<Finding>)> {
    let is_running = platform.is_running(vmid);
    let Some(resource) = platform.ha_resource(vmid)? else {
        return Ok((
            if is_running {
                Restart::Directly
            } else {
                Restart::No
            },
            None,
        ));
    };
    let restart = if judge::ha::keeps_running(&resource) {
        Restart::ThroughHa
    } else {
        Restart::No
    };
    let obstacle = judge::ha::rollback_blocker(&resource, &node.name, is_running, clock::now());
    Ok((restart, obstacle.or(judge::ha::failed(vmid, &resource))))
}

/// Returns a finding if replication prevents Proxmox from deleting these snapshots or from rolling
/// back.
fn replication_obstacle(
    platform: &impl Platform,
    node: &Node,
    container: &Container,
    to_delete: &[String],
) -> Result<Option<Finding>> {
    let vmid = container.vmid;
    if !platform.await_replication(vmid, REPLICATION_PRECHECK_TIMEOUT)? {
        return Ok(Some(replication::in_progress(vmid)));
    }
    let jobs = platform.replication_jobs(vmid)?;
    if jobs.is_empty() {
        return Ok(None);
    }
    let mut volumes = Vec::new();
    for snapshot in to_delete
        .iter()
        .filter_map(|name| container.config.snapshots.get(name))
    {
        volumes.extend(platform.zfs_snapshots(&replicated(snapshot), &node.storages)?);
    }
    Ok(replication::blocks_deleting(&jobs, &volumes))
}

fn replication_reminder(
    platform: &impl Platform,
    vmid: Vmid,
    node: &Node,
    target: &ConfigSection,
) -> Option<Finding> {
    let jobs = platform
        .replication_jobs(vmid)
        .ok()
        .filter(|jobs| !jobs.is_empty())?;
    replication::must_run(
        &jobs,
        &platform
            .zfs_snapshots(&replicated(target), &node.storages)
            .ok()?,
    )
}

/// Returns the guard settings that the snapshot's config lacks. The tag and `firewall=1` are only
/// restored if `enable` or `create` set them and the administrator has not removed them.
fn settings_to_keep(container: &Container, target: &ConfigSection) -> ConfigChanges {
    let now = &container.config.current;
    let mut changes = ConfigChanges::new();
    if !has_hookscript(target) {
        changes.push(("hookscript".into(), Some(HOOKSCRIPT.into())));
    }
    let has_tag = render::has_tag(now.get("tags").unwrap_or_default());
    if has_tag && let Some(tags) = render::tags(target.get("tags").unwrap_or_default(), true) {
        changes.push(("tags".into(), Some(tags)));
    }
    if has_tag || has_block(container) {
        let has_firewall = |entry: &ConfigEntry| Nic::parse(entry).is_ok_and(|nic| nic.firewall);
        for entry in target.numbered("net") {
            if !has_firewall(entry) && now.keys.get(&entry.key).is_some_and(has_firewall) {
                changes.push((entry.key.clone(), Some(with_firewall(&entry.value))));
            }
        }
    }
    changes
}

/// Returns agentguard's newer snapshots, which ZFS requires to be deleted first. Adds a refusal and
/// returns `None` if other snapshots also block the rollback.
fn snapshots_to_delete(
    steps: &mut Steps<impl Platform>,
    node: &Node,
    container: &Container,
    name: &str,
    target: &ConfigSection,
) -> Result<Option<Vec<String>>> {
    let platform = steps.platform;
    let vmid = container.vmid;
    let newer = blocking_snapshots(name, &platform.zfs_snapshots(target, &node.storages)?);
    let is_deletable = |name: &String| {
        container.config.snapshots.contains_key(name) && SnapshotRole::of(name).is_deletable()
    };
    let (deletable, others): (Vec<_>, Vec<_>) = newer.into_iter().partition(is_deletable);
    if others.is_empty() {
        return Ok(Some(deletable));
    }
    let message = format!(
        "ZFS rolls back only to its newest snapshot, and these are newer: {}",
        join(&others)
    );
    let (known, foreign): (Vec<_>, Vec<_>) = others
        .iter()
        .partition(|name| container.config.snapshots.contains_key(*name));
    let mut fix = Fix::default();
    if !known.is_empty() {
        fix = snapshots::deletion_fix(vmid, &known);
    }
    if !foreign.is_empty() {
        fix = fix.and(format!(
            "Proxmox does not know {}, which only `zfs destroy` can delete",
            join(foreign)
        ));
    }
    let copy = format!("pct clone {vmid} $(pvesh get /cluster/nextid) --snapname {name}");
    fix = fix.and(format!("or copy the old state instead: {copy}"));
    steps
        .findings
        .push(Finding::refuse(Id::NewerSnapshots, message).fix(fix));
    Ok(None)
}

/// Returns a refusal if the snapshot's hookscript does not exist. That script becomes `chain`, so
/// every start would fail.
fn missing_script(
    platform: &impl Platform,
    node: &Node,
    name: &str,
    script: Option<&str>,
) -> Option<Finding> {
    let script = script.filter(|script| !platform.script_exists(node, script))?;
    let message = format!("the snapshot {name} has the hookscript {script}, which does not exist");
    Some(
        Finding::refuse(Id::Chain, message)
            .key("hookscript")
            .fix("restore the script"),
    )
}

/// Adapts the policy to the snapshot's config, which the rollback also restores. That config may
/// have a different hookscript or hostname, or lack the guard.
fn prepare_policy(
    steps: &mut Steps<impl Platform>,
    vmid: Vmid,
    target: &ConfigSection,
    script: Option<String>,
) -> Result<()> {
    let platform = steps.platform;
    let locked = platform.lock_container(vmid)?;
    let facts = Facts::gather(&locked)?;
    if !steps.dry_run && facts.container().mark == Ok(None) {
        // Write the mark, because nothing else guards the container between the rollback and `pct
        // set`.
        reconcile(&facts, &[])?;
    }
    let facts = Facts::gather(&locked)?;
    let identity = facts.identity();
    let named = facts.node().policy.section_hostname(vmid);
    if let Some(script) = script {
        keep_hookscript(steps, facts, &script)?;
    } else if identity.owner == SectionOwner::This
        && named.is_some_and(|name| Some(name) != target.get("hostname"))
    {
        let adopt: Edit = Box::new(|editor, _| {
            editor.adopt(identity.id);
            Ok(())
        });
        edit_section(
            steps,
            facts,
            "replace `hostname` with its id",
            EditPurpose::Close,
            vec![adopt],
        )?;
    }
    Ok(())
}

fn await_replication(steps: &mut Steps<impl Platform>, vmid: Vmid) -> Result<()> {
    let platform = steps.platform;
    if !platform.await_replication(vmid, Duration::ZERO)? {
        steps.run("wait for the container's replication", || {
            ensure!(
                platform.await_replication(vmid, REPLICATION_WAIT_TIMEOUT)?,
                "see `pvesr status --guest {vmid}`"
            );
            Ok(())
        })?;
    }
    Ok(())
}

fn perform_rollback(
    steps: &mut Steps<impl Platform>,
    container: &Container,
    name: &str,
    to_delete: &[String],
    changes: &ConfigChanges,
) -> Result<()> {
    let platform = steps.platform;
    let vmid = container.vmid;
    for name in to_delete {
        await_replication(steps, vmid)?;
        snapshots::delete(steps, container, name)?;
    }
    await_replication(steps, vmid)?;
    steps.run(format!("roll back to {name}"), || {
        platform.pct("rollback", vmid, &[name])?;
        platform.log(vmid, EventKind::Snapshot, &format!("rolled back to {name}"));
        Ok(())
    })?;
    settings::set(steps, vmid, changes)?;
    update_notes(steps, vmid);
    Ok(())
}

/// Stops the container through HA, runs `work`, and starts it again. If `pct rollback` stopped the
/// container directly, HA would try to start it, fail on the lock, and then relocate it or give up.
///
/// Returns the node on which HA started the container, or `None` in a dry run.
fn while_stopped_by_ha<P: Platform>(
    steps: &mut Steps<P>,
    vmid: Vmid,
    work: impl FnOnce(&mut Steps<P>) -> Result<()>,
) -> Result<Option<String>> {
    let platform = steps.platform;
    let stopped = steps.run("stop the container through HA", || {
        ensure!(
            !platform.ha_stop(vmid)?.has_failed(),
            "HA has given up on the container; see `ha-manager status`"
        );
        Ok(())
    });
    if let Err(error) = stopped.and_then(|_| work(steps)) {
        if steps.dry_run {
            return Err(error);
        }
        return Err(match platform.ha_request_start(vmid) {
            Ok(()) => anyhow!("{error:#}; HA's requested state is `started` again"),
            Err(_) => anyhow!(
                "{error:#}; to make HA start the container again: {}",
                judge::ha::recovery_command(vmid)
            ),
        });
    }
    steps.run("restart the container through HA", || {
        let resource = platform.ha_start(vmid)?;
        let node = resource.runs_on().with_context(|| {
            format!(
                "HA has given up; see `agentguard check {vmid}`, then run: {}",
                judge::ha::recovery_command(vmid)
            )
        })?;
        Ok(node.to_owned())
    })
}

/// Whether the container was rolled back.
pub enum RollbackOutcome {
    Refused,
    RolledBack,
    /// The container was rolled back, and HA started it on another node.
    Relocated {
        node: String,
    },
}

/// The result of `rollback`.
#[derive(Serialize)]
pub struct RollbackResult {
    #[serde(skip)]
    pub vmid: Vmid,
    pub snapshot: String,
    #[serde(skip)]
    pub outcome: RollbackOutcome,
}

impl Summary for RollbackResult {
    fn summary(&self) -> String {
        let Self {
            vmid,
            snapshot,
            outcome,
        } = self;
        match outcome {
            RollbackOutcome::Refused => format!("CT {vmid} was not rolled back"),
            RollbackOutcome::RolledBack => format!("CT {vmid} is back at {snapshot}, and guarded"),
            RollbackOutcome::Relocated { node } => {
                format!("CT {vmid} is back at {snapshot}, and HA has started it on node {node}")
            }
        }
    }
}

/// Rolls a guarded container back to a snapshot, and keeps it guarded.
pub fn rollback(
    steps: &mut Steps<impl Platform>,
    vmid: Vmid,
    name: &str,
) -> Result<RollbackResult> {
    roll_back(steps, vmid, name, true)
}

/// Like [`rollback`], but fails instead of deleting newer snapshots on ZFS.
pub fn rollback_keeping_snapshots(
    steps: &mut Steps<impl Platform>,
    vmid: Vmid,
    name: &str,
) -> Result<RollbackResult> {
    roll_back(steps, vmid, name, false)
}

fn roll_back(
    steps: &mut Steps<impl Platform>,
    vmid: Vmid,
    name: &str,
    may_delete: bool,
) -> Result<RollbackResult> {
    let platform = steps.platform;
    let result = |outcome| RollbackResult {
        vmid,
        snapshot: name.into(),
        outcome,
    };
    let _lock = platform.lock_command(vmid)?;
    let container = platform.guarded_container(vmid)?;
    let node = platform.node()?;
    require_changeable(platform, &container)?;
    let target = container
        .config
        .snapshots
        .get(name)
        .filter(|snapshot| is_complete(snapshot));
    let target = target.with_context(|| {
        format!(
            "CT {vmid} has no complete snapshot `{name}`; `agentguard snapshots {vmid}` lists them"
        )
    })?;
    let script = hookscript_to_keep(target, &Identity::of(&container, &node.policy))?;
    let changes = settings_to_keep(&container, target);
    let (restart, ha_finding) = restart_method(platform, vmid, &node)?;
    let mut findings = check::judge(
        &node,
        &container,
        &platform.start_facts(&node, &container),
        &Rollback {
            name,
            changes: &changes,
            restarts: restart != Restart::No,
            under_ha: restart == Restart::ThroughHa,
        },
    );
    findings.extend(ha_finding);
    findings.extend(missing_script(platform, &node, name, script.as_deref()));
    let is_refused = findings.iter().any(Finding::refuses);
    steps.findings.extend(findings);
    if is_refused {
        return Ok(result(RollbackOutcome::Refused));
    }
    let Some(to_delete) = snapshots_to_delete(steps, &node, &container, name, target)? else {
        return Ok(result(RollbackOutcome::Refused));
    };
    ensure!(
        may_delete || to_delete.is_empty(),
        "ZFS rolls back only to its newest snapshot; first have these newer ones deleted: {}",
        join(&to_delete)
    );
    if steps.refused_by(replication_obstacle(
        platform, &node, &container, &to_delete,
    )?) {
        return Ok(result(RollbackOutcome::Refused));
    }
    let mut question = format!("Everything in CT {vmid} since {name} will be lost.");
    if !to_delete.is_empty() {
        question += &format!(
            " ZFS also needs these newer snapshots deleted: {}.",
            join(&to_delete)
        );
    }
    steps.confirm(&format!("{question} Roll back?"))?;

    // Check HA again, because the confirmation may have taken a long time.
    let (restart, ha_finding) = restart_method(platform, vmid, &node)?;
    if steps.refused_by(ha_finding) {
        return Ok(result(RollbackOutcome::Refused));
    }
    prepare_policy(steps, vmid, target, script)?;
    let work =
        |steps: &mut Steps<_>| perform_rollback(steps, &container, name, &to_delete, &changes);
    let mut started_on = None;
    if restart == Restart::ThroughHa {
        started_on = while_stopped_by_ha(steps, vmid, work)?;
    } else {
        work(steps)?;
    }
    if restart == Restart::Directly {
        steps.run("restart the container", || platform.pct("start", vmid, &[]))?;
    }
    if !steps.dry_run {
        steps
            .findings
            .extend(replication_reminder(platform, vmid, &node, target));
    }
    Ok(result(match started_on {
        Some(other) if other != node.name => RollbackOutcome::Relocated { node: other },
        _ => RollbackOutcome::RolledBack,
    }))
}
