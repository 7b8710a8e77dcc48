//! Collects the sets and chains of one container.

use super::names::{
    GuestSet, MAX_BLOCKED_CLIENTS, MAX_DENIED_DESTINATIONS, MAX_FORGERIES, MAX_LEASES, MAX_SERVERS,
    prefix,
};
use crate::model::plan::NetworkPlan;

/// The nftables sets and chains of one container.
#[derive(Default)]
pub struct NftObjects {
    /// The name and definition of each set.
    pub sets: Vec<(String, String)>,
    /// The name and rules of each chain. A chain comes after the chains that it refers to.
    pub chains: Vec<(String, Vec<String>)>,
    pub entries: Vec<NicChains>,
}

/// The entry chains of the filter for one NIC in the plan.
pub struct NicChains {
    pub nic: u8,
    pub from_guest: String,
    pub to_guest: String,
}

/// Builds the [`NftObjects`] for a network plan.
pub struct Builder<'a> {
    pub plan: &'a NetworkPlan,
    pub objects: NftObjects,
}

/// Returns the definition of a set. The kernel limits a set without a `size` to 65535 elements, and
/// does not preallocate them.
fn definition(set: GuestSet) -> String {
    let expiring = "flags dynamic,timeout; gc-interval 20s; timeout";
    // A deleted or expired element counts towards the set's size until it is garbage-collected.
    let collected_soon = "flags dynamic,timeout; gc-interval 2s; timeout";
    let destination = "type ipv4_addr . inet_proto . inet_service";
    match set {
        GuestSet::Flows => format!("type ipv4_addr . inet_service . inet_service; {expiring} 3m"),
        // The timeout exceeds the two hours after which TCP sends a keepalive.
        GuestSet::Peers => format!("{destination} . inet_service; {collected_soon} 3h"),
        GuestSet::Recent => format!("{destination} . inet_service; {expiring} 30s"),
        GuestSet::Fragments => format!("type ipv4_addr; {expiring} 2s"),
        GuestSet::Full => format!("type inet_proto; size 8; counter; {expiring} 10m"),
        GuestSet::DeniedDestinations => {
            format!("{destination}; size {MAX_DENIED_DESTINATIONS}; counter; {expiring} 1h")
        }
        GuestSet::BlockedClients => {
            format!("{destination}; size {MAX_BLOCKED_CLIENTS}; counter; {expiring} 1h")
        }
        GuestSet::Forgeries => {
            format!(
                "type ether_addr . ether_addr . ipv4_addr; size {MAX_FORGERIES}; counter; {expiring} 10m"
            )
        }
        GuestSet::Probes => format!("{destination}; counter; flags timeout"),
        GuestSet::Admitted | GuestSet::AdmittedUntil(_) => {
            "type ipv4_addr; flags timeout; gc-interval 20s".into()
        }
        GuestSet::AdmittedPorts | GuestSet::AdmittedPortsUntil(_) => {
            "type ipv4_addr . inet_service; flags timeout; gc-interval 20s".into()
        }
        GuestSet::InUse | GuestSet::InUseUntil(_) => format!("type ipv4_addr; {expiring} 3h"),
        GuestSet::PortsInUse | GuestSet::PortsInUseUntil(_) => {
            format!("type ipv4_addr . inet_service; {expiring} 3h")
        }
        GuestSet::Lease(_) => format!("typeof @th,192,32; flags dynamic; size {MAX_LEASES}"),
        GuestSet::DhcpServer(_) => format!("type ipv4_addr; flags dynamic; size {MAX_SERVERS}"),
        GuestSet::GatewayMac(_) => "type ether_addr; flags dynamic; size 16".into(),
    }
}

impl Builder<'_> {
    /// Adds a set and returns its name.
    pub fn set(&mut self, set: GuestSet) -> String {
        let name = set.set(self.plan.vmid);
        self.objects.sets.push((name.clone(), definition(set)));
        name
    }

    /// Adds a chain and returns its name.
    pub fn chain(&mut self, suffix: &str, rules: impl IntoIterator<Item = String>) -> String {
        let name = prefix(self.plan.vmid) + suffix;
        self.objects
            .chains
            .push((name.clone(), rules.into_iter().collect()));
        name
    }
}
