//! Starts a sandbox if necessary, and connects to its SSH server.

use std::net::{Ipv4Addr, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

use agentguard_guard::confinement::when_confined;
use agentguard_guard::gather;
use agentguard_guard::node::container::lock::CommandLock;
use agentguard_guard::node::container::lxc::Init;
use agentguard_guard::node::proxmox::{ha, pct};
use agentguard_plan::judge::facts::Container;
use agentguard_pve::id::Vmid;

use super::accessible_container;
use crate::diff::states::init_of;
use crate::exec::await_network_if_booting;
use crate::exec::boot::SERVICES_TIMEOUT;
use crate::{copies, run};

const SSH_PORT: u16 = 22;
/// How long to wait for the server of a guest that has already booted, in case it is restarting.
const RESTART_TIMEOUT: Duration = Duration::from_secs(2);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// Fails if the container is stopped because another operation needs it to be.
fn require_startable(container: &Container) -> Result<()> {
    let vmid = container.vmid;
    ensure!(
        !container.is_template(),
        "CT {vmid} is a template, which cannot be started"
    );
    // `rebuild` stops the old sandbox if the new one, which has the same hostname, needs its address.
    let hostname = container.config.current.get("hostname");
    let namesakes = gather::by_hostname(hostname.unwrap_or_default())?;
    ensure!(
        !namesakes.iter().any(|it| copies::store::exists(it.vmid)),
        "CT {vmid} is being created or rebuilt; try again when that has finished"
    );
    let runs = run::store::open();
    ensure!(
        !runs
            .iter()
            .any(|run| run.is_active() && run.vmid() == Some(vmid)),
        "CT {vmid} is the copy of a run that is starting or finishing; see `agentguard runs list`"
    );
    Ok(())
}

/// Starts the container unless it is running. Calls `on_start` first.
pub(super) fn start_if_stopped(vmid: Vmid, on_start: impl FnOnce(Vmid)) -> Result<()> {
    accessible_container(vmid)?;
    if init_of(vmid)?.is_some() {
        return Ok(());
    }
    // Clients often open several connections at once, and only one of them may start the container.
    let _lock = CommandLock::take(vmid)?;
    if init_of(vmid)?.is_some() {
        return Ok(());
    }
    require_startable(&accessible_container(vmid)?)?;
    on_start(vmid);
    if ha::resource(vmid)?.is_none() {
        return pct::pct("start", vmid, &[]).map(drop);
    }
    ensure!(
        !ha::start(vmid)?.has_failed(),
        "HA could not start CT {vmid}; see `ha-manager status`"
    );
    Ok(())
}

/// Connects to the SSH server of a confined container, and waits for it while the guest boots.
///
/// The connection uses the guest's loopback interface, so it needs no rule and no address.
pub(super) fn to_server(vmid: Vmid) -> Result<(Init, TcpStream)> {
    await_network_if_booting(&accessible_container(vmid)?)?;
    let init = when_confined(vmid, Ok)?;
    let timeout = SERVICES_TIMEOUT.saturating_sub(init.age());
    let deadline = Instant::now() + timeout.max(RESTART_TIMEOUT);
    let address = (Ipv4Addr::LOCALHOST, SSH_PORT).into();
    loop {
        let attempt = init
            .in_network_namespace(|| Ok(TcpStream::connect_timeout(&address, CONNECT_TIMEOUT)))?;
        accessible_container(vmid)?;
        match attempt {
            Ok(server) => return Ok((init, server)),
            Err(error) if Instant::now() >= deadline => bail!(
                "no SSH server answers on {address} in CT {vmid} ({error}); to install or start one, \
                 open a shell with: agentguard exec {vmid} --user root"
            ),
            Err(_) => std::thread::sleep(RETRY_INTERVAL),
        }
    }
}
