//! What a DHCP server has told a NIC.

use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

use super::net::Net;
use crate::pve::id::Mac;

/// One offer or acknowledgement.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reply {
    pub is_acknowledgement: bool,
    /// The packet's source, which may be a relay.
    pub sender: Ipv4Addr,
    pub address: Ipv4Addr,
    pub subnet: Option<Net>,
    pub router: Option<Ipv4Addr>,
    pub resolvers: Vec<Ipv4Addr>,
}

/// The reply that counts for a NIC. It outlives a restart, so that the next start has its router at once.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lease {
    pub mac: Mac,
    /// As in the NIC's plan.
    pub segment: String,
    pub reply: Reply,
}

impl Lease {
    pub fn is_for(&self, mac: Mac, segment: &str) -> bool {
        self.mac == mac && self.segment == segment
    }
}

impl Reply {
    /// An offer counts before the guest has taken it, to save time. But a second server's must not displace a lease.
    pub fn supersedes(&self, old: &Self) -> bool {
        self.is_acknowledgement || !old.is_acknowledgement
    }
}
