//! Reads the counters and learned addresses in a container's nftables sets.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, SocketAddrV4};

use anyhow::Result;

use agentguard_plan::model::denial_counts::Forgery;
use agentguard_plan::model::net::{Destination, InboundSession, Protocol};
use agentguard_plan::model::plan::NetworkPlan;
use agentguard_plan::render::nft::{Dropped, GuestSet};
use agentguard_pve::id::{Mac, Vmid};
use agentguard_sys::netlink::text;

use crate::node::netlink::nftables::{Element, Nftables};

/// Dropped packets by reason.
pub type DropCounts = BTreeMap<Dropped, u64>;

/// Returns the drop counts of every container that has had packets dropped.
pub fn drops(nftables: &mut Nftables) -> Result<BTreeMap<Vmid, DropCounts>> {
    let mut all: BTreeMap<Vmid, DropCounts> = BTreeMap::new();
    for reason in Dropped::ALL
        .into_iter()
        .filter(|reason| *reason != Dropped::Proof)
    {
        for element in nftables.elements(reason.set())? {
            if let Some(vmid) = Vmid::of_veth(&text(&element.key)) {
                *all.entry(vmid).or_default().entry(reason).or_default() += element.packets;
            }
        }
    }
    Ok(all)
}

/// Returns the number of denied packets for each destination that is still in the kernel's set.
pub fn denied_destinations(
    nftables: &mut Nftables,
    vmid: Vmid,
) -> Result<BTreeMap<Destination, u64>> {
    by_destination(nftables, vmid, GuestSet::DeniedDestinations)
}

/// Encodes a destination as a set key. Each field is padded to four bytes.
pub fn destination_key(to: Destination) -> Vec<u8> {
    [
        &to.address.octets()[..],
        &[to.protocol, 0, 0, 0],
        &to.port.to_be_bytes(),
        &[0, 0],
    ]
    .concat()
}

/// Returns the packet count of each element in a set that is keyed by destination.
pub fn by_destination(
    nftables: &mut Nftables,
    vmid: Vmid,
    set: GuestSet,
) -> Result<BTreeMap<Destination, u64>> {
    let entry = |element: Element| match element.key[..] {
        [a, b, c, d, protocol, _, _, _, high, low, _, _] => Some((
            Destination {
                address: [a, b, c, d].into(),
                protocol,
                port: u16::from_be_bytes([high, low]),
            },
            element.packets,
        )),
        _ => None,
    };
    Ok(nftables
        .elements(&set.set(vmid))?
        .into_iter()
        .filter_map(entry)
        .collect())
}

/// Returns the sorted addresses in one of the container's sets.
pub fn addresses(nftables: &mut Nftables, vmid: Vmid, set: GuestSet) -> Result<Vec<Ipv4Addr>> {
    let keys = nftables
        .elements(&set.set(vmid))?
        .into_iter()
        .filter_map(|e| <[u8; 4]>::try_from(e.key).ok());
    let sorted: BTreeSet<_> = keys.map(Ipv4Addr::from).collect();
    Ok(sorted.into_iter().collect())
}

/// Returns the addresses in the lease or DHCP server sets of all NICs without a static address.
pub fn learned(
    nftables: &mut Nftables,
    plan: &NetworkPlan,
    set: fn(u8) -> GuestSet,
) -> Result<Vec<Ipv4Addr>> {
    let mut all = Vec::new();
    for nic in plan.nics.iter().filter(|nic| nic.address.is_none()) {
        all.extend(addresses(nftables, plan.vmid, set(nic.index))?);
    }
    Ok(all)
}

/// Returns the packet counts of forged frames, by their addresses. In the key, each MAC address is
/// padded to eight bytes.
pub fn forgeries(nftables: &mut Nftables, vmid: Vmid) -> Result<BTreeMap<Forgery, u64>> {
    let entry = |element: Element| {
        let from = Mac::from_bytes(element.key.get(0..6)?)?;
        let to = Mac::from_bytes(element.key.get(8..14)?)?;
        let source = <[u8; 4]>::try_from(element.key.get(16..)?).ok()?.into();
        Some((Forgery { from, to, source }, element.packets))
    };
    Ok(nftables
        .elements(&GuestSet::Forgeries.set(vmid))?
        .into_iter()
        .filter_map(entry)
        .collect())
}

/// Returns, for each IP protocol, the number of packets that found a set full. A count expires ten
/// minutes after its last packet.
pub fn set_overflows(nftables: &mut Nftables, vmid: Vmid) -> Result<BTreeMap<u8, u64>> {
    let entry = |element: Element| Some((*element.key.first()?, element.packets));
    Ok(nftables
        .elements(&GuestSet::Full.set(vmid))?
        .into_iter()
        .filter_map(entry)
        .collect())
}

pub fn session_key(session: InboundSession) -> Vec<u8> {
    let peer = Destination {
        address: *session.peer.ip(),
        protocol: Protocol::Tcp.number(),
        port: session.peer.port(),
    };
    [
        &destination_key(peer)[..],
        &session.own_port.to_be_bytes(),
        &[0, 0],
    ]
    .concat()
}

/// Returns the open inbound TCP connections, most recently used first.
pub fn sessions(nftables: &mut Nftables, vmid: Vmid) -> Result<Vec<InboundSession>> {
    let mut elements = nftables.elements(&GuestSet::Peers.set(vmid))?;
    elements.sort_by_key(|element| Reverse(element.expires_in));
    let session = |element: Element| match element.key[..] {
        [
            a,
            b,
            c,
            d,
            6,
            _,
            _,
            _,
            peer_high,
            peer_low,
            _,
            _,
            high,
            low,
            _,
            _,
        ] => Some(InboundSession {
            peer: SocketAddrV4::new(
                [a, b, c, d].into(),
                u16::from_be_bytes([peer_high, peer_low]),
            ),
            own_port: u16::from_be_bytes([high, low]),
        }),
        _ => None,
    };
    Ok(elements.into_iter().filter_map(session).collect())
}

pub fn admitted_ports(nftables: &mut Nftables, vmid: Vmid) -> Result<Vec<(Ipv4Addr, u16)>> {
    let entry = |element: Element| match element.key[..] {
        [a, b, c, d, high, low, _, _] => {
            Some(([a, b, c, d].into(), u16::from_be_bytes([high, low])))
        }
        _ => None,
    };
    Ok(nftables
        .elements(&GuestSet::AdmittedPorts.set(vmid))?
        .into_iter()
        .filter_map(entry)
        .collect())
}
