//! Queries a resolver from the network namespace of the calling thread.

use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, UdpSocket};
use std::time::{Duration, Instant};

use agentguard_plan::model::name::DnsName;
use agentguard_sys::random;

use crate::message::{TYPE_A, UpstreamQuery, UpstreamReply, first_tcp_message, frame};

/// The timeout for one resolver. It is below the five seconds after which a guest's C library
/// retries.
pub const QUERY_TIMEOUT: Duration = Duration::from_secs(4);
/// The timeout for a health check. It is shorter than [`QUERY_TIMEOUT`], so that the checks of the
/// other resolvers have finished by the time a lookup times out.
const TEST_TIMEOUT: Duration = Duration::from_millis(3800);
/// The interval at which a UDP query is resent, in case a datagram was lost.
const RESEND_INTERVAL: Duration = Duration::from_millis(1200);

fn time_left(deadline: Instant) -> Option<Duration> {
    deadline
        .checked_duration_since(Instant::now())
        .filter(|left| !left.is_zero())
}

/// Sends the query over UDP. Each query uses a new socket, which gives it a random source port.
fn over_udp(
    server: SocketAddr,
    lookup: &UpstreamQuery,
    deadline: Instant,
) -> Option<UpstreamReply> {
    let any = if server.is_ipv4() {
        IpAddr::from(Ipv4Addr::UNSPECIFIED)
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    let mut buffer = [0; 4096];
    socket.connect(server).ok()?;
    let query = lookup.to_bytes()?;
    loop {
        let resend = Instant::now() + time_left(deadline)?.min(RESEND_INTERVAL);
        socket.send(&query).ok()?;
        while let Some(wait) = time_left(resend) {
            socket.set_read_timeout(Some(wait)).ok()?;
            let length = match socket.recv(&mut buffer) {
                Ok(length) => length,
                Err(error)
                    if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
                {
                    continue;
                }
                Err(_) => return None,
            };
            if let Some(reply) = lookup.parse_reply(buffer.get(..length)?) {
                return Some(reply);
            }
        }
    }
}

fn over_tcp(
    server: SocketAddr,
    lookup: &UpstreamQuery,
    deadline: Instant,
) -> Option<UpstreamReply> {
    let mut stream = TcpStream::connect_timeout(&server, time_left(deadline)?).ok()?;
    let query = lookup.to_bytes()?;
    stream.write_all(&frame(&query)).ok()?;
    let mut reply = Vec::new();
    let mut buffer = [0; 4096];
    loop {
        if let Some(message) = first_tcp_message(&reply) {
            return lookup.parse_reply(message);
        }
        stream.set_read_timeout(Some(time_left(deadline)?)).ok()?;
        match stream.read(&mut buffer) {
            Ok(length @ 1..) => reply.extend(buffer.get(..length)?),
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            _ => return None,
        }
    }
}

/// Queries one resolver. Returns `None` if there is no reply within `limit`.
pub fn query(server: IpAddr, name: &DnsName, kind: u16, limit: Duration) -> Option<UpstreamReply> {
    let server = SocketAddr::new(server, 53);
    let deadline = Instant::now() + limit;
    let lookup = UpstreamQuery {
        id: random::number().ok()? as u16,
        name: name.clone(),
        kind,
    };
    match over_udp(server, &lookup, deadline)? {
        UpstreamReply::Truncated => over_tcp(server, &lookup, deadline),
        reply => Some(reply),
    }
}

/// Resolves `name` with the first of up to three resolvers that replies. `limit` applies to each
/// resolver.
pub fn addresses(servers: &[IpAddr], name: &DnsName, limit: Duration) -> Vec<Ipv4Addr> {
    match servers
        .iter()
        .take(3)
        .find_map(|server| query(*server, name, TYPE_A, limit))
    {
        Some(UpstreamReply::Found(found)) => found.addresses(),
        _ => Vec::new(),
    }
}

/// Returns true if the resolver accepts queries from the node. The test queries `localhost`, which
/// needs no recursion.
pub fn is_responsive(server: IpAddr) -> bool {
    let reply = "localhost"
        .parse()
        .ok()
        .and_then(|name| query(server, &name, TYPE_A, TEST_TIMEOUT));
    !matches!(reply, None | Some(UpstreamReply::Refused))
}
