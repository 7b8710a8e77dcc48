//! Ordinary attempts to reach something, from whichever network namespace the calling thread is in.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, TcpStream, UdpSocket};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::socket::{AddressFamily, SockFlag, SockProtocol, SockType, socket};
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Name, Packet, PacketFlag, Question, TYPE};

/// Two in a row stay within `verify`'s three seconds.
pub const PATIENCE: Duration = Duration::from_millis(1200);

/// RFC 1071.
pub fn checksum(bytes: &[u8]) -> [u8; 2] {
    let words = bytes
        .chunks(2)
        .map(|pair| u64::from(u16::from_be_bytes([pair[0], pair.get(1).copied().unwrap_or(0)])));
    let sum = words.sum::<u64>();
    let folded = if sum == 0 { 0 } else { (sum - 1) % 0xffff + 1 };
    (!(folded as u16)).to_be_bytes()
}

/// The first datagram before the deadline that `accept` makes something of.
fn first_reply<T>(socket: &UdpSocket, accept: impl Fn(&[u8], SocketAddr) -> Option<T>) -> Result<Option<T>> {
    let (deadline, mut buffer) = (Instant::now() + PATIENCE, [0; 4096]);
    while let Some(left) = deadline.checked_duration_since(Instant::now()).filter(|left| !left.is_zero()) {
        socket.set_read_timeout(Some(left))?;
        let Ok((length, from)) = socket.recv_from(&mut buffer) else { break };
        if let Some(found) = accept(&buffer[..length], from) {
            return Ok(Some(found));
        }
    }
    Ok(None)
}

pub fn ping(target: Ipv4Addr) -> Result<bool> {
    let raw = socket(AddressFamily::Inet, SockType::Raw, SockFlag::SOCK_CLOEXEC, SockProtocol::Icmp)?;
    let (socket, [.., high, low]) = (UdpSocket::from(raw), std::process::id().to_be_bytes());
    let mut request = [8, 0, 0, 0, high, low, 0, 1];
    let sum = checksum(&request);
    request[2..4].copy_from_slice(&sum);
    socket.send_to(&request, (target, 0))?;
    let is_reply = |packet: &[u8], from: SocketAddr| {
        let icmp = packet.get(usize::from(packet.first()? & 0xf) * 4..)?;
        (from.ip() == target && icmp.first() == Some(&0) && icmp.get(4..8) == request.get(4..8)).then_some(())
    };
    Ok(first_reply(&socket, is_reply)?.is_some())
}

/// Asks every resolver at once. The first that knows the name, and the address that it gave.
pub fn resolve(name: &str, resolvers: &[Ipv4Addr]) -> Result<Option<(SocketAddr, Ipv4Addr)>> {
    let mut query = Packet::new_query(std::process::id() as u16);
    query.set_flags(PacketFlag::RECURSION_DESIRED);
    query.questions.push(Question::new(
        Name::new(name).context("that is not a DNS name")?,
        TYPE::A.into(),
        CLASS::IN.into(),
        false,
    ));
    let (socket, bytes) = (UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?, query.build_bytes_vec()?);
    for &resolver in resolvers {
        let _ = socket.send_to(&bytes, (resolver, 53));
    }
    first_reply(&socket, |reply, from| {
        let reply = Packet::parse(reply).ok().filter(|reply| reply.id() == query.id())?;
        reply.answers.iter().find_map(|answer| {
            if let RData::A(a) = &answer.rdata { Some((from, a.address.into())) } else { None }
        })
    })
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Connection {
    Made,
    /// Something answered that the port is closed, so the packet arrived.
    Refused,
    Silent,
}

pub fn connect(target: SocketAddrV4) -> Result<Connection> {
    match TcpStream::connect_timeout(&target.into(), PATIENCE) {
        Ok(_) => Ok(Connection::Made),
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => Ok(Connection::Refused),
        Err(error) if error.kind() == ErrorKind::TimedOut => Ok(Connection::Silent),
        Err(error) => Err(error.into()),
    }
}
