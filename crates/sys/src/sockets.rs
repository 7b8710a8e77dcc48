//! Parses the socket tables in `/proc/net`.

use std::net::{IpAddr, SocketAddr};

/// Parses an `ADDRESS:PORT` field. `/proc/net/tcp` prints each 32-bit word of an address in host
/// byte order.
pub fn endpoint(text: &str) -> Option<SocketAddr> {
    let (address, port) = text.split_once(':')?;
    let word = |at: usize| {
        u32::from_str_radix(address.get(at..at + 8)?, 16)
            .ok()
            .map(u32::to_ne_bytes)
    };
    let octets = (0..address.len())
        .step_by(8)
        .map(word)
        .collect::<Option<Vec<_>>>()?
        .concat();
    let address = <[u8; 4]>::try_from(&octets[..])
        .map(IpAddr::from)
        .or(<[u8; 16]>::try_from(&octets[..]).map(IpAddr::from))
        .ok()?;
    Some(SocketAddr::new(
        address.to_canonical(),
        u16::from_str_radix(port, 16).ok()?,
    ))
}

/// Returns the local addresses of the sockets in `table` that have no peer.
pub fn unconnected(table: &str) -> impl Iterator<Item = SocketAddr> {
    table.lines().filter_map(|line| {
        let mut ends = line.split_whitespace().skip(1).map(endpoint);
        let local = ends.next()??;
        let remote = ends.next()??;
        (remote.port() == 0).then_some(local)
    })
}

/// Returns the remote addresses of the connections in `table`, including recently closed ones.
pub fn peers(table: &str) -> impl Iterator<Item = SocketAddr> {
    table
        .lines()
        .filter_map(|line| endpoint(line.split_whitespace().nth(2)?))
        .filter(|peer| peer.port() != 0)
}
