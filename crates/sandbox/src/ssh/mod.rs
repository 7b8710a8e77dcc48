//! SSH access to sandboxes through the node: `ssh-config`, and the commands that its block runs.

pub mod client_config;
mod connect;
pub mod host;
mod relay;
mod route;

use std::io;

use anyhow::{Result, ensure};

use agentguard_guard::gather;
use agentguard_guestfs::job::AGENT;
use agentguard_guestfs::ssh_server::SshServer;
use agentguard_guestfs::view::View;
use agentguard_plan::judge::facts::Container;
use agentguard_pve::id::Vmid;
use agentguard_sys::stdio::Blocking;

use crate::exec::running_init;
use host::SandboxHost;

/// A request from an SSH client for a sandbox.
pub struct SshRequest {
    pub host: SandboxHost,
    /// Whether another node has forwarded the request. It is never forwarded a second time.
    pub is_forwarded: bool,
}

fn require_not_quarantined(container: &Container) -> Result<()> {
    let vmid = container.vmid;
    ensure!(
        !container.is_quarantined,
        "CT {vmid} is quarantined; `agentguard diff` and `agentguard cp` can read its files"
    );
    Ok(())
}

/// Returns the container, or fails if it is unguarded or quarantined.
fn accessible_container(vmid: Vmid) -> Result<Container> {
    let container = gather::guarded_container(vmid)?;
    require_not_quarantined(&container)?;
    Ok(container)
}

/// Connects standard input and output to the sandbox's SSH server, until either side closes the
/// connection or the sandbox is quarantined. Calls `on_start` before it starts a stopped sandbox.
pub fn proxy(request: &SshRequest, on_start: impl FnOnce(Vmid)) -> Result<()> {
    let vmid = route::resolve_or_forward(request, &["proxy"])?;
    connect::start_if_stopped(vmid, on_start)?;
    let (init, server) = connect::to_server(vmid)?;
    let check = || {
        ensure!(init.is_alive(), "CT {vmid} has stopped");
        // Like `exec`, a session survives a restart of pmxcfs.
        gather::container(vmid).map_or(Ok(()), |container| require_not_quarantined(&container))
    };
    relay::relay(Blocking(io::stdin()), Blocking(io::stdout()), server, check)
}

/// Returns the `known_hosts` lines for a running sandbox.
///
/// Fails if `user` is the block's default and the guest has no such user, which the client would
/// otherwise report as a rejected key.
pub fn known_hosts(request: &SshRequest, user: &str) -> Result<Vec<String>> {
    let vmid = route::resolve_or_forward(request, &["known-hosts", &format!("--user={user}")])?;
    let host = &request.host;
    let container = accessible_container(vmid)?;
    let view = View::inside(running_init(vmid)?, &container.config.current)?;
    let server = SshServer::of(&view.tree)?;
    ensure!(
        user != AGENT || server.has_agent_user,
        "CT {vmid} has no user `{AGENT}`; name the user, as in: ssh root@{host}"
    );
    let keys = server.host_keys();
    ensure!(
        !keys.is_empty(),
        "CT {vmid} has no valid public host key in /etc/ssh/ssh_host_{{ed25519,ecdsa,rsa}}_key.pub, \
         so its SSH server cannot be verified"
    );
    Ok(keys.iter().map(|key| format!("{host} {key}")).collect())
}
