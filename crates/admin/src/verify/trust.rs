//! Checks that the guest trusts its proxy. The guest's files are read only to explain a fault.

use agentguard_guard::node::container::lxc::Init;
use agentguard_guard::node::proxy::ProxyState;
use agentguard_guestfs::placeholders::check_guest;
use agentguard_plan::command;
use agentguard_plan::model::finding::{Finding, Id};
use agentguard_plan::model::text::sanitize;
use agentguard_pve::id::Vmid;

/// Returns a finding if the container has a secret, and its programs would reject the proxy's
/// certificates.
pub fn fault(vmid: Vmid, init: Init) -> Option<Finding> {
    let state = ProxyState::read(vmid).filter(|state| state.init == init)?;
    let cause = match check_guest(vmid, init, state.certificate?) {
        Ok(faults) if faults.is_empty() => return None,
        Ok(faults) => faults.join("; "),
        Err(error) => format!("cannot read the guest's trust settings: {error:#}"),
    };
    let finding = Finding::refuse(
        Id::ProxyUntrusted,
        "the guest does not trust the proxy, so its programs cannot use its secrets",
    );
    let fix = command!["systemctl", "restart", format!("agentguard-proxy@{vmid}")];
    Some(finding.because(sanitize(&cause)).fix(fix))
}
