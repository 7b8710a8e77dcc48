//! The fuzz target for the DHCP parser. It panics if an invariant is broken, and returns
//! whether the input got past the parser.
#![allow(
    clippy::unwrap_used,
    reason = "a panic is how a fuzz target reports a fault"
)]

use std::net::Ipv4Addr;

use crate::node::container::dhcp;

/// Reads the input as an IP packet from a DHCP server.
pub fn dhcp(input: &[u8]) -> bool {
    let Some(reply) = dhcp::parse_reply(input) else {
        return false;
    };
    let is_host = |it: &Ipv4Addr| {
        it.octets()[0] != 127 && !it.is_multicast() && ![0, !0].contains(&it.to_bits())
    };
    assert!(
        reply
            .resolvers
            .iter()
            .chain(&reply.router)
            .chain([&reply.address])
            .all(is_host)
    );
    assert!(reply.resolvers.len() <= 4 && reply.router != Some(reply.address));
    assert!(
        reply
            .subnet
            .is_none_or(|subnet| subnet.contains(reply.address) && subnet.prefix() >= 8)
    );
    // No option can change the address, which follows the IP header, the UDP header and 16 bytes of
    // BOOTP.
    assert_eq!(
        reply.address.octets(),
        input[usize::from(input[0] & 15) * 4 + 24..][..4]
    );
    true
}

#[test]
fn seeded_dhcp() {
    agentguard_plan::testing::fuzz::run("dhcp", dhcp);
}
