//! The `destroy` command.

use anyhow::{Result, ensure};
use serde::Serialize;

use agentguard_admin::change::lock::require_changeable;
use agentguard_admin::change::section::drop_section;
use agentguard_admin::change::steps::Steps;
use agentguard_admin::change::summary::Summary;
use agentguard_plan::judge::facts::Container;
use agentguard_plan::judge::identity::{Identity, SectionOwner, known_ids};
use agentguard_plan::model::container_id::ContainerId;
use agentguard_plan::model::text::{count, display_path, join};
use agentguard_pve::id::Vmid;

use crate::copies::method::dependants;
use crate::copies::remove::{destroy_with_rules, remove_old_templates};
use crate::platform::SandboxPlatform;
use crate::run::record::RunRecord;

/// Returns the container, or fails if it must not be destroyed.
pub(crate) fn destroyable(platform: &impl SandboxPlatform, vmid: Vmid) -> Result<Container> {
    let container = platform.container(vmid)?;
    ensure!(
        container.is_guarded(),
        "CT {vmid} is not guarded, so agentguard leaves it alone; use: pct destroy {vmid}"
    );
    require_changeable(platform, &container)?;
    ensure!(
        !container.is_quarantined,
        "CT {vmid} is quarantined; first run: agentguard release {vmid}"
    );
    let config = &container.config.current;
    ensure!(
        !config.flag("protection"),
        "CT {vmid} is protected; first run: pct set {vmid} --protection 0"
    );
    ensure!(
        platform.ha_resource(vmid)?.is_none(),
        "HA manages CT {vmid}; first run: ha-manager remove ct:{vmid}"
    );
    let linked = dependants(config, &platform.all_configs()?);
    ensure!(
        linked.is_empty(),
        "these containers are linked to CT {vmid}; destroy them first: {}",
        join(linked)
    );
    Ok(container)
}

/// Describes what a run would lose if its copy were destroyed, for the confirmation prompt.
fn describe_loss(run: &RunRecord) -> String {
    let undelivered = join(
        run.undelivered()
            .map(|output| display_path(output.guest.as_ref())),
    );
    let state = if run.is_active() { "active" } else { "ended" };
    let loss = if undelivered.is_empty() {
        String::new()
    } else {
        format!(", and {undelivered} was not copied out")
    };
    format!("This container is the copy of the {state} {run}{loss}. ")
}

/// The result of `destroy`.
#[derive(Serialize)]
pub struct DestroyResult {
    #[serde(skip)]
    pub vmid: Vmid,
}

impl Summary for DestroyResult {
    fn summary(&self) -> String {
        let vmid = &self.vmid;
        format!("CT {vmid} is destroyed; `agentguard log {vmid}` still shows its log")
    }
}

/// Destroys the container with its rules, section and recipe, provided that it still has this id.
/// The caller must hold its command lock.
pub(crate) fn destroy_confirmed(
    steps: &mut Steps<impl SandboxPlatform>,
    vmid: Vmid,
    id: Option<&ContainerId>,
) -> Result<()> {
    let platform = steps.platform;
    // Check again, because the confirmation may have taken minutes.
    let container = destroyable(platform, vmid)?;
    ensure!(
        known_ids(&container).first() == id,
        "CT {vmid} has been replaced meanwhile; nothing was done"
    );
    let owner = Identity::of(&container, &platform.policy()).owner;
    steps.run(format!("destroy CT {vmid}"), || {
        destroy_with_rules(platform, vmid)?;
        platform.remove_recipe(vmid)
    })?;
    if owner == SectionOwner::This {
        drop_section(steps, vmid)?;
    }
    Ok(())
}

/// Destroys a guarded container after confirmation, and removes its rules and policy section.
pub fn destroy<P: SandboxPlatform>(steps: &mut Steps<P>, vmid: Vmid) -> Result<DestroyResult> {
    let platform = steps.platform;
    let lock = platform.lock_command(vmid)?;
    let container = destroyable(platform, vmid)?;
    let ids = known_ids(&container);
    let run = platform
        .open_runs()
        .into_iter()
        .find(|run| run.copy.as_ref().is_some_and(|copy| ids.contains(&copy.id)));
    let config = container.config;
    steps.confirm(&format!(
        "{}Destroy CT {vmid} ({}), with its disks and {}?",
        run.as_ref().map(describe_loss).unwrap_or_default(),
        config.current.get("hostname").unwrap_or_default(),
        count(config.snapshots.len() as u64, "snapshot")
    ))?;
    destroy_confirmed(steps, vmid, ids.first())?;
    drop(lock);
    if let Some(run) = run.filter(|_| !steps.dry_run) {
        P::recover_run(steps, &run)?;
    }
    remove_old_templates(steps)?;
    Ok(DestroyResult { vmid })
}
