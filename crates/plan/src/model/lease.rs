//! DHCP replies and leases.

use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

use agentguard_pve::id::Mac;

use super::net::Net;

/// A DHCPOFFER or DHCPACK.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DhcpReply {
    pub is_acknowledgement: bool,
    /// The packet's source address, which may be that of a relay.
    pub sender: Ipv4Addr,
    pub address: Ipv4Addr,
    pub subnet: Option<Net>,
    pub router: Option<Ipv4Addr>,
    pub resolvers: Vec<Ipv4Addr>,
}

/// A NIC's current DHCP reply. It persists across restarts, so that the router is known immediately
/// at the next start.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lease {
    pub mac: Mac,
    /// The NIC's bridge and VLAN, in the same format as in its plan.
    pub segment: String,
    pub reply: DhcpReply,
}

impl Lease {
    pub fn is_for(&self, mac: Mac, segment: &str) -> bool {
        self.mac == mac && self.segment == segment
    }
}

impl DhcpReply {
    /// Returns the effective reply after `new` has arrived.
    ///
    /// To save time, an offer takes effect before the guest accepts it. However, an offer never
    /// changes an acknowledged address, and an offer from a different server does not affect an
    /// acknowledged lease at all.
    pub fn updated_with(&self, new: &Self) -> Self {
        if new.is_acknowledgement || !self.is_acknowledgement {
            new.clone()
        } else if new.sender == self.sender && new.subnet == self.subnet {
            Self {
                router: new.router,
                resolvers: new.resolvers.clone(),
                ..self.clone()
            }
        } else {
            self.clone()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reply(is_acknowledgement: bool, server: u8, host: u8) -> DhcpReply {
        DhcpReply {
            is_acknowledgement,
            sender: [10, 0, 0, server].into(),
            address: [10, 0, 0, host].into(),
            subnet: None,
            router: Some([10, 0, 1, host].into()),
            resolvers: Vec::new(),
        }
    }

    #[test]
    fn an_offer_updates_only_the_options_of_its_own_servers_lease() {
        let lease = reply(true, 1, 50);
        assert_eq!(lease.updated_with(&reply(false, 2, 60)), lease);
        assert_eq!(lease.updated_with(&reply(true, 2, 60)), reply(true, 2, 60));
        let updated = lease.updated_with(&reply(false, 1, 60));
        assert_eq!(
            updated,
            DhcpReply {
                router: reply(false, 1, 60).router,
                ..lease
            }
        );
    }
}
