//! Removes copies. A container is only removed if there is proof that agentguard created it.

use std::time::Duration;

use anyhow::{Result, ensure};

use agentguard_admin::change::section::drop_section;
use agentguard_admin::change::steps::Steps;
use agentguard_admin::platform::LocalNode;
use agentguard_guard::node::proxmox::pct::option;
use agentguard_plan::judge::facts::Container;
use agentguard_plan::judge::identity::known_ids;
use agentguard_plan::judge::snapshots::{BASE, id_in, is_complete, taken_at};
use agentguard_plan::model::container_id::ContainerId;
use agentguard_plan::model::event::EventKind;
use agentguard_plan::model::text::join;
use agentguard_pve::id::Vmid;

use super::method::dependants;
use super::record::{BaseVersion, CopyRecord};
use super::store::CopyClaim;
use crate::platform::SandboxPlatform;
use crate::run::record::KeepReason;

/// Identifies the current base snapshot of `source` by container id and creation time.
pub(super) fn base_of(source: &Container) -> BaseVersion {
    let base = source.config.snapshots.get(BASE);
    BaseVersion {
        id: base.and_then(id_in).or(known_ids(source).first().copied()),
        taken_at: base.and_then(taken_at),
    }
}

/// Returns the container with this VMID, if it is on this node.
pub fn local_container(platform: &impl SandboxPlatform, vmid: Vmid) -> Result<Option<Container>> {
    let here = platform.node_name()?;
    let is_here = platform
        .guests()?
        .get(&vmid)
        .is_some_and(|guest| guest.kind == "lxc" && guest.node == here);
    is_here.then(|| platform.container(vmid)).transpose()
}

/// Returns the container with this id, if this node has it.
pub fn container_with_id(id: ContainerId) -> Result<Option<Container>> {
    Ok(
        local_container(&LocalNode, id.vmid)?
            .filter(|container| known_ids(container).contains(&id)),
    )
}

/// Destroys a container for which no claim is held, and removes its rules.
pub fn destroy_with_rules(platform: &impl SandboxPlatform, vmid: Vmid) -> Result<()> {
    platform.pct("destroy", vmid, &[&option("force", 1)])?;
    platform.log(vmid, EventKind::Policy, "the container was destroyed");
    platform.remove_orphaned_rules(vmid)
}

/// Removes the rules and the policy section of a container that no longer exists.
pub fn clean_up_after(
    steps: &mut Steps<impl SandboxPlatform>,
    vmid: Vmid,
    id: Option<ContainerId>,
) -> Result<()> {
    let platform = steps.platform;
    platform.remove_orphaned_rules(vmid)?;
    if id.is_some()
        && platform.policy().section_id(vmid) == id
        && !platform.guests()?.contains_key(&vmid)
    {
        drop_section(steps, vmid)?;
    }
    Ok(())
}

/// Returns whether the copy has a config lock that a node crash can leave behind. It may only be
/// removed if no process that was started for the copy is still running.
pub fn has_stale_lock(copy: &Container) -> bool {
    matches!(
        copy.config.current.get("lock"),
        Some("create" | "snapshot" | "destroyed")
    )
}

/// Unlocks the copy's source, which an interrupted clone also leaves locked.
fn unlock_source(
    platform: &impl SandboxPlatform,
    record: &CopyRecord,
    copy: &Container,
) -> Result<()> {
    let has_lock = |container: &Container, lock| container.config.current.get("lock") == Some(lock);
    if has_lock(copy, "create")
        && local_container(platform, record.source)?.is_some_and(|it| has_lock(&it, "disk"))
    {
        platform.pct("unlock", record.source, &[])?;
    }
    Ok(())
}

/// Returns the reason if the administrator has protected the container from being destroyed.
pub fn admin_hold(copy: &Container) -> Option<KeepReason> {
    if copy.is_quarantined {
        return Some(KeepReason::Quarantined);
    }
    copy.config
        .current
        .flag("protection")
        .then_some(KeepReason::Protected)
}

fn reason_to_keep(platform: &impl SandboxPlatform, copy: &Container) -> Result<Option<String>> {
    if let Some(reason) = admin_hold(copy) {
        return Ok(Some(reason.to_string()));
    }
    let linked = if copy.is_template() {
        dependants(&copy.config.current, &platform.all_configs()?)
    } else {
        Vec::new()
    };
    Ok(
        (!linked.is_empty())
            .then(|| format!("these containers are linked to it: {}", join(linked))),
    )
}

