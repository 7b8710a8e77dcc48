//! Flag files that record a quarantine on the container's node, in addition to its mark in
//! `VMID.fw`. Anyone who can edit the container's firewall can edit the mark, but not the flag.
//!
//! The files are empty, so they need neither quorum nor free space. The one under `/var/lib`
//! survives a reboot.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;

use agentguard_plan::model::container_id::ContainerId;
use agentguard_pve::id::Vmid;
use agentguard_sys::files::{self};

use crate::state::Location;

const DIRECTORIES: [Location; 2] = [Location::RuntimeDir, Location::PersistentDir];

/// Sets the flag. It is named after the container id, so that a later container with the same VMID
/// does not inherit it.
pub fn set(vmid: Vmid, id: Option<ContainerId>) -> Result<()> {
    let name = id.map_or(vmid.to_string(), |id| id.to_string());
    let write = |directory: Location| {
        files::replace(
            directory.create_dir()?.join(format!("{name}.quarantine")),
            b"",
        )
    };
    DIRECTORIES.map(write).into_iter().collect()
}

fn paths(vmid: Vmid, ids: &[ContainerId]) -> impl Iterator<Item = String> {
    let names = ids
        .iter()
        .map(ToString::to_string)
        .chain([vmid.to_string()]);
    names.flat_map(|name| DIRECTORIES.map(|directory| format!("{directory}/{name}.quarantine")))
}

pub fn is_set(vmid: Vmid, ids: &[ContainerId]) -> bool {
    paths(vmid, ids).any(|path| Path::new(&path).exists())
}

/// Returns the VMIDs that have a flag. A flag may belong to an earlier container with that VMID.
pub fn flagged() -> BTreeSet<Vmid> {
    let vmid_of = |name: String| {
        let name = name.strip_suffix(".quarantine")?;
        name.parse()
            .ok()
            .or_else(|| name.parse::<ContainerId>().ok().map(|id| id.vmid))
    };
    DIRECTORIES
        .into_iter()
        .flat_map(Location::entries)
        .filter_map(vmid_of)
        .collect()
}

pub fn clear(vmid: Vmid, ids: &[ContainerId]) -> Result<()> {
    paths(vmid, ids).try_for_each(files::remove)
}

/// Replaces a flag that was set before the container had this id.
pub fn bind(id: ContainerId) -> Result<()> {
    set(id.vmid, Some(id))?;
    clear(id.vmid, &[])
}

/// Clears the flags of every container that had this VMID.
pub fn clear_all(vmid: Vmid) -> Result<()> {
    let names = DIRECTORIES.into_iter().flat_map(Location::entries);
    let ids = names.filter_map(|name| name.strip_suffix(".quarantine")?.parse().ok());
    let ids: Vec<ContainerId> = ids.filter(|id: &ContainerId| id.vmid == vmid).collect();
    clear(vmid, &ids)
}
