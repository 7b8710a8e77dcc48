//! The `snapshot` and `snapshots --clear` commands.

use anyhow::{Result, bail};
use serde::Serialize;
use time::OffsetDateTime;

use agentguard_guard::gather;
use agentguard_guard::node::proxmox::pct::option;
use agentguard_plan::command;
use agentguard_plan::judge::facts::Container;
use agentguard_plan::judge::free_space::SpaceShortage;
use agentguard_plan::judge::identity::Identity;
use agentguard_plan::judge::snapshots::{
    BASE, BASE_DESCRIPTION, MANUAL, SnapshotRole, description, is_complete, taken_at,
    unsupported_mount, unused_name,
};
use agentguard_plan::model::event::EventKind;
use agentguard_plan::model::finding::{Finding, Id};
use agentguard_plan::model::fix::Fix;
use agentguard_plan::model::text::{count, join};
use agentguard_pve::id::Vmid;

use crate::change::lock::require_changeable;
use crate::change::section::keep_section_without_id;
use crate::change::steps::Steps;
use crate::change::summary::Summary;
use crate::platform::Platform;

/// Takes a snapshot. A quarantined container is frozen again afterwards, because Proxmox thaws it.
pub(super) fn create(platform: &impl Platform, vmid: Vmid, name: &str, text: &str) -> Result<()> {
    let identity = Identity::of(&platform.container(vmid)?, &platform.policy());
    let taken = platform.pct(
        "snapshot",
        vmid,
        &[
            name,
            &option("description", description(text, identity.known_id())),
        ],
    );
    let frozen = platform.freeze_if_quarantined(vmid);
    taken?;
    platform.claim_log(&identity);
    platform.log(vmid, EventKind::Snapshot, &format!("took snapshot {name}"));
    frozen
}

pub(super) fn delete(
    steps: &mut Steps<impl Platform>,
    container: &Container,
    name: &str,
) -> Result<()> {
    let platform = steps.platform;
    // An incomplete snapshot can only be deleted with `--force`.
    let force = container
        .config
        .snapshots
        .get(name)
        .is_some_and(|snapshot| !is_complete(snapshot));
    steps.run(format!("delete snapshot {name}"), || {
        platform.pct(
            "delsnapshot",
            container.vmid,
            &[name, &option("force", u8::from(force))],
        )?;
        platform.log(
            container.vmid,
            EventKind::Snapshot,
            &format!("deleted snapshot {name}"),
        );
        Ok(())
    })?;
    Ok(())
}

/// Frees space by deleting the oldest automatic snapshots, as a start would. Returns the remaining
/// shortage, if any.
pub(super) fn reclaim_space(
    steps: &mut Steps<impl Platform>,
    container: &Container,
) -> Result<Option<SpaceShortage>> {
    let platform = steps.platform;
    let before = steps.done.len();
    let shortage = platform.reclaim_space(&container.config, |name| {
        delete(steps, container, name)?;
        Ok(!steps.dry_run)
    })?;
    // A dry run cannot know how much space the deletions would free.
    let is_unknown = steps.dry_run && steps.done.len() > before;
    Ok(if is_unknown { None } else { shortage })
}

/// Takes the base snapshot, replacing any existing one.
pub fn take_base(steps: &mut Steps<impl Platform>, container: &Container) -> Result<()> {
    let platform = steps.platform;
    if container.config.snapshots.contains_key(BASE) {
        delete(steps, container, BASE)?;
    }

    steps
        .run(format!("take snapshot {BASE}"), || {
            create(platform, container.vmid, BASE, BASE_DESCRIPTION)
        })
        .map(drop)
}

/// The result of `snapshot`.
#[derive(Serialize)]
pub struct SnapshotResult {
    #[serde(skip)]
    pub vmid: Vmid,
    pub snapshot: String,
}

impl Summary for SnapshotResult {
    fn summary(&self) -> String {
        let Self { vmid, snapshot } = self;
        if snapshot == BASE {
            format!("the present state of CT {vmid} is its base")
        } else {
            format!("CT {vmid} has snapshot {snapshot}, which is never pruned")
        }
    }
}

