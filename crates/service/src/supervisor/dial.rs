//! Opens the proxy's connections to servers.

use std::net::{SocketAddrV4, TcpStream};
use std::time::Duration;

use anyhow::{Result, anyhow};

use agentguard_guard::node::container::lxc::Init;
use agentguard_sys::net::UnconnectedTcpSocket;

use super::destinations::SourceNamespace;
use super::proxy_redirect::PROXY_PRIORITY;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// Connects from the container's network namespace, so that its routes, its NIC and its filter all
/// apply.
fn from_container(init: Init, server: SocketAddrV4) -> Result<TcpStream> {
    let socket = init.in_network_namespace(UnconnectedTcpSocket::open)?;
    socket.set_priority(PROXY_PRIORITY)?;
    socket.connect(server, CONNECT_TIMEOUT)
}

/// Connects to `server` from the container or from the node, depending on `origin`.
pub fn connect(origin: SourceNamespace, init: Init, server: SocketAddrV4) -> Result<TcpStream> {
    match origin {
        SourceNamespace::Container => from_container(init, server)
            .map_err(|error| anyhow!("the container cannot connect to {server}: {error}")),
        SourceNamespace::Node => TcpStream::connect_timeout(&server.into(), CONNECT_TIMEOUT)
            .map_err(|error| anyhow!("the node cannot connect to {server}: {error}")),
    }
}
