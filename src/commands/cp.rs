//! `cp`.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::exec::running_init;
use super::states::{self, State};
use crate::guard::gather;
use crate::node::guest_files::limits::Tally;
use crate::node::guest_files::transfer::{Place, Transfer, transfer};
use crate::node::guest_files::view::View;
use crate::pve::id::Vmid;

#[derive(Clone, Debug)]
pub struct Location {
    /// The container, and perhaps a snapshot of it. None is the node.
    pub guest: Option<(Vmid, Option<String>)>,
    pub path: PathBuf,
}

impl Location {
    pub fn on_node(path: &Path) -> Self {
        Self { guest: None, path: path.into() }
    }

    pub fn in_guest(vmid: Vmid, path: &Path) -> Self {
        Self { guest: Some((vmid, None)), path: path.into() }
    }
}

pub struct CpOptions<'a> {
    pub user: Option<&'a str>,
    pub max_bytes: u64,
    /// The destination is the copy itself, even if it is a directory that exists, and all of it is the user's.
    pub is_for_run: bool,
}

fn to_read(vmid: Vmid, snapshot: Option<&str>) -> Result<View> {
    let container = gather::guarded_container(vmid)?;
    states::files(&container, &snapshot.map_or(Ok(State::Now), |name| State::named(&container, name))?)
}

fn to_write(vmid: Vmid, snapshot: Option<&str>) -> Result<View> {
    ensure!(snapshot.is_none(), "a snapshot cannot be written to; leave out the part after @");
    let container = gather::guarded_container(vmid)?;
    ensure!(!container.is_quarantined, "CT {vmid} is quarantined, so its files stay as they are");
    View::inside(running_init(vmid)?, &container.config.current)
}

pub fn cp(from: &Location, to: &Location, options: &CpOptions) -> Result<Tally> {
    let open = |location: &Location, how: fn(Vmid, Option<&str>) -> Result<View>| {
        location.guest.as_ref().map(|(vmid, snapshot)| how(*vmid, snapshot.as_deref())).transpose()
    };
    let target = open(to, to_write)?;
    let source = open(from, to_read)?;
    // As with cp(1), `DIR/.` stands for what is in the directory.
    let is_content = from.path.as_os_str().as_encoded_bytes().ends_with(b"/.");
    let is_same_place = from.path == to.path && source.is_some() && target.is_some();
    let is_exact = options.is_for_run || is_content || is_same_place;
    transfer(Transfer {
        from: Place { tree: source.as_ref().map(|view| &view.tree), path: &from.path },
        to: Place { tree: target.as_ref().map(|view| &view.tree), path: &to.path },
        name: from.path.file_name().filter(|_| !is_exact).map(Into::into),
        user: options.user,
        takes_over: options.is_for_run,
        max_bytes: options.max_bytes,
    })
}
