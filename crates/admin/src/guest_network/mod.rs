//! A guest's own view of its network. No rule may depend on it.

pub mod gather;

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};

/// The C library reads no more.
const MAX_NAMESERVERS: usize = 3;

/// How it would reach the internet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GuestRoute {
    /// None for an interface of its own making, such as a tunnel.
    pub nic: Option<u8>,
    pub via: Option<Ipv4Addr>,
    pub source: Option<Ipv4Addr>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GuestNetwork {
    /// By NIC number.
    pub addresses: BTreeMap<u8, Vec<Ipv4Addr>>,
    pub route: Option<GuestRoute>,
    /// Those that its programs ask, in order.
    pub resolvers: Vec<IpAddr>,
    /// Those that its stub on loopback asks, where that is known.
    pub upstreams: Vec<IpAddr>,
}

/// The resolvers that a `resolv.conf` names.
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
