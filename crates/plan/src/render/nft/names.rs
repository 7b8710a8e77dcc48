//! The names of the tables, chains and sets, and the constants that the rules share with the code
//! that reads them.

use serde::{Deserialize, Serialize};

use agentguard_pve::id::Vmid;

pub const TABLE: &str = "agentguard";
/// The table that, after a ruleset flush, blocks all guarded traffic until [`TABLE`] has been
/// reloaded.
pub const SHUTTER_TABLE: &str = "agentguard_shutter";
pub const FAMILIES: [&str; 3] = ["bridge", "inet", "netdev"];
pub const MAPS: [&str; 2] = ["from_ct", "to_ct"];
pub const BASE_CHAINS: [&str; 3] = ["from_guest", "to_guest", "link_local"];
pub const PRIVATE_SET: &str = "private";
/// The names of the set and the chain in the `inet` table.
pub const VETHS: &str = "veths";
pub const UNBRIDGED: &str = "unbridged";
/// The device group of a veth that has its netdev chains. The bridge hook accepts frames to such a
/// veth.
pub const FILTERED_GROUP: u32 = 0x6167;
/// The packet mark that tells the interlock and the bridge hook that a netdev chain has seen a
/// frame.
pub const FILTERED_MARK: i32 = 0x6167_0001;
const EGRESS: &str = "_egress";
/// The ethertype of the test frame that verifies the filter. It is IEEE's first local experimental
/// ethertype.
pub const PROOF_ETHERTYPE: u16 = 0x88b5;
/// The maximum number of distinct blocked destinations that the kernel records per container.
pub const MAX_DENIED_DESTINATIONS: usize = 1024;
pub const MAX_BLOCKED_CLIENTS: usize = 256;
pub const MAX_FORGERIES: usize = 16;
/// The maximum numbers of leased addresses and DHCP servers that the rules track per NIC.
pub const MAX_LEASES: usize = 8;
pub const MAX_SERVERS: usize = 4;
/// The nflog group for notifications to the service. Proxmox's firewall logs to group 0.
pub const NOTICE_GROUP: u16 = 0x6167;

/// A notification that the rules send to the service over nflog, with the packet that caused it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    /// A DHCP server has replied to this NIC.
    Lease(Vmid, u8),
    /// A client is connecting to an `inbound` port.
    Session(Vmid),
    /// The first packet of a connection was denied, under `blocked = "reject"`.
    Denial(Vmid),
}

impl Notice {
    /// Returns the nft statement that sends this notification.
    pub fn statement(self) -> String {
        let prefix = match self {
            Self::Lease(vmid, nic) => format!("lease {vmid} {nic}"),
            Self::Session(vmid) => format!("session {vmid}"),
            Self::Denial(vmid) => format!("denial {vmid}"),
        };
        format!("log prefix \"{prefix}\" group {NOTICE_GROUP} queue-threshold 1")
    }

    pub fn from_prefix(prefix: &str) -> Option<Self> {
        match prefix.split(' ').collect::<Vec<_>>()[..] {
            ["lease", vmid, nic] => Some(Self::Lease(vmid.parse().ok()?, nic.parse().ok()?)),
            ["session", vmid] => Some(Self::Session(vmid.parse().ok()?)),
            ["denial", vmid] => Some(Self::Denial(vmid.parse().ok()?)),
            _ => None,
        }
    }
}

/// The reason that a packet was dropped. Each reason has a shared set that counts packets per veth.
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
    pub const ALL: [Self; 5] = [
        Self::Denied,
        Self::Forged,
        Self::Ipv6,
        Self::Unsolicited,
        Self::Proof,
    ];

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

