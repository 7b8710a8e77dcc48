//! Controls a container's proxy through its systemd unit, and reads its state file.

use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use agentguard_plan::command;
use agentguard_plan::model::finding::{Finding, Id};
use agentguard_plan::model::plan::NetworkPlan;
use agentguard_pve::id::Vmid;
use agentguard_sys::files;

use super::container::lxc::Init;
use super::filter::records;
use super::host::systemd::{is_active, systemctl};
use crate::state::Location;

pub const PROGRAM: &str = "/usr/lib/agentguard/proxy";
const TIMEOUT: Duration = Duration::from_secs(10);

/// The proxy's counters since the container started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProxyTotals {
    /// The number of requests to hosts that have a secret.
    pub requests: u64,
    /// The number of refused connections and requests.
    pub refused: u64,
    /// The bytes sent over connections that have closed.
    pub sent: u64,
    pub received: u64,
}

/// The contents of a proxy's state file.
#[derive(Clone, Serialize, Deserialize)]
pub struct ProxyState {
    /// The container's init process.
    pub init: Init,
    /// The proxy's own process.
    pub process: Option<Init>,
    /// The plan that the proxy has applied.
    pub plan: Option<NetworkPlan>,
    /// The CA certificate that the guest must trust, in PEM format.
    pub certificate: Option<String>,
    pub totals: ProxyTotals,
    /// The reason why the proxy last exited.
    pub error: Option<String>,
}

impl ProxyState {
    pub fn read(vmid: Vmid) -> Option<Self> {
        Location::Proxy(vmid).read_or_report()
    }

    pub fn write(&self, vmid: Vmid) -> Result<()> {
        Location::Proxy(vmid).write(self)
    }

    fn is_up(&self) -> bool {
        self.process.is_some_and(Init::is_alive)
    }
}

pub fn remove_state(vmid: Vmid) -> Result<()> {
    Location::Proxy(vmid).remove()
}

/// Returns the saved key of the proxy's CA. The key is kept until the container stops, so that
/// programs which have loaded the certificate keep working.
pub fn ca_key(vmid: Vmid, init: Init) -> Option<String> {
    let (owner, key): (Init, String) = Location::ProxyKey(vmid).read_or_report()?;
    (owner == init).then_some(key)
}

pub fn save_ca_key(vmid: Vmid, init: Init, key: &str) -> Result<()> {
    Location::ProxyKey(vmid).write(&(init, key))
}

/// Stops the proxy of a stopped container, and deletes its CA key.
pub fn remove(vmid: Vmid) -> Result<()> {
    stop(vmid).and(Location::ProxyKey(vmid).remove())
}

fn unit(vmid: Vmid) -> String {
    format!("agentguard-proxy@{vmid}.service")
}

/// Stops the proxy, which closes its connections. For a container without a proxy, this only checks
/// for a file.
pub fn stop(vmid: Vmid) -> Result<()> {
    if Location::Proxy(vmid).exists() {
        systemctl(&["stop", &unit(vmid)])?;
        remove_state(vmid)?;
    }
    Ok(())
}

/// Stops a proxy that is no longer needed, after waiting for it to remove the placeholders from the
/// guest.
pub fn await_exit(vmid: Vmid) -> Result<()> {
    if Location::Proxy(vmid).exists() && is_active(&unit(vmid)) {
        files::poll(TIMEOUT, || {
            Ok((!Location::Proxy(vmid).exists()).then_some(()))
        })?;
    }
    stop(vmid)
}

/// Waits until the proxy has applied the recorded plan, or has exited if the plan needs none. A
/// failure never allows more traffic.
pub fn apply_plan(plan: &NetworkPlan, init: Init) -> Result<()> {
    let vmid = plan.vmid;
    if !plan.is_proxied() {
        return if plan.nics.is_empty() {
            stop(vmid)
        } else {
            await_exit(vmid)
        };
    }
    let state = || ProxyState::read(vmid).filter(|state| state.init == init);
    if !state().is_some_and(|state| state.is_up()) {
        systemctl(&["restart", "--no-block", &unit(vmid)])?;
    }
    // The record may have changed in the meantime, for example through a quarantine.
    let is_settled = || {
        let recorded = records::readable(vmid)
            .map(|record| record.plan)
            .filter(NetworkPlan::is_proxied);
        Ok((recorded.is_none()
            || state().is_some_and(|state| state.is_up() && state.plan == recorded))
        .then_some(()))
    };
    if files::poll(TIMEOUT, is_settled)?.is_none() && state().is_some_and(|state| state.is_up()) {
        // The proxy must not keep running with an outdated plan.
        systemctl(&["restart", &unit(vmid)])?;
    }
    Ok(())
}

/// Returns a finding if the running container needs a proxy and the proxy is down.
pub fn fault(vmid: Vmid) -> Option<Finding> {
    let record = records::running(vmid).filter(|record| record.plan.is_proxied())?;
    let state = ProxyState::read(vmid).filter(|state| Some(state.init) == record.init);
    if state.as_ref().is_some_and(ProxyState::is_up) {
        return None;
    }
    let effect = if record.plan.egress.is_by_name() {
        "the container cannot reach any web server"
    } else {
        "the container cannot use its secrets"
    };
    let cause = state
        .and_then(|state| state.error)
        .unwrap_or("the proxy was stopped, or has not started".into());
    let finding = Finding::warn(Id::ProxyDown, format!("the proxy is down, so {effect}"));
    Some(
        finding
            .because(cause)
            .fix(command!["systemctl", "restart", unit(vmid)]),
    )
}

pub fn totals(vmid: Vmid) -> Option<ProxyTotals> {
    ProxyState::read(vmid)
        .filter(|state| state.init.is_alive())
        .map(|state| state.totals)
}
