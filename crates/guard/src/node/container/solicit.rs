//! Solicits ARP and DHCP replies for rules that were loaded after the container started.
//!
//! The rules learn only from replies by the gateway and the DHCP server, so this module sends
//! requests to both on behalf of the container.

use std::net::Ipv4Addr;

use anyhow::Result;
use smoltcp::wire::{ArpOperation, ArpPacket, ArpRepr, EthernetAddress, EthernetProtocol};

use agentguard_plan::model::facts::{Link, ipv4};
use agentguard_plan::model::plan::NicPlan;

use super::dhcp;
use super::frames::PeerSocket;
use super::lxc::Init;
use crate::node::netlink::route::Rtnetlink;

const BROADCAST: [u8; 6] = [0xff; 6];

/// Sends an ARP request for the gateway from the container's NIC.
pub fn send_arp_request(init: Init, veth: &Link, nic: &NicPlan, gateway: Ipv4Addr) -> Result<()> {
    let request = ArpRepr::EthernetIpv4 {
        operation: ArpOperation::Request,
        source_hardware_addr: EthernetAddress(nic.mac.octets()),
        source_protocol_addr: nic.address.unwrap_or(Ipv4Addr::UNSPECIFIED),
        target_hardware_addr: EthernetAddress::default(),
        target_protocol_addr: gateway,
    };
    let mut packet = vec![0; request.buffer_len()];
    request.emit(&mut ArpPacket::new_unchecked(&mut packet));
    Ok(PeerSocket::open(init, veth)?.send(
        BROADCAST,
        nic.mac,
        EthernetProtocol::Arp.into(),
        &packet,
    )?)
}

/// Returns the address that the guest has configured on this NIC. The guest can forge it, so no
/// rule depends on it.
pub fn claimed_address(init: Init, veth: &Link) -> Result<Option<Ipv4Addr>> {
    let mut network = init.in_network_namespace(Rtnetlink::open)?;
    let name = network
        .link_at(veth.peer.unwrap_or_default())?
        .map(|link| link.name);
    let on_link = network
        .addresses()?
        .into_iter()
        .filter(|address| Some(&address.interface) == name.as_ref());
    Ok(on_link
        .filter_map(|address| ipv4(address.network.ip()))
        .next())
}

/// Sends a DHCPDISCOVER for `requested`, as the guest could itself. The resulting offer does not
/// change any lease.
pub fn send_dhcp_discover(
    init: Init,
    veth: &Link,
    nic: &NicPlan,
    requested: Ipv4Addr,
) -> Result<()> {
    let packet = dhcp::discover(nic.mac, requested, std::process::id())?;
    Ok(PeerSocket::open(init, veth)?.send(
        BROADCAST,
        nic.mac,
        EthernetProtocol::Ipv4.into(),
        &packet,
    )?)
}
