//! Connectivity probes, sent from the network namespace of the calling thread.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, TcpStream, UdpSocket};
use std::time::{Duration, Instant};

use anyhow::Result;

use agentguard_sys::net;

/// The timeout of one probe. Two consecutive probes fit within the three seconds of `verify`.
pub const TIMEOUT: Duration = Duration::from_millis(1200);

/// Computes the Internet checksum (RFC 1071).
pub fn checksum(bytes: &[u8]) -> [u8; 2] {
    let words = bytes.chunks(2).map(|pair| {
        u64::from(u16::from_be_bytes([
            pair[0],
            pair.get(1).copied().unwrap_or(0),
        ]))
    });
    let sum = words.sum::<u64>();
    let folded = if sum == 0 { 0 } else { (sum - 1) % 0xffff + 1 };
    (!(folded as u16)).to_be_bytes()
}

/// Returns the first value that `accept` yields for a received datagram, or `None` on timeout.
fn first_reply<T>(
    socket: &UdpSocket,
    accept: impl Fn(&[u8], SocketAddr) -> Option<T>,
) -> Result<Option<T>> {
    let deadline = Instant::now() + TIMEOUT;
    let mut buffer = [0; 4096];
    while let Some(left) = deadline
        .checked_duration_since(Instant::now())
        .filter(|left| !left.is_zero())
    {
        socket.set_read_timeout(Some(left))?;
        let (length, from) = match socket.recv_from(&mut buffer) {
            Ok(received) => received,
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            Err(_) => break,
        };
        if let Some(found) = accept(&buffer[..length], from) {
            return Ok(Some(found));
        }
    }
    Ok(None)
}

/// Sends an ICMP echo request, and returns true if `target` replies in time.
pub fn ping(target: Ipv4Addr) -> Result<bool> {
    let socket = net::icmp_socket()?;
    let [.., high, low] = std::process::id().to_be_bytes();
    let mut request = [8, 0, 0, 0, high, low, 0, 1];
    let sum = checksum(&request);
    request[2..4].copy_from_slice(&sum);
    socket.send_to(&request, (target, 0))?;
    let is_reply = |packet: &[u8], from: SocketAddr| {
        let icmp = packet.get(usize::from(packet.first()? & 0xf) * 4..)?;
        (from.ip() == target && icmp.first() == Some(&0) && icmp.get(4..8) == request.get(4..8))
            .then_some(())
    };
    Ok(first_reply(&socket, is_reply)?.is_some())
}

/// The result of a TCP connection attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConnectOutcome {
    Established,
    /// The connection was refused, so the packet reached its destination.
    Refused,
    TimedOut,
}

pub fn connect(target: SocketAddrV4) -> Result<ConnectOutcome> {
    match TcpStream::connect_timeout(&target.into(), TIMEOUT) {
        Ok(_) => Ok(ConnectOutcome::Established),
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => Ok(ConnectOutcome::Refused),
        Err(error) if error.kind() == ErrorKind::TimedOut => Ok(ConnectOutcome::TimedOut),
        Err(error) => Err(error.into()),
    }
}
