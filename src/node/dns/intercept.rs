//! The sockets inside a container on which the service answers its DNS.

use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::Result;
use nix::sys::socket::{setsockopt, sockopt};

use crate::node::container::lxc::Init;
use crate::node::netlink::nftables::{Family, Nftables};
use crate::node::netlink::redirect::redirect_dns;
use crate::sys::files;

/// Each of these keeps the container's network namespace alive, so it must be dropped when the container ends.
pub struct Intercept {
    pub udp: UdpSocket,
    pub tcp: TcpListener,
    _redirect: OwnedFd,
}

impl Intercept {
    /// On ports that the kernel picks, so the guest can still run a resolver of its own on port 53.
    pub fn open(init: Init) -> Result<Self> {
        init.inside(|| {
            let anywhere = (Ipv4Addr::UNSPECIFIED, 0);
            let udp = UdpSocket::bind(anywhere)?;
            let tcp = TcpListener::bind(anywhere)?;
            udp.set_nonblocking(true)?;
            tcp.set_nonblocking(true)?;
            // A reply has to come from the address that the query was redirected to.
            setsockopt(&udp, sockopt::Ipv4PacketInfo, &true)?;
            Ok(Self {
                _redirect: redirect_dns(udp.local_addr()?.port(), tcp.local_addr()?.port())?,
                udp,
                tcp,
            })
        })
    }
}

/// Whether the service has taken over the container's DNS within the limit.
pub fn is_in_place(init: Init, limit: Duration) -> Result<bool> {
    let mut nftables = init.inside(Nftables::open)?;
    Ok(files::poll(limit, || Ok(nftables.table_is_active(Family::Ip)?.then_some(())))?.is_some())
}
