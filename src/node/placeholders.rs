//! Updates the secret placeholders and the proxy's CA certificate in a running guest.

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

/// Limits the write, because a guest could otherwise stall a policy change by making its file
/// system hang.
const WRITING: Duration = Duration::from_secs(5);

/// Writes the placeholders and the certificate into the guest. A failure is only logged, because a
/// guest with a full disk must still get its proxy.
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

/// Removes old placeholders when a container starts without a proxy. The guest may have had a
/// secret when it last ran, or when its snapshot was taken.
pub fn remove_stale(vmid: Vmid, init: Init) {
    if Dir::open(init.proc_file("root")).is_ok_and(|root| root.has_beneath(CERTIFICATE)) {
        tell_guest(vmid, init, Trust::default());
    }
}
