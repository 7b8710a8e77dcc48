//! Freezes containers, and records which running instances must stay frozen.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};

use agentguard_guard::node::container::lxc::Init;
use agentguard_guard::state::Location;
use agentguard_pve::id::Vmid;
use agentguard_sys::files::{self};

const FREEZE_TIMEOUT: Duration = Duration::from_secs(20);

/// Returns the cgroup that Proxmox freezes and thaws for a snapshot. `lxc-freeze` uses the parent
/// cgroup instead, which makes snapshots and backups wait indefinitely for their thaw.
fn cgroup(vmid: Vmid) -> Result<PathBuf> {
    let paths = ["", "/unified"]
        .map(|hybrid| PathBuf::from(format!("/sys/fs/cgroup{hybrid}/lxc/{vmid}/ns")));
    paths
        .into_iter()
        .find(|path| path.exists())
        .context("the container has no cgroup v2 directory")
}

/// Returns the name of the flag file. The file is empty, so it needs no free space.
fn flag_name(vmid: Vmid, init: Init) -> String {
    format!("{vmid}.{}.{}", init.pid, init.started)
}

/// Makes the service refreeze the container whenever something else thaws it, until the container
/// stops or [`thaw`] is called.
pub fn keep_frozen(vmid: Vmid, init: Init) -> Result<()> {
    files::replace(
        Location::FrozenDir
            .create_dir()?
            .join(flag_name(vmid, init)),
        b"",
    )
}

/// Removes the flag that [`keep_frozen`] set.
pub fn clear_flag(vmid: Vmid, init: Init) -> Result<()> {
    files::remove(Location::FrozenDir.path().join(flag_name(vmid, init)))
}

/// Returns the containers that are flagged to stay frozen, including those that have since stopped.
pub fn kept_frozen() -> Vec<(Vmid, Init)> {
    let parse = |name: &str| {
        let [vmid, pid, started] = name.split('.').collect::<Vec<_>>()[..] else {
            return None;
        };
        Some((
            vmid.parse().ok()?,
            Init {
                pid: pid.parse().ok()?,
                started: started.parse().ok()?,
            },
        ))
    };
    Location::FrozenDir
        .entries()
        .filter_map(|name| parse(&name))
        .collect()
}

/// Returns true if the container is frozen or is being frozen.
pub fn is_frozen(vmid: Vmid) -> Result<bool> {
    Ok(fs::read_to_string(cgroup(vmid)?.join("cgroup.freeze"))?.trim() == "1")
}

/// Freezes the container once, and waits until all of its processes have stopped.
pub fn suspend(vmid: Vmid) -> Result<()> {
    let cgroup = cgroup(vmid)?;
    fs::write(cgroup.join("cgroup.freeze"), "1")?;
    let is_done = || {
        Ok(fs::read_to_string(cgroup.join("cgroup.events"))?
            .contains("frozen 1")
            .then_some(()))
    };
    files::poll(FREEZE_TIMEOUT, is_done)?
        .context("some of the container's processes are stuck in the kernel")
}

/// Like [`suspend`], but also makes the service keep the container frozen.
pub fn freeze(vmid: Vmid, init: Init) -> Result<()> {
    let suspended = suspend(vmid);
    keep_frozen(vmid, init).and(suspended)
}

pub fn thaw(vmid: Vmid, init: Init) -> Result<()> {
    clear_flag(vmid, init)?;
    Ok(fs::write(cgroup(vmid)?.join("cgroup.freeze"), "0")?)
}
