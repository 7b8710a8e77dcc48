//! Makes room on the storage before a snapshot.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail};
use time::OffsetDateTime;

use agentguard_plan::judge::free_space::{Shortage, shortage, shortage_for_new};
use agentguard_plan::judge::snapshots::spare;
use agentguard_pve::container::Config;
use agentguard_pve::storage::Storages;

use crate::node::proxmox::pools;

/// Hands spare snapshots to `delete` until there is room for one more. Returns the shortage that is left.
///
/// `delete` answers whether that snapshot is gone. Those that are `expiring` anyway go first.
pub fn make_room(
    config: &Config,
    storages: &Storages,
    expiring: &[String],
    mut delete: impl FnMut(&str) -> Result<bool>,
) -> Result<Option<Shortage>> {
    let section = &config.current;
    let measure = || anyhow::Ok(shortage(section, &pools::survey([section], storages)?));
    let mut found = measure()?;
    for name in spare(config, expiring, OffsetDateTime::now_utc()) {
        if !found.as_ref().is_some_and(Shortage::deleting_helps) {
            break;
        }
        if !delete(&name)? {
            continue;
        }
        let is_freed = pools::await_freed(section, storages);
        found = measure()?;
        // To go on would delete all of them, while the first may have been enough.
        if !is_freed {
            break;
        }
    }
    Ok(found)
}

/// Fails if a new disk of this size, rewritten once, would not fit. `purpose` and `fix` are for the message.
pub fn require_room(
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
        Some(shortage) => bail!("there is no room for {purpose}: {}; {fix}", shortage.why()),
        None => Ok(()),
    }
}
