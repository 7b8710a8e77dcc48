//! Asks a resolver, from whichever network namespace the calling thread is in.

use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, UdpSocket};
use std::time::{Duration, Instant};

use rustix::rand::{GetRandomFlags, getrandom};

use crate::model::dns::{Found, Lookup, UpstreamReply, frame, framed};
use crate::model::name::Name;

/// How long to wait for one resolver before asking the next.
const TURN: Duration = Duration::from_millis(1200);
/// Less than the five seconds after which a guest's C library asks again.
const PATIENCE: Duration = Duration::from_millis(4500);
const MAX_ALIASES: usize = 4;

fn left(deadline: Instant) -> Option<Duration> {
    deadline.checked_duration_since(Instant::now()).filter(|left| !left.is_zero())
}

/// A socket of its own gives each query a random port.
fn over_udp(server: SocketAddr, lookup: &Lookup, deadline: Instant) -> Option<UpstreamReply> {
    let any =
        if server.is_ipv4() { IpAddr::from(Ipv4Addr::UNSPECIFIED) } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    let mut buffer = [0; 4096];
    socket.connect(server).ok()?;
    socket.send(&lookup.to_bytes()?).ok()?;
    loop {
        socket.set_read_timeout(Some(left(deadline)?)).ok()?;
        let length = socket.recv(&mut buffer).ok()?;
        if let Some(reply) = lookup.read(buffer.get(..length)?) {
            return Some(reply);
        }
    }
}

fn over_tcp(server: SocketAddr, lookup: &Lookup, deadline: Instant) -> Option<UpstreamReply> {
    let mut stream = TcpStream::connect_timeout(&server, left(deadline)?).ok()?;
    let query = lookup.to_bytes()?;
    stream.write_all(&frame(&query)).ok()?;
    let mut reply = Vec::new();
    let mut buffer = [0; 4096];
    loop {
        if let Some(message) = framed(&reply) {
            return lookup.read(message);
        }
        stream.set_read_timeout(Some(left(deadline)?)).ok()?;
        let length = stream.read(&mut buffer).ok().filter(|length| *length > 0)?;
        reply.extend(buffer.get(..length)?);
    }
}

/// Asks one resolver. None if it did not reply in time.
pub fn ask(server: IpAddr, name: &Name, kind: u16, limit: Duration) -> Option<UpstreamReply> {
    let server = SocketAddr::new(server, 53);
    let deadline = Instant::now() + limit;
    let mut id = [0; 2];
    getrandom(&mut id, GetRandomFlags::empty()).ok()?;
    let lookup = Lookup { id: u16::from_ne_bytes(id), name: name.clone(), kind };
    match over_udp(server, &lookup, deadline)? {
        UpstreamReply::Truncated => over_tcp(server, &lookup, deadline),
        reply => Some(reply),
    }
}

/// Asks the resolvers in turn, and follows a CNAME whose target the reply does not resolve.
pub fn resolve(resolvers: &[IpAddr], name: &Name, kind: u16) -> UpstreamReply {
    let deadline = Instant::now() + PATIENCE;
    let mut name = name.clone();
    for _ in 0..MAX_ALIASES {
        // Twice, since a datagram may be lost.
        let reply = resolvers.iter().chain(resolvers).find_map(|&resolver| {
            ask(resolver, &name, kind, left(deadline)?.min(TURN))
                .filter(|reply| !matches!(reply, UpstreamReply::Failed))
        });
        match reply {
            Some(UpstreamReply::Alias(target)) => name = target,
            reply => return reply.unwrap_or(UpstreamReply::Failed),
        }
    }
    UpstreamReply::Found(Found::default())
}
