//! The states of a container's files that `diff` and `cp` can read: the present, and each snapshot.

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

const ENDING: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum State {
    Now,
    Snapshot(String),
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Now => f.write_str("now"),
            Self::Snapshot(name) => f.write_str(name),
        }
    }
}

impl State {
    /// The `agentguard-` of a snapshot's name may be left out.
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
                bail!("`{name}` stands where a snapshot belongs; for a path, use --path or --patch")
            }
            None if snapshots.is_empty() => bail!("CT {vmid} has no snapshots"),
            None => bail!(
                "CT {vmid} has no snapshot `{name}`; it has {}",
                join(snapshots.keys())
            ),
        }
    }
}

/// Its first process, if it runs. A container that is just ending is waited for.
pub fn init_of(vmid: Vmid) -> Result<Option<Init>> {
    let settled = || {
        let init = match records::running(vmid).and_then(|record| record.init) {
            Some(init) => Some(init),
            None if lxc::running().contains(&vmid) => Init::find(vmid)?,
            None => return Ok(Some(None)),
        };
        // A process that is exiting has no root any more.
        Ok(init
            .filter(|init| init.proc_file("root").exists())
            .map(Some))
    };
    poll(ENDING, settled)?
        .with_context(|| format!("CT {vmid} is still starting or stopping; try again"))
}

/// What is on its volumes.
pub fn volumes(container: &Container, state: &State) -> Result<View> {
    let Container { vmid, config, .. } = container;
    match (state, init_of(*vmid)?) {
        (State::Snapshot(name), _) => View::mount(
            *vmid,
            Some(name),
            config.snapshots.get(name).unwrap_or(&config.current),
        ),
        (State::Now, Some(init)) => View::volumes_in_use(*vmid, init, &config.current),
        (State::Now, None) => View::mount(*vmid, None, &config.current),
    }
}

/// Returns a FUSE mount of the guest's own in or above a tree. It cannot be read while the guest is frozen.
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

/// Like [`volumes`], but a running container's files are as it sees them, with what is in its memory.
///
/// In a quarantined container no mount may hide a file, so that holds only if `path` may be in memory.
pub fn files(container: &Container, state: &State, path: &Path) -> Result<View> {
    match init_of(container.vmid)?.filter(|_| *state == State::Now) {
        Some(init)
            if !container.is_quarantined
                || (is_volatile(path) && fuse_mount_at(init, path)?.is_none()) =>
        {
            View::inside(init, &container.config.current)
        }
        _ => volumes(container, state),
    }
}
