//! The sockets in a container's network namespace on which the service answers DNS queries.

use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::time::Duration;

use anyhow::Result;

use agentguard_sys::{datagram, files};

use super::lxc::Init;
use crate::node::netlink::dns_redirect;
use crate::node::netlink::nftables::{Nftables, TableFamily};
use crate::node::netlink::redirect::RedirectTable;

/// The DNS sockets for one container. They keep its network namespace alive, so drop this value
/// when the container stops.
pub struct DnsIntercept {
    pub udp: UdpSocket,
    pub tcp: TcpListener,
    _redirect: RedirectTable,
}

impl DnsIntercept {
    /// Opens the sockets on ephemeral ports, so that the guest can still run its own resolver on
    /// port 53.
    pub fn open(init: Init) -> Result<Self> {
        init.in_network_namespace(|| {
            let anywhere = (Ipv4Addr::UNSPECIFIED, 0);
            let udp = UdpSocket::bind(anywhere)?;
            let tcp = TcpListener::bind(anywhere)?;
            udp.set_nonblocking(true)?;
            tcp.set_nonblocking(true)?;
            // A reply has to come from the address that the query was redirected to.
            datagram::report_destinations(&udp)?;
            let _redirect =
                dns_redirect::create(udp.local_addr()?.port(), tcp.local_addr()?.port())?;
            Ok(Self {
                udp,
                tcp,
                _redirect,
            })
        })
    }
}

/// Waits up to `limit` for the service to intercept the container's DNS, and returns whether it
/// does.
pub fn wait_until_active(init: Init, limit: Duration) -> Result<bool> {
    let mut nftables = init.in_network_namespace(Nftables::open)?;
    Ok(files::poll(limit, || {
        Ok(nftables.table_is_active(TableFamily::Ip)?.then_some(()))
    })?
    .is_some())
}
