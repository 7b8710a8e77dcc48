//! The match expressions that the rules are built from.

use agentguard_pve::id::Mac;

use super::names::PRIVATE_SET;
use crate::model::entries::{AllowEntry, Inbound};
use crate::model::net::{Net, Protocol};
use crate::model::plan::NetworkPlan;
use crate::model::text::join;

// The Ethernet header is matched by raw offsets. In the netdev family, nft precedes each `ether`
// match with a test of the input interface, which never matches in the egress hook.
pub const TO_BROADCAST: &str = "@ll,0,48 0xffffffffffff";
pub const IPV4: &str = "@ll,96,16 0x800";
pub const ARP: &str = "@ll,96,16 0x806";
pub const UNICAST: &str = "@ll,0,8 & 0x1 == 0x0";
pub const NOT_SYN: &str = "tcp flags & (syn | ack) != syn";
pub const SYN: &str = "tcp flags & (syn | ack) == syn";
pub const FIRST_FRAGMENT: &str = "ip frag-off & 0x1fff == 0";
/// Matches a non-initial fragment, which has no ports. Offset 1 is excluded, because it could
/// overwrite the TCP flags.
pub const LATER_FRAGMENT: &str = "ip frag-off & 0x1fff > 1";
/// The lowest port that Linux picks as an ephemeral source port.
pub const FIRST_EPHEMERAL_PORT: u16 = 32768;

/// Matches a frame that is addressed to this MAC address.
pub fn to_mac(mac: Mac) -> String {
    format!("@ll,0,48 0x{}", hex(mac))
}

/// Matches an untagged IPv4 packet from this MAC address that has no IP options.
///
/// That rules out source routing, and makes the raw offsets of the other matches valid.
pub fn plain_ipv4_from(mac: Mac) -> String {
    format!("@ll,48,72 0x{}080045", hex(mac))
}

pub fn hex(mac: Mac) -> String {
    mac.to_string().replace(':', "")
}

/// The packet fields that identify the container's peer in one direction.
#[derive(Clone, Copy)]
pub struct Peer {
    pub address: &'static str,
    port: &'static str,
    local_port: &'static str,
}

pub const TO: Peer = Peer {
    address: "ip daddr",
    port: "dport",
    local_port: "sport",
};
pub const FROM: Peer = Peer {
    address: "ip saddr",
    port: "sport",
    local_port: "dport",
};

impl Peer {
    /// Returns a match for a peer in `net`.
    pub fn within(self, net: Net) -> String {
        if net == Net::ALL {
            String::new()
        } else {
            format!("{} {net} ", self.address)
        }
    }

    /// Returns the matches for the traffic that an `allow` entry covers.
    pub fn allowed_by(self, entry: AllowEntry) -> Vec<String> {
        let within = self.within(entry.net);
        let one = |protocol| match entry.ports {
            Some(ports) => format!("{within}{protocol} {} {ports} ", self.port),
            None => format!("{within}ip protocol {protocol} "),
        };
        if entry.allows_all_protocols() {
            vec![within]
        } else {
            entry.protocols().map(one).collect()
        }
    }

    /// Returns a match for a peer outside all private and local networks.
    pub fn on_internet(self, plan: &NetworkPlan) -> String {
        let address = self.address;
        let outside = |nets: &[Net]| match nets.len() {
            0..=4 => nets
                .iter()
                .map(|net| format!("{address} != {net} "))
                .collect(),
            _ => format!("{address} != {{ {} }} ", join(nets)),
        };
        if plan.public.is_empty() {
            format!("{address} != @{PRIVATE_SET} {}", outside(&plan.local))
        } else {
            outside(&Net::remove_nested(plan.local_nets()))
        }
    }

    /// Returns a match for the traffic of an `inbound` entry.
    pub fn inbound(self, entry: Inbound) -> String {
        format!(
            "{}{} {} {} ",
            self.within(entry.from),
            entry.protocol,
            self.local_port,
            entry.ports
        )
    }

    /// Returns the set key of the peer's address and TCP port.
    pub fn tcp_port(self) -> String {
        format!("{} . tcp {}", self.address, self.port)
    }

    /// Returns the set key of a UDP flow.
    pub fn flow(self) -> String {
        format!(
            "{} . udp {} . udp {}",
            self.address, self.port, self.local_port
        )
    }

    /// Returns the set key of an inbound connection.
    pub fn session(self, protocol: Protocol) -> String {
        format!(
            "{} . ip protocol . {protocol} {} . {protocol} {}",
            self.address, self.port, self.local_port
        )
    }
}
