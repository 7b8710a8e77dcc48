//! The network configuration as seen from inside a guest. The guest controls it, so no rule may
//! depend on it.

pub mod gather;

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};

/// The number of `nameserver` lines that the C library uses.
const MAX_NAMESERVERS: usize = 3;

/// The route that the guest would use to reach the internet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GuestRoute {
    /// The NIC's index, or `None` for an interface that the guest created, such as a tunnel.
    pub nic: Option<u8>,
    pub via: Option<Ipv4Addr>,
    pub source: Option<Ipv4Addr>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GuestNetwork {
    /// The addresses of each NIC, by NIC index.
    pub addresses: BTreeMap<u8, Vec<Ipv4Addr>>,
    pub route: Option<GuestRoute>,
    /// The resolvers that the guest's programs query, in order.
    pub resolvers: Vec<IpAddr>,
    /// The upstream servers of the guest's stub resolver on loopback, if known.
    pub upstreams: Vec<IpAddr>,
}

/// Parses the resolver addresses from a `resolv.conf`.
pub fn nameservers(text: &str) -> Vec<IpAddr> {
    let words = text
        .lines()
        .filter_map(|line| line.strip_prefix("nameserver")?.split_whitespace().next());
    words
        .filter_map(|word| word.parse().ok())
        .take(MAX_NAMESERVERS)
        .collect()
}

#[cfg(test)]
mod tests {
    use agentguard_plan::model::text::join;

    use super::*;

    #[test]
    fn only_the_first_three_addresses_count() {
        let text = "# nameserver 10.0.0.9\nnameserver \x1b[2J\nnameserver 10.0.0.1 # x\nnameserver\t::1\n\
                    nameserver 10.0.0.3\nnameserver 10.0.0.4\n";
        assert_eq!(join(nameservers(text)), "10.0.0.1, ::1, 10.0.0.3");
    }
}
