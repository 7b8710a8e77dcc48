//! Lets rules that were loaded under a running container learn what they missed at its start.
//!
//! They learn only from the gateway's and the DHCP server's own replies, so this asks both, as the container.

use std::net::Ipv4Addr;

use anyhow::Result;

use super::frames::Wire;
use super::lxc::Init;
use super::probe::checksum;
use crate::model::facts::{Link, ipv4};
use crate::model::plan::NicPlan;
use crate::node::netlink::route::Rtnetlink;

const BROADCAST: [u8; 6] = [0xff; 6];

pub fn ask_gateway(init: Init, veth: &Link, nic: &NicPlan, gateway: Ipv4Addr) -> Result<()> {
    let own = nic.address.unwrap_or(Ipv4Addr::UNSPECIFIED);
    let header = [0, 1, 8, 0, 6, 4, 0, 1];
    let request = [&header[..], &nic.mac.octets(), &own.octets(), &[0; 6], &gateway.octets()].concat();
    Ok(Wire::behind(init, veth)?.send(BROADCAST, nic.mac, 0x0806, &request)?)
}

/// The address that the guest says it has on this NIC. The guest can fake it, so no rule depends on it.
pub fn claimed_address(init: Init, veth: &Link) -> Result<Option<Ipv4Addr>> {
    let mut network = init.inside(Rtnetlink::open)?;
    let name = network.link_at(veth.peer.unwrap_or_default())?.map(|link| link.name);
    let own = network.addresses()?.into_iter().filter(|address| Some(&address.interface) == name.as_ref());
    Ok(own.filter_map(|address| ipv4(address.network.ip())).next())
}

/// A DHCPDISCOVER that names `requested`, which the guest could have sent itself. The offer changes no lease.
pub fn ask_dhcp_server(init: Init, veth: &Link, nic: &NicPlan, requested: Ipv4Addr) -> Result<()> {
    let mut bootp =
        [&[1, 1, 6, 0][..], &std::process::id().to_be_bytes(), &[0; 20], &nic.mac.octets()].concat();
    bootp.resize(236, 0);
    bootp.extend([&[99, 130, 83, 99, 53, 1, 1, 50, 4][..], &requested.octets(), &[255]].concat());
    bootp.resize(300, 0);
    let length = |headers: u16| (bootp.len() as u16 + headers).to_be_bytes();
    let mut ip = [&[0x45, 0][..], &length(28), &[0, 0, 0, 0, 64, 17, 0, 0], &[0; 4], &[255; 4]].concat();
    let sum = checksum(&ip);
    ip[10..12].copy_from_slice(&sum);
    let packet = [&ip[..], &[0, 68, 0, 67], &length(8), &[0, 0], &bootp].concat();
    Ok(Wire::behind(init, veth)?.send(BROADCAST, nic.mac, 0x0800, &packet)?)
}