/// Takes a manual snapshot or, with `as_base`, makes the current state the base.
pub fn snapshot(
    steps: &mut Steps<impl Platform>,
    vmid: Vmid,
    as_base: bool,
    text: Option<&str>,
) -> Result<SnapshotResult> {
    let platform = steps.platform;
    let _lock = platform.lock_command(vmid)?;
    let container = platform.guarded_container(vmid)?;
    require_changeable(platform, &container)?;
    if container.is_quarantined {
        bail!(
            "CT {vmid} is quarantined, and a snapshot would thaw it; first run: agentguard release {vmid}"
        );
    }
    if container.is_template() {
        bail!("CT {vmid} is a template, which Proxmox cannot snapshot");
    }
    let section = &container.config.current;
    if let Some((_, reason, fix)) =
        unsupported_mount(vmid, section, &platform.node_name()?, &platform.storages()?)
    {
        bail!("CT {vmid} cannot be snapshotted: {reason}; {fix}");
    }
    let name = unused_name(MANUAL, &container.config, OffsetDateTime::now_utc());
    let text = text.unwrap_or("taken by hand");
    let take = |steps: &mut Steps<_>| {
        steps.run(format!("take snapshot {name}"), || {
            create(platform, vmid, &name, text)
        })
    };
    let replaces = as_base && container.config.snapshots.contains_key(BASE);
    if replaces {
        steps.confirm(&format!(
            "Delete the old {BASE} of CT {vmid}, and make the present state the base?"
        ))?;
    }
    if let Some(shortage) = reclaim_space(steps, &container)? {
        bail!(
            "not enough free space for a snapshot of CT {vmid}: {}; free up space on the storage",
            shortage.reason()
        );
    }
    if !as_base {
        take(steps)?;
        return Ok(SnapshotResult {
            vmid,
            snapshot: name,
        });
    }
    // Snapshots cannot be renamed. Take a temporary one to prove that the storage works before the
    // old base is deleted.
    if replaces {
        take(steps)?;
    }
    take_base(steps, &container)?;
    if replaces {
        delete(steps, &container, &name)?;
    }
    Ok(SnapshotResult {
        vmid,
        snapshot: BASE.into(),
    })
}

/// The result of `snapshots --clear`.
#[derive(Serialize)]
pub struct ClearResult {
    #[serde(skip)]
    pub vmid: Vmid,
    pub deleted: Vec<String>,
}

impl Summary for ClearResult {
    fn summary(&self) -> String {
        format!(
            "CT {} is cleared of agentguard's snapshots; a guarded start takes a new base",
            self.vmid
        )
    }
}

/// Returns the fix that deletes snapshots which agentguard does not delete itself.
pub(super) fn deletion_fix(vmid: Vmid, names: &[&String]) -> Fix {
    let commands = names
        .iter()
        .map(|name| command!["pct", "delsnapshot", vmid, name]);
    Fix::run_all("if you no longer need them", commands)
}

/// Deletes agentguard's deletable snapshots after confirmation, and warns about any that remain.
pub fn clear(steps: &mut Steps<impl Platform>, vmid: Vmid) -> Result<ClearResult> {
    let platform = steps.platform;
    let _lock = platform.lock_command(vmid)?;
    let container = platform.container(vmid)?;
    require_changeable(platform, &container)?;
    let (deletable, kept): (Vec<_>, Vec<_>) = container
        .config
        .snapshots
        .keys()
        .partition(|name| SnapshotRole::of(name).is_deletable());
    if !deletable.is_empty() {
        steps.confirm(&format!(
            "Delete {} of CT {vmid} ({})?",
            count(deletable.len() as u64, "snapshot"),
            join(&deletable)
        ))?;
    }
    if !container.is_guarded() && !deletable.is_empty() {
        keep_section_without_id(steps, &container);
    }
    for name in &deletable {
        delete(steps, &container, name)?;
    }
    if !kept.is_empty() {
        let message = format!(
            "these snapshots remain, and also block a migration or conversion to a template: {}",
            join(&kept)
        );
        let fix = deletion_fix(vmid, &kept);
        steps
            .findings
            .push(Finding::warn(Id::OtherSnapshots, message).fix(fix));
    }
    Ok(ClearResult {
        vmid,
        deleted: deletable.into_iter().cloned().collect(),
    })
}

/// One snapshot in the output of `agentguard snapshots`.
#[derive(Serialize)]
pub struct SnapshotRow {
    pub name: String,
    pub time: Option<i64>,
    pub role: SnapshotRole,
    pub complete: bool,
    pub description: String,
}

/// The result of `snapshots`.
#[derive(Serialize)]
pub struct SnapshotList {
    pub vmid: Vmid,
    pub snapshots: Vec<SnapshotRow>,
}

/// Lists the snapshots of a container, oldest first.
pub fn list(vmid: Vmid) -> Result<SnapshotList> {
    let config = gather::container(vmid)?.config;
    let mut all: Vec<_> = config
        .snapshots
        .iter()
        .map(|(name, snapshot)| SnapshotRow {
            name: name.clone(),
            time: taken_at(snapshot),
            role: SnapshotRole::of(name),
            complete: is_complete(snapshot),
            description: String::from_utf8_lossy(&snapshot.notes)
                .lines()
                .next()
                .unwrap_or_default()
                .into(),
        })
        .collect();
    all.sort_by_key(|snapshot| (snapshot.time, snapshot.role != SnapshotRole::Base));
    Ok(SnapshotList {
        vmid,
        snapshots: all,
    })
}
