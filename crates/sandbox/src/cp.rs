//! The `cp` command.

use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use agentguard_guard::gather;
use agentguard_guestfs::limits::{TransferLimits, TransferStats};
use agentguard_guestfs::originals::Originals;
use agentguard_guestfs::spool::Spool;
use agentguard_guestfs::transfer::{Transfer, TransferEndpoint, export, import, transfer};
use agentguard_guestfs::view::View;
use agentguard_pve::id::Vmid;

use crate::diff::states::{self, FileState};
use crate::exec::running_init;

const NEEDS_GUEST: &str = "with `-`, the other side must be in a container, as in 101:/srv/app";

/// The source or destination of a copy operation.
#[derive(Clone, Debug)]
pub struct CopyEndpoint {
    /// The container and an optional snapshot name, or `None` for a path on the node.
    pub guest: Option<(Vmid, Option<String>)>,
    pub path: PathBuf,
}

impl CopyEndpoint {
    pub fn on_node(path: &Path) -> Self {
        Self {
            guest: None,
            path: path.into(),
        }
    }
}

pub struct CpOptions<'a> {
    pub user: Option<&'a str>,
    pub max_bytes: u64,
}

fn open_for_reading(vmid: Vmid, snapshot: Option<&str>, path: &Path) -> Result<View> {
    let container = gather::guarded_container(vmid)?;
    states::files(
        &container,
        &snapshot.map_or(Ok(FileState::Now), |name| {
            FileState::named(&container, name)
        })?,
        path,
    )
}

fn open_for_writing(vmid: Vmid, snapshot: Option<&str>) -> Result<View> {
    ensure!(
        snapshot.is_none(),
        "a snapshot cannot be written to; leave out the part after @"
    );
    let container = gather::guarded_container(vmid)?;
    ensure!(
        !container.is_quarantined,
        "CT {vmid} is quarantined, so its files cannot be modified"
    );
    View::inside(running_init(vmid)?, &container.config.current)
}

/// Returns whether the path has the form `DIR/.`, which means the directory's contents, as in
/// cp(1).
fn refers_to_contents(path: &Path) -> bool {
    path.as_os_str().as_encoded_bytes().ends_with(b"/.")
}

/// Copies a file or directory tree between the node and a container, or between containers.
pub fn cp(from: &CopyEndpoint, to: &CopyEndpoint, options: &CpOptions) -> Result<TransferStats> {
    let target = to
        .guest
        .as_ref()
        .map(|(vmid, snapshot)| open_for_writing(*vmid, snapshot.as_deref()))
        .transpose()?;
    let source = from
        .guest
        .as_ref()
        .map(|(vmid, snapshot)| open_for_reading(*vmid, snapshot.as_deref(), &from.path));
    let source = source.transpose()?;
    let is_same_place = from.path == to.path && source.is_some() && target.is_some();
    let is_exact = refers_to_contents(&from.path) || is_same_place;
    transfer(Transfer {
        from: TransferEndpoint {
            tree: source.as_ref().map(|view| &view.tree),
            path: &from.path,
        },
        to: TransferEndpoint {
            tree: target.as_ref().map(|view| &view.tree),
            path: &to.path,
        },
        name: from.path.file_name().filter(|_| !is_exact).map(Into::into),
        user: options.user,
        take_ownership: false,
        max_bytes: options.max_bytes,
        originals: &Originals::default(),
    })
}

/// Writes a guest's file or tree to `output` as a tar archive.
pub fn to_archive(
    from: &CopyEndpoint,
    max_bytes: u64,
    output: &mut dyn Write,
) -> Result<TransferStats> {
    let (vmid, snapshot) = from.guest.as_ref().context(NEEDS_GUEST)?;
    let view = open_for_reading(*vmid, snapshot.as_deref(), &from.path)?;
    let name = from
        .path
        .file_name()
        .filter(|_| !refers_to_contents(&from.path))
        .unwrap_or(".".as_ref());
    if !view.holds_volumes() {
        return export(
            &view.tree,
            &from.path,
            name.into(),
            TransferLimits {
                max_bytes,
                free_space: None,
            },
            output,
        );
    }
    let mut spool = Spool::new()?;
    let limits = TransferLimits {
        max_bytes,
        free_space: Some(spool.capacity),
    };
    let stats = export(&view.tree, &from.path, name.into(), limits, &mut spool.file)?;
    drop(view);
    spool.replay(output)?;
    Ok(stats)
}

/// Extracts a tar archive into a guest's directory.
pub fn from_archive(
    to: &CopyEndpoint,
    options: &CpOptions,
    input: impl Read,
) -> Result<TransferStats> {
    let (vmid, snapshot) = to.guest.as_ref().context(NEEDS_GUEST)?;
    import(
        &open_for_writing(*vmid, snapshot.as_deref())?.tree,
        &to.path,
        options.user,
        options.max_bytes,
        input,
    )
}
