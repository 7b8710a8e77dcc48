//! Updates the secret placeholders and the proxy's CA certificate in a running guest.

use std::time::Duration;

use agentguard_guard::node::container::lxc::Init;
use agentguard_guard::node::log::journal;
use agentguard_guard::node::proxmox::pmxcfs;
use agentguard_plan::model::event::Kind;
use agentguard_pve::id::Vmid;
use agentguard_sys::run;

use crate::ask;
use crate::trust::Trust;
use crate::view::View;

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
