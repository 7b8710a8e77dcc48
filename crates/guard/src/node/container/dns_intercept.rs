//! The sockets in a container's network namespace on which the service answers DNS queries.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use anyhow::Result;

use agentguard_sys::netlink::listeners::Listeners;
use agentguard_sys::{datagram, files, run};

use super::lxc::Init;
use crate::node::netlink::nftables::{Nftables, TableFamily};
use crate::node::netlink::redirect::{DNS_PORT, DnsRedirect};

/// The interval between checks for resolvers that have started or stopped in the container.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// The DNS sockets for one container. They keep its network namespace alive, so drop this value
/// when the container stops.
pub struct DnsIntercept {
    pub udp: UdpSocket,
    pub tcp: TcpListener,
    /// Dropping this sender stops the thread that owns the redirect.
    _stop: Sender<()>,
}

/// Keeps the container's own resolvers exempt from the redirect. Failures are retried at the next
/// interval.
fn track_local_resolvers(
    mut redirect: DnsRedirect,
    mut listeners: Listeners,
    mut exempt: BTreeSet<Ipv4Addr>,
    stop: &Receiver<()>,
) {
    while stop.recv_timeout(POLL_INTERVAL) == Err(RecvTimeoutError::Timeout) {
        let Ok(resolvers) = listeners.on_udp_port(DNS_PORT) else {
            continue;
        };
        if resolvers != exempt && redirect.exempt(&resolvers).is_ok() {
            exempt = resolvers;
        }
    }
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
            let mut listeners = Listeners::open()?;
            let exempt = listeners.on_udp_port(DNS_PORT)?;
            let redirect =
                DnsRedirect::create(udp.local_addr()?.port(), tcp.local_addr()?.port(), &exempt)?;
            let (_stop, stopped) = mpsc::channel();
            // Use one thread per container, so that a container with many sockets does not delay
            // the others.
            run::background(move || track_local_resolvers(redirect, listeners, exempt, &stopped))?;
            Ok(Self { udp, tcp, _stop })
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
