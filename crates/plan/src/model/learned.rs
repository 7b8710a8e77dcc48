//! What a container's rules have learned, kept outside the kernel so that it survives a reload.

use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

use agentguard_pve::id::Mac;

use super::name::Name;
use super::net::Session;
use super::plan::NicPlan;

/// What the rules of one NIC learned from the DHCP server's and the gateway's own replies.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Learned {
    /// The NIC's plan at the time.
    pub nic: NicPlan,
    pub leases: Vec<Ipv4Addr>,
    pub dhcp_servers: Vec<Ipv4Addr>,
    pub gateway_macs: Vec<Mac>,
}

impl Learned {
    pub fn are_complete(&self) -> bool {
        (self.nic.address.is_some() || !self.leases.is_empty())
            && (self.nic.gateway.is_none() || !self.gateway_macs.is_empty())
    }
}

/// An address that an allowed name had.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Admission {
    pub address: Ipv4Addr,
    pub name: Name,
    /// Until when new connections may go there, in seconds since the node's boot.
    pub until: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Remembered {
    pub nics: Vec<Learned>,
    pub admissions: Vec<Admission>,
    pub sessions: Vec<Session>,
    /// Seconds since the node's boot.
    pub now: u64,
}
