//! The names of the tables, chains and sets, and the constants that the rules share with the code that reads them.

use serde::{Deserialize, Serialize};

use crate::pve::id::Vmid;

pub const TABLE: &str = "agentguard";
pub const FAMILIES: [&str; 3] = ["bridge", "inet", "netdev"];
pub const MAPS: [&str; 2] = ["from_ct", "to_ct"];
pub const BASE_CHAINS: [&str; 3] = ["from_guest", "to_guest", "link_local"];
pub const PRIVATE_SET: &str = "private";
/// The set and the chain of the `inet` table.
pub const VETHS: &str = "veths";
pub const UNBRIDGED: &str = "unbridged";
/// The ethertype of the frame that proves the filter: IEEE's first for local experiments.
pub const PROOF_ETHERTYPE: u16 = 0x88b5;
/// How many distinct blocked destinations the kernel remembers per container.
pub const MAX_TRIED: usize = 1024;

/// Why a packet was dropped. Each is a shared set that counts per veth.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Dropped {
    Denied,
    Forged,
    Ipv6,
    Unsolicited,
    Proof,
}

impl Dropped {
    pub const ALL: [Self; 5] = [Self::Denied, Self::Forged, Self::Ipv6, Self::Unsolicited, Self::Proof];

    pub fn set(self) -> &'static str {
        match self {
            Self::Denied => "denied",
            Self::Forged => "forged",
            Self::Ipv6 => "ipv6",
            Self::Unsolicited => "unsolicited",
            Self::Proof => "proof",
        }
    }
}

/// A set in which the rules remember something about a container.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum GuestSet {
    /// Outgoing UDP flows, whose replies may come in.
    Flows,
    /// Peers that connected to an `inbound` port, and may be answered.
    Peers,
    /// Destinations that were denied, with a count each.
    Tried,
    /// Destinations that `verify` is trying. What is dropped on the way there is counted here, and nowhere else.
    Probes,
    /// Addresses of allowed names, to which new connections may go. The service fills it.
    Admitted,
    /// Addresses that were admitted and then used, to which open connections may go on.
    Busy,
    Lease(u8),
    DhcpServer(u8),
    GatewayMac(u8),
}

impl GuestSet {
    pub fn set(self, vmid: Vmid) -> String {
        let suffix = match self {
            Self::Flows => "flows".into(),
            Self::Peers => "peers".into(),
            Self::Tried => "tried".into(),
            Self::Probes => "probes".into(),
            Self::Admitted => "admitted".into(),
            Self::Busy => "busy".into(),
            Self::Lease(nic) => format!("{nic}_lease"),
            Self::DhcpServer(nic) => format!("{nic}_dhcpd"),
            Self::GatewayMac(nic) => format!("{nic}_gateway"),
        };
        prefix(vmid) + &suffix
    }
}

/// Starts the name of every chain and set that belongs to one container.
pub fn prefix(vmid: Vmid) -> String {
    format!("c{vmid}_")
}

pub fn owner(name: &str) -> Option<Vmid> {
    name.strip_prefix('c')?.split_once('_')?.0.parse().ok()
}

/// The chain of the `netdev` table that sits on one veth.
pub fn ingress_chain(vmid: Vmid, nic: u8) -> String {
    format!("{}{nic}", prefix(vmid))
}
