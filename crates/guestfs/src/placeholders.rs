//! Updates the secret placeholders and the proxy's CA certificate in a running guest.

use std::time::Duration;

use anyhow::Result;

use agentguard_guard::node::container::lxc::Init;
use agentguard_guard::node::log::journal;
use agentguard_guard::node::proxmox::pmxcfs;
use agentguard_plan::model::event::EventKind;
use agentguard_pve::id::Vmid;
use agentguard_sys::run;

use crate::client;
use crate::trust::TrustConfig;
use crate::view::View;

/// Limits each access, because a guest could otherwise stall a policy change by making its file
/// system hang.
const TIMEOUT: Duration = Duration::from_secs(5);

/// Writes the placeholders and the certificate into the guest. A failure is only logged, because a
/// guest with a full disk must still get its proxy.
pub fn update_guest(vmid: Vmid, init: Init, trust: TrustConfig) {
    let write = move || {
        client::install_trust(
            &View::inside(init, &pmxcfs::container(vmid)?.current)?.tree,
            trust,
        )
    };
    if let Err(error) = run::with_timeout(TIMEOUT, write).flatten() {
        journal::record(
            vmid,
            EventKind::Policy,
            &format!("the container's secret placeholders are not up to date: {error:#}"),
        );
    }
}

/// Describes each of the guest's trust settings that lacks `certificate`.
pub fn check_guest(vmid: Vmid, init: Init, certificate: String) -> Result<Vec<String>> {
    run::with_timeout(TIMEOUT, move || {
        let view = View::inside(init, &pmxcfs::container(vmid)?.current)?;
        client::check_trust(&view.tree, certificate)
    })?
}
