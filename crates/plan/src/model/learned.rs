//! The state that a container's rules have learned. It is stored outside the kernel so that it
//! survives a reload.

use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

use agentguard_pve::id::Mac;

use super::name::DnsName;
use super::net::InboundSession;
use super::plan::NicPlan;

/// The addresses that one NIC's rules have learned from the replies of the DHCP server and the
/// gateway.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LearnedNicState {
    /// The NIC's plan at the time the addresses were learned.
    pub nic: NicPlan,
    pub leases: Vec<Ipv4Addr>,
    pub dhcp_servers: Vec<Ipv4Addr>,
    pub gateway_macs: Vec<Mac>,
}

impl LearnedNicState {
    /// Returns whether the NIC's address is known, and also its gateway's MAC address if it has a
    /// gateway.
    pub fn is_complete(&self) -> bool {
        (self.nic.address.is_some() || !self.leases.is_empty())
            && (self.nic.gateway.is_none() || !self.gateway_macs.is_empty())
    }
}

/// An address that an allowed name resolved to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LearnedAddress {
    pub address: Ipv4Addr,
    pub name: DnsName,
    /// The time until which new connections to the address are allowed, in seconds since the node
    /// booted.
    pub until: u64,
}

/// The learned state to restore when a container's rules are reloaded.
#[derive(Clone, Debug, Default)]
pub struct LearnedState {
    pub nics: Vec<LearnedNicState>,
    pub addresses: Vec<LearnedAddress>,
    pub sessions: Vec<InboundSession>,
    /// The current time, in seconds since the node booted.
    pub now: u64,
}