/// A per-container set in which the rules keep state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum GuestSet {
    /// Outgoing UDP flows, whose replies are accepted.
    Flows,
    /// Clients that connected to an `inbound` port, to which the container may reply.
    Peers,
    /// Inbound connections that are closing, or whose start was not seen.
    Recent,
    /// Peers to which a fragmented reply is being sent.
    Fragments,
    /// The protocols for which `Flows` or `Peers` was recently full.
    Full,
    /// Inbound clients that were blocked, with the port that they tried to reach.
    BlockedClients,
    /// The addresses in forged frames.
    Forgeries,
    /// Destinations that were denied, with a count each.
    DeniedDestinations,
    /// Destinations that `verify` is probing. Dropped packets to them are counted only in this set.
    Probes,
    /// The addresses of allowed names, to which new connections are accepted. The service populates
    /// this set.
    Admitted,
    /// Like `Admitted`, but each address is paired with the TCP port that its policy entry
    /// specifies.
    AdmittedPorts,
    /// Addresses that were admitted and then used, to which established connections may continue.
    InUse,
    /// Like `InUse`, for `AdmittedPorts`. Using one port does not keep the address's others open.
    PortsInUse,
    /// Like the four sets above, for the temporary names with this deadline.
    AdmittedUntil(i64),
    AdmittedPortsUntil(i64),
    InUseUntil(i64),
    PortsInUseUntil(i64),
    Lease(u8),
    DhcpServer(u8),
    GatewayMac(u8),
}

impl GuestSet {
    /// Returns the `Admitted`, `AdmittedPorts`, `InUse` and `PortsInUse` sets for the names with
    /// this deadline, or for the permanent names.
    pub fn for_names(until: Option<i64>) -> [Self; 4] {
        match until {
            None => [
                Self::Admitted,
                Self::AdmittedPorts,
                Self::InUse,
                Self::PortsInUse,
            ],
            Some(until) => [
                Self::AdmittedUntil(until),
                Self::AdmittedPortsUntil(until),
                Self::InUseUntil(until),
                Self::PortsInUseUntil(until),
            ],
        }
    }

    pub fn set(self, vmid: Vmid) -> String {
        let suffix = match self {
            Self::Flows => "flows".into(),
            Self::Peers => "peers".into(),
            Self::Recent => "recent".into(),
            Self::Fragments => "fragments".into(),
            Self::Full => "full".into(),
            Self::BlockedClients => "knocks".into(),
            Self::Forgeries => "forgeries".into(),
            Self::DeniedDestinations => "tried".into(),
            Self::Probes => "probes".into(),
            Self::Admitted => "admitted".into(),
            Self::AdmittedPorts => "admitted_ports".into(),
            Self::InUse => "busy".into(),
            Self::PortsInUse => "busy_ports".into(),
            Self::AdmittedUntil(until) => format!("admitted_until_{until}"),
            Self::AdmittedPortsUntil(until) => format!("admitted_ports_until_{until}"),
            Self::InUseUntil(until) => format!("busy_until_{until}"),
            Self::PortsInUseUntil(until) => format!("busy_ports_until_{until}"),
            Self::Lease(nic) => format!("{nic}_lease"),
            Self::DhcpServer(nic) => format!("{nic}_dhcpd"),
            Self::GatewayMac(nic) => format!("{nic}_gateway"),
        };
        prefix(vmid) + &suffix
    }
}

/// Returns the name prefix of every chain and set that belongs to one container.
pub fn prefix(vmid: Vmid) -> String {
    format!("c{vmid}_")
}

/// Returns the container that a chain or set belongs to, given its name.
pub fn owner(name: &str) -> Option<Vmid> {
    name.strip_prefix('c')?.split_once('_')?.0.parse().ok()
}

/// Returns the names of the ingress and the egress base chain on the veth of a NIC.
///
/// `hooks/start-host` depends on these names.
pub fn hook_chains(vmid: Vmid, nic: u8) -> [String; 2] {
    ["", EGRESS].map(|suffix| format!("{}{nic}{suffix}", prefix(vmid)))
}

/// Returns true if the name has the form that [`hook_chains`] returns.
pub fn is_hook_chain(name: &str) -> bool {
    let Some((_, suffix)) = name.split_once('_') else {
        return false;
    };
    suffix
        .strip_suffix(EGRESS)
        .unwrap_or(suffix)
        .parse::<u8>()
        .is_ok()
}
