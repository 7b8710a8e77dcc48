//! Keeps a running guest's placeholders, and its trust in its proxy, up to date.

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
