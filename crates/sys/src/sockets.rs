//! The socket tables under `/proc/net`.

use std::net::{IpAddr, SocketAddr};

/// `/proc/net/tcp` prints each 32 bits of an address in the machine's byte order.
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

/// The local ends of the sockets in a table that have no peer.
pub fn unconnected(table: &str) -> impl Iterator<Item = SocketAddr> {
    table.lines().filter_map(|line| {
        let mut ends = line.split_whitespace().skip(1).map(endpoint);
        let local = ends.next()??;
        let remote = ends.next()??;
        (remote.port() == 0).then_some(local)
    })
}

/// The other ends of the connections in such a table, those that have just closed included.
pub fn peers(table: &str) -> impl Iterator<Item = SocketAddr> {
    table
        .lines()
        .filter_map(|line| endpoint(line.split_whitespace().nth(2)?))
        .filter(|peer| peer.port() != 0)
}
