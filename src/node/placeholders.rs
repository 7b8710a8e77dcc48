//! Keeps a running guest's placeholders, and its trust in its proxy, up to date.

use std::time::Duration;

use super::container::lxc::Init;
use super::guest_files::ask;
use super::guest_files::trust::{CERTIFICATE, Trust};
use super::guest_files::view::View;
use super::log::journal;
use super::proxmox::pmxcfs;
use crate::model::event::Kind;
use crate::pve::id::Vmid;
use crate::sys::dir::Dir;
use crate::sys::run;

/// A guest can make its file system hang, and must not hold up a change of its policy that way.
const WRITING: Duration = Duration::from_secs(5);

/// A guest with a full disk must still have its proxy, so a failure is only logged.
pub fn tell_guest(vmid: Vmid, init: Init, trust: Trust) {
    let write = move || {
        ask::trust(
            &View::inside(init, &pmxcfs::container(vmid)?.current)?.tree,
            trust,
        )
    };
    if let Err(error) = run::within(WRITING, write).flatten() {
        journal::record(
            vmid,
            Kind::Policy,
            &format!("its placeholders are not up to date: {error:#}"),
        );
    }
}

/// For a start without a proxy. The guest may have had a secret when it last ran, or when its snapshot was taken.
pub fn remove_stale(vmid: Vmid, init: Init) {
    if Dir::open(init.proc_file("root")).is_ok_and(|root| root.has_beneath(CERTIFICATE)) {
        tell_guest(vmid, init, Trust::default());
    }
}
