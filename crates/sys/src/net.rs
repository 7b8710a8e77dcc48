//! Operations on IP sockets that the standard library lacks.

use std::io;
use std::net::{SocketAddrV4, TcpListener, TcpStream, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use anyhow::Result;
use nix::sys::socket::{setsockopt, sockopt::Priority};
use rustix::io::Errno;
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{AddressFamily, SocketFlags, SocketType, ipproto, socket_with};

/// An IPv4 TCP socket that is not connected yet. It belongs to the network namespace in which it
/// was opened, whichever thread connects it.
pub struct UnconnectedTcpSocket(OwnedFd);

impl UnconnectedTcpSocket {
    pub fn open() -> Result<Self> {
        let socket = socket_with(
            AddressFamily::INET,
            SocketType::STREAM,
            SocketFlags::CLOEXEC,
            None,
        )?;
        Ok(Self(socket))
    }

    /// Sets the priority of the socket's packets, which nftables matches as `meta priority`.
    pub fn set_priority(&self, priority: i32) -> Result<()> {
        Ok(setsockopt(&self.0, Priority, &priority)?)
    }

    /// Connects to `server` within `timeout`, which also becomes the stream's write timeout.
    pub fn connect(self, server: SocketAddrV4, timeout: Duration) -> Result<TcpStream> {
        sockopt::set_socket_timeout(&self.0, Timeout::Send, Some(timeout))?;
        match rustix::net::connect(&self.0, &server) {
            Ok(()) => Ok(self.0.into()),
            // A blocking socket reports an expired timeout as EINPROGRESS.
            Err(Errno::INPROGRESS) => Err(Errno::TIMEDOUT.into()),
            Err(error) => Err(error.into()),
        }
    }
}

/// Opens a raw ICMP socket. It is returned as a [`UdpSocket`], whose methods work on any datagram
/// socket. Ports are ignored, and received packets begin with their IP header.
pub fn icmp_socket() -> Result<UdpSocket> {
    let socket = socket_with(
        AddressFamily::INET,
        SocketType::RAW,
        SocketFlags::CLOEXEC,
        Some(ipproto::ICMP),
    )?;
    Ok(socket.into())
}

/// Sets how many connections may wait to be accepted.
pub fn set_backlog(listener: &TcpListener, backlog: i32) -> io::Result<()> {
    Ok(rustix::net::listen(listener, backlog)?)
}

/// Makes a TCP socket discard its queued data and send a reset when it is closed.
pub fn reset_on_close(socket: impl AsFd) -> io::Result<()> {
    Ok(sockopt::set_socket_linger(socket, Some(Duration::ZERO))?)
}

/// Makes a TCP socket deliver its queued data and a FIN when it is closed, instead of a reset.
pub fn close_gracefully(socket: impl AsFd) -> io::Result<()> {
    Ok(sockopt::set_socket_linger(socket, None)?)
}

/// Makes a TCP socket send a keepalive probe every `interval` once it has been silent for `idle`.
pub fn enable_keepalive(socket: impl AsFd, idle: Duration, interval: Duration) -> io::Result<()> {
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, idle)?;
    Ok(sockopt::set_tcp_keepintvl(&socket, interval)?)
}

/// Returns the destination that an accepted connection had before netfilter redirected it.
pub fn original_destination(socket: impl AsFd) -> io::Result<SocketAddrV4> {
    Ok(sockopt::ip_original_dst(socket)?)
}