/// Destroys the claimed copy, or returns the reason for keeping it. A kept copy then belongs to the
/// administrator. On error, the record stays so that the removal can be retried.
pub fn remove<P: SandboxPlatform>(steps: &mut Steps<P>, claim: P::Claim) -> Result<Option<String>> {
    let platform = steps.platform;
    let vmid = claim.vmid();
    platform.remove_host_keys(vmid);
    let Some(mut record) = platform.copy_record(vmid) else {
        return Ok(Some("agentguard has no record of making it".into()));
    };
    match local_container(platform, vmid)? {
        Some(copy) if record.matches_config(&copy.config.current) => {
            // The base snapshot is the last step of `create`, so the installation has finished.
            if record.is_installing && copy.config.snapshots.get(BASE).is_some_and(is_complete) {
                return claim
                    .delete_record()
                    .map(|()| Some("it is complete".into()));
            }
            if let Some(reason) = reason_to_keep(platform, &copy)? {
                if record.is_installing {
                    P::end_installation(steps, vmid)?;
                }
                return claim.delete_record().map(|()| Some(reason));
            }
            if record.id.is_none() {
                record.id = known_ids(&copy).first().copied();
                claim.save(&record)?;
            }
            steps
                .run_bare(format!("destroy CT {vmid}"), || {
                    unlock_source(platform, &record, &copy)?;
                    if has_stale_lock(&copy) {
                        claim.pct("unlock", &[])?;
                    }
                    claim.pct("destroy", &[&option("force", 1)])
                })
                // Do not leave the container running with the permissive policy used during
                // installation.
                .inspect_err(|_| _ = platform.kill(vmid))?;
            platform.log(
                vmid,
                EventKind::Policy,
                "the container was destroyed, because it was not needed or not finished",
            );
        }
        Some(_) => {
            return claim
                .delete_record()
                .map(|()| Some(KeepReason::Unmarked.to_string()));
        }
        None => {}
    }
    clean_up_after(steps, vmid, record.id)?;
    claim.delete_record().map(|()| None)
}

/// Removes templates whose base was deleted or replaced, once no copy is linked to them.
pub fn remove_old_templates(steps: &mut Steps<impl SandboxPlatform>) -> Result<()> {
    let platform = steps.platform;
    for record in platform
        .copy_records()
        .into_iter()
        .filter(|record| record.template_of.is_some())
    {
        let template = local_container(platform, record.vmid)?
            .filter(|it| record.matches_config(&it.config.current));
        if let Some(template) = template {
            let is_current = local_container(platform, record.source)?
                .map(|source| base_of(&source))
                == record.template_of;
            if is_current || reason_to_keep(platform, &template)?.is_some() {
                continue;
            }
        }
        if !steps.dry_run
            && let Some(claim) = platform.claim_copy(record.vmid, Duration::ZERO)?
        {
            remove(steps, claim)?;
        }
    }
    Ok(())
}

/// Removes containers left unfinished by a command that has exited, and the records of copies that
/// no longer exist.
pub fn reap_copies(steps: &mut Steps<impl SandboxPlatform>) -> Result<()> {
    let platform = steps.platform;
    let mut problems = Vec::new();
    for vmid in platform
        .copy_records()
        .into_iter()
        .map(|record| record.vmid)
    {
        // Wait briefly, because the service holds each claim for a moment while it checks it.
        let Some(claim) = platform.claim_copy(vmid, Duration::from_millis(50))? else {
            continue;
        };
        let Some(record) = platform.copy_record(vmid) else {
            continue;
        };
        if !record.is_unfinished() && local_container(platform, vmid)?.is_some() {
            continue;
        }
        match remove(steps, claim) {
            Ok(None) => {}
            Ok(Some(reason)) => {
                platform.log(
                    vmid,
                    EventKind::Policy,
                    &format!(
                        "the command that created the container has exited, and the container is kept: {reason}"
                    ),
                );
            }
            Err(error) => problems.push(format!("{error:#}")),
        }
    }
    ensure!(problems.is_empty(), problems.join("; "));
    Ok(())
}
