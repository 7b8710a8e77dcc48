//! Checks and frees storage space before a snapshot or a new disk.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail};
use time::OffsetDateTime;

use agentguard_plan::judge::free_space::{SpaceShortage, shortage, shortage_for_new};
use agentguard_plan::judge::snapshots::reclaimable;
use agentguard_pve::container::Config;
use agentguard_pve::storage::Storages;

use crate::node::proxmox::pools;

/// Passes expendable snapshots to `delete` until there is enough free space for a new one. Returns
/// the remaining shortage, if any.
///
/// `delete` returns whether it deleted the snapshot. The snapshots in `expiring`, which would be
/// pruned anyway, are deleted first.
pub fn reclaim_space(
    config: &Config,
    storages: &Storages,
    expiring: &[String],
    mut delete: impl FnMut(&str) -> Result<bool>,
) -> Result<Option<SpaceShortage>> {
    let section = &config.current;
    let measure = || {
        anyhow::Ok(shortage(
            section,
            &pools::usage_of_sections([section], storages)?,
        ))
    };
    let mut found = measure()?;
    for name in reclaimable(config, expiring, OffsetDateTime::now_utc()) {
        if !found.as_ref().is_some_and(SpaceShortage::deleting_helps) {
            break;
        }
        if !delete(&name)? {
            continue;
        }
        let is_freed = pools::await_freed(section, storages);
        found = measure()?;
        // The storage has not released the space yet. Continuing would delete every snapshot,
        // although one may have been enough.
        if !is_freed {
            break;
        }
    }
    Ok(found)
}

/// Fails unless the storage has space for a new disk of this size and one full rewrite of it.
/// `purpose` and `fix` appear in the error message.
pub fn require_free_space(
    storages: &Storages,
    id: &str,
    bytes: u64,
    purpose: &str,
    fix: &str,
) -> Result<()> {
    let storage = storages
        .get(id)
        .with_context(|| format!("the storage `{id}` does not exist"))?;
    match shortage_for_new(&pools::usage(storage, &BTreeSet::new())?, bytes) {
        Some(shortage) => bail!(
            "there is not enough free space for {purpose}: {}; {fix}",
            shortage.reason()
        ),
        None => Ok(()),
    }
}
