//! The states of a container's files that `diff` and `cp` can read: the current state and each
//! snapshot.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};

use agentguard_guard::node::container::lxc::{self, Init};
use agentguard_guard::node::filter::records;
use agentguard_guestfs::view::View;
use agentguard_plan::judge::facts::Container;
use agentguard_plan::judge::snapshots::{BASE, PREFIX, is_complete};
use agentguard_plan::model::text::join;
use agentguard_pve::id::Vmid;
use agentguard_sys::files::{poll, read_text};

use crate::run::changes::is_volatile;

/// How long to wait for a container that is starting or stopping.
const TRANSITION_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FileState {
    Now,
    Snapshot(String),
}

impl fmt::Display for FileState {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Now => f.write_str("now"),
            Self::Snapshot(name) => f.write_str(name),
        }
    }
}

impl FileState {
    /// Parses the name of a state. The `agentguard-` prefix of a snapshot's name may be omitted.
    pub fn named(container: &Container, name: &str) -> Result<Self> {
        let vmid = container.vmid;
        let snapshots = &container.config.snapshots;
        let mut names = [name.to_owned(), format!("{PREFIX}{name}")].into_iter();
        match names.find(|name| snapshots.get(name).is_some_and(is_complete)) {
            Some(name) => Ok(Self::Snapshot(name)),
            None if ["now", "current"].contains(&name) => Ok(Self::Now),
            None if [BASE, "base"].contains(&name) => {
                bail!(
                    "CT {vmid} has no base snapshot; to take one: agentguard snapshot {vmid} --base"
                )
            }
            None if name.starts_with('/') => {
                bail!(
                    "expected a snapshot name, but got `{name}`; for a path, use --path or --patch"
                )
            }
            None if snapshots.is_empty() => bail!("CT {vmid} has no snapshots"),
            None => bail!(
                "CT {vmid} has no snapshot `{name}`; it has {}",
                join(snapshots.keys())
            ),
        }
    }
}

/// Returns the container's init process, or `None` if it is stopped. Waits for a container that is
/// shutting down.
pub fn init_of(vmid: Vmid) -> Result<Option<Init>> {
    let settled = || {
        let init = match records::running(vmid).and_then(|record| record.init) {
            Some(init) => Some(init),
            None if lxc::running().contains(&vmid) => Init::find(vmid)?,
            None => return Ok(Some(None)),
        };
        // An exiting process no longer has a root directory.
        Ok(init
            .filter(|init| init.proc_file("root").exists())
            .map(Some))
    };
    poll(TRANSITION_TIMEOUT, settled)?
        .with_context(|| format!("CT {vmid} is still starting or stopping; try again"))
}

/// Opens a view of the container's volumes in the given state.
pub fn volumes(container: &Container, state: &FileState) -> Result<View> {
    let Container { vmid, config, .. } = container;
    match (state, init_of(*vmid)?) {
        (FileState::Snapshot(name), _) => View::mount(
            *vmid,
            Some(name),
            config.snapshots.get(name).unwrap_or(&config.current),
        ),
        (FileState::Now, Some(init)) => View::volumes_in_use(*vmid, init, &config.current),
        (FileState::Now, None) => View::mount(*vmid, None, &config.current),
    }
}

/// Returns a FUSE mount that the guest made in or above `tree`. Such a mount cannot be read while
/// the guest is frozen.
pub fn fuse_mount_at(init: Init, tree: &Path) -> Result<Option<PathBuf>> {
    let mounts = read_text(init.proc_file("mounts"))?;
    Ok(mounts.lines().find_map(|line| {
        let [_, path, kind, ..] = line.split(' ').collect::<Vec<_>>()[..] else {
            return None;
        };
        let is_fuse = kind.split('.').next() == Some("fuse") && kind != "fuse.lxcfs";
        (is_fuse && (Path::new(path).starts_with(tree) || tree.starts_with(path)))
            .then(|| path.into())
    }))
}

/// Like [`volumes`], but shows a running container's files as the container sees them, including
/// in-memory file systems.
///
/// In a quarantined container, a mount must not be able to hide a file. So its own view is only
/// used if `path` may be in memory.
pub fn files(container: &Container, state: &FileState, path: &Path) -> Result<View> {
    match init_of(container.vmid)?.filter(|_| *state == FileState::Now) {
        Some(init)
            if !container.is_quarantined
                || (is_volatile(path) && fuse_mount_at(init, path)?.is_none()) =>
        {
            View::inside(init, &container.config.current)
        }
        _ => volumes(container, state),
    }
}
