//! Measures storage usage. Proxmox's own figures omit a thin pool's metadata, and take half a
//! second to get.

mod btrfs;
mod thin;
mod zfs;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};

use agentguard_plan::judge::free_space::{Capacity, StorageUsage, StorageUsages};
use agentguard_pve::container::ConfigSection;
use agentguard_pve::disk::disks;
use agentguard_pve::storage::{Storage, Storages};
use agentguard_sys::run;

use super::snapshots;

const SYNC_TIMEOUT: Duration = Duration::from_secs(60);

fn option<'a>(storage: &'a Storage, key: &str) -> Result<&'a str> {
    storage
        .get(key)
        .with_context(|| format!("the storage has no `{key}` in storage.cfg"))
}

fn simple_usage(storage: &Storage, total: u64, free: u64) -> StorageUsage {
    let gauge = Capacity {
        name: format!("the storage `{}`", storage.id),
        total,
        free,
        cost: 1.0,
    };
    StorageUsage {
        capacities: vec![gauge],
        ..StorageUsage::default()
    }
}

fn measure(storage: &Storage, volumes: &BTreeSet<&str>) -> Result<StorageUsage> {
    match storage.kind.as_str() {
        "lvmthin" => thin::usage(
            option(storage, "vgname")?,
            option(storage, "thinpool")?,
            volumes,
        ),
        "zfspool" => zfs::usage(option(storage, "pool")?, volumes),
        "btrfs" => btrfs::usage(&storage.id, Path::new(option(storage, "path")?), volumes),
        _ => snapshots::space(&storage.id).map(|(total, free)| simple_usage(storage, total, free)),
    }
}

/// Returns the usage of a storage, including the figures for the given volumes.
pub fn usage(storage: &Storage, volumes: &BTreeSet<&str>) -> Result<StorageUsage> {
    measure(storage, volumes)
        .with_context(|| format!("cannot determine the usage of the storage `{}`", storage.id))
}

/// Returns the snapshot-capable storages that these config sections use, each with its volumes.
fn in_use<'a>(
    sections: impl IntoIterator<Item = &'a ConfigSection>,
    storages: &'a Storages,
) -> Vec<(&'a Storage, BTreeSet<&'a str>)> {
    let mut volumes: BTreeMap<&str, BTreeSet<&str>> = BTreeMap::new();
    for disk in sections.into_iter().flat_map(disks) {
        volumes.entry(disk.storage).or_default().insert(disk.name);
    }
    let known = volumes
        .into_iter()
        .filter_map(|(id, names)| Some((storages.get(id)?, names)));
    known
        .filter(|(storage, _)| storage.is_enabled() && storage.can_snapshot() != Some(false))
        .collect()
}

/// Returns the usage of the storages that these config sections use, querying each storage once.
pub fn usage_of_sections<'a>(
    sections: impl IntoIterator<Item = &'a ConfigSection>,
    storages: &'a Storages,
) -> Result<StorageUsages> {
    let query =
        |(storage, volumes): (&Storage, _)| Ok((storage.id.clone(), usage(storage, &volumes)?));
    in_use(sections, storages).into_iter().map(query).collect()
}

/// Like [`survey`], but only for storages that report the space held by snapshots. A storage whose
/// query fails is omitted.
pub fn snapshot_usage_of_sections<'a>(
    sections: impl IntoIterator<Item = &'a ConfigSection>,
    storages: &'a Storages,
) -> StorageUsages {
    let on_zfs = in_use(sections, storages)
        .into_iter()
        .filter(|(storage, _)| storage.kind == "zfspool");
    on_zfs
        .filter_map(|(storage, volumes)| Some((storage.id.clone(), usage(storage, &volumes).ok()?)))
        .collect()
}

fn wait_until_freed(storage: &Storage) -> Result<bool> {
    let wait = |program, arguments: &[&str]| {
        run::check_output(run::system(program).args(arguments), "", SYNC_TIMEOUT)
    };
    match storage.kind.as_str() {
        "lvmthin" => {}
        "zfspool" => {
            wait(
                "zpool",
                &[
                    "wait",
                    "-t",
                    "free",
                    "--",
                    zfs::pool_of(option(storage, "pool")?),
                ],
            )?;
        }
        "btrfs" => {
            // The first commit wakes the btrfs cleaner thread, and the second frees the space that
            // it has released.
            for subject in ["filesystem", "subvolume", "filesystem"] {
                wait("btrfs", &[subject, "sync", option(storage, "path")?])?;
            }
        }
        _ => return Ok(false),
    }
    Ok(true)
}

/// Waits until the space of deleted snapshots is reported as free. Returns false if a storage may
/// still be freeing it.
pub fn await_freed(section: &ConfigSection, storages: &Storages) -> bool {
    in_use([section], storages)
        .into_iter()
        .all(|(storage, _)| wait_until_freed(storage).unwrap_or(false))
}
