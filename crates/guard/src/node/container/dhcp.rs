//! Builds the DHCP request that agentguard sends on behalf of a container, and parses server
//! replies.

use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use ipnetwork::Ipv4Network;
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    DHCP_CLIENT_PORT, DHCP_SERVER_PORT, DhcpMessageType, DhcpPacket, DhcpRepr, EthernetAddress,
    IpProtocol, Ipv4Packet, Ipv4Repr, UdpPacket, UdpRepr,
};

use agentguard_plan::model::lease::DhcpReply;
use agentguard_plan::model::net::Net;
use agentguard_pve::id::Mac;

const SUBNET_MASK: u8 = 1;
const ROUTER: u8 = 3;
const RESOLVERS: u8 = 6;
const MESSAGE_TYPE: u8 = 53;
const CLASSLESS_ROUTES: u8 = 121;
/// The minimum BOOTP message size. Some servers and relays ignore shorter requests.
const REQUEST_SIZE: usize = 300;
const MAX_RESOLVERS: usize = 4;

/// Builds a DHCPDISCOVER as an IP packet.
pub fn discover(mac: Mac, requested: Ipv4Addr, transaction_id: u32) -> Result<Vec<u8>> {
    let unspecified = Ipv4Addr::UNSPECIFIED;
    let request = DhcpRepr {
        message_type: DhcpMessageType::Discover,
        transaction_id,
        secs: 0,
        client_hardware_address: EthernetAddress(mac.octets()),
        client_ip: unspecified,
        your_ip: unspecified,
        server_ip: unspecified,
        router: None,
        subnet_mask: None,
        relay_agent_ip: unspecified,
        broadcast: false,
        requested_ip: Some(requested),
        client_identifier: None,
        server_identifier: None,
        parameter_request_list: Some(&[SUBNET_MASK, CLASSLESS_ROUTES, ROUTER, RESOLVERS]),
        dns_servers: None,
        max_size: None,
        lease_duration: None,
        renew_duration: None,
        rebind_duration: None,
        additional_options: &[],
    };
    let mut payload = vec![0; REQUEST_SIZE];
    request
        .emit(&mut DhcpPacket::new_unchecked(&mut payload))
        .ok()
        .context("cannot build a DHCP request")?;
    Ok(broadcast_datagram(
        unspecified,
        UdpRepr {
            src_port: DHCP_CLIENT_PORT,
            dst_port: DHCP_SERVER_PORT,
        },
        &payload,
    ))
}

/// Builds an IP packet that holds a UDP broadcast.
fn broadcast_datagram(from: Ipv4Addr, udp: UdpRepr, payload: &[u8]) -> Vec<u8> {
    let to = Ipv4Addr::BROADCAST;
    let checksums = ChecksumCapabilities::default();
    let payload_len = udp.header_len() + payload.len();
    let ip = Ipv4Repr {
        src_addr: from,
        dst_addr: to,
        next_header: IpProtocol::Udp,
        payload_len,
        hop_limit: 64,
    };
    let mut packet = Ipv4Packet::new_unchecked(vec![0; ip.buffer_len() + payload_len]);
    ip.emit(&mut packet, &checksums);
    let mut inner = UdpPacket::new_unchecked(packet.payload_mut());
    udp.emit(
        &mut inner,
        &from.into(),
        &to.into(),
        payload.len(),
        |buffer| buffer.copy_from_slice(payload),
        &checksums,
    );
    packet.into_inner()
}

fn addresses(option: &[u8]) -> impl Iterator<Item = Ipv4Addr> {
    option
        .as_chunks::<4>()
        .0
        .iter()
        .map(|octets| Ipv4Addr::from(*octets))
}

/// Returns the router of the default route in option 121 (RFC 3442).
fn default_route(mut routes: &[u8]) -> Option<Ipv4Addr> {
    loop {
        let (&prefix, rest) = routes.split_first()?;
        let (router, rest) = rest
            .get(usize::from(prefix).div_ceil(8)..)?
            .split_first_chunk::<4>()?;
        if prefix == 0 {
            return Some((*router).into());
        }
        routes = rest;
    }
}

/// Parses a DHCPOFFER or DHCPACK. Any host on the network can send one, so call this only in a
/// sandbox.
pub fn parse_reply(packet: &[u8]) -> Option<DhcpReply> {
    let ip = Ipv4Packet::new_checked(packet)
        .ok()
        .filter(|ip| ip.frag_offset() == 0)?;
    let udp = UdpPacket::new_checked(ip.payload()).ok()?;
    let dhcp = DhcpPacket::new_checked(udp.payload()).ok()?;
    // A long option is split into several parts (RFC 3396).
    let option = |kind: u8| -> Vec<u8> {
        dhcp.options()
            .filter(|option| option.kind == kind)
            .flat_map(|option| option.data)
            .copied()
            .collect()
    };
    let is_acknowledgement = match DhcpMessageType::from(*option(MESSAGE_TYPE).first()?) {
        DhcpMessageType::Ack => true,
        DhcpMessageType::Offer => false,
        _ => return None,
    };
    let is_host = |it: &Ipv4Addr| {
        !(it.is_unspecified() || it.is_loopback() || it.is_multicast() || it.is_broadcast())
    };
    let address = Some(dhcp.your_ip()).filter(is_host)?;
    let network = addresses(&option(SUBNET_MASK))
        .next()
        .and_then(|mask| Ipv4Network::with_netmask(address, mask).ok());
    let router = default_route(&option(CLASSLESS_ROUTES)).or(addresses(&option(ROUTER)).next());
    Some(DhcpReply {
        is_acknowledgement,
        sender: ip.src_addr(),
        address,
        subnet: network.map(Net::from).filter(|subnet| subnet.prefix() >= 8),
        router: router.filter(is_host).filter(|router| *router != address),
        resolvers: addresses(&option(RESOLVERS))
            .filter(is_host)
            .take(MAX_RESOLVERS)
            .collect(),
    })
}

#[cfg(test)]
mod tests {
    use agentguard_plan::testing::samples::seeded;

    use super::*;
    use proptest::prelude::*;

    fn offer(options: &[u8]) -> Vec<u8> {
        let mut bootp = vec![0; 236];
        bootp[16..20].copy_from_slice(&[10, 0, 0, 9]);
        let payload = [&bootp[..], &[99, 130, 83, 99, 53, 1, 2], options, &[255]].concat();
        broadcast_datagram(
            [10, 0, 0, 1].into(),
            UdpRepr {
                src_port: 67,
                dst_port: 68,
            },
            &payload,
        )
    }

    #[test]
    fn parses_the_router_and_skips_non_host_resolvers() {
        let options = [
            &[1, 4, 255, 255, 255, 0, 3, 4, 10, 0, 0, 2][..],
            &[6, 8, 127, 0, 0, 1, 10, 0, 0, 53],
        ];
        let reply = parse_reply(&offer(&options.concat())).unwrap();
        assert_eq!(reply.subnet, "10.0.0.0/24".parse().ok());
        assert_eq!(reply.router, Some([10, 0, 0, 2].into()));
        assert_eq!(reply.resolvers, [Ipv4Addr::new(10, 0, 0, 53)]);
    }

    #[test]
    fn ignores_non_initial_fragments() {
        let mut packet = Ipv4Packet::new_unchecked(offer(&[]));
        assert!(parse_reply(packet.as_ref()).is_some());
        packet.set_frag_offset(16);
        assert_eq!(parse_reply(packet.as_ref()), None);
    }

    #[test]
    fn a_classless_default_route_wins() {
        let options = [
            3, 4, 10, 0, 0, 2, 121, 12, 12, 172, 16, 10, 0, 0, 3, 0, 10, 0, 0, 4,
        ];
        assert_eq!(
            parse_reply(&offer(&options)).unwrap().router,
            Some([10, 0, 0, 4].into())
        );
    }

    proptest! {
        #![proptest_config(seeded(2000))]
        #[test]
        fn no_options_change_the_address(options in prop::collection::vec(prop::sample::select(vec![0, 1, 3, 4, 6, 8, 121, 255]), 0..40)) {
            prop_assert_eq!(parse_reply(&offer(&options)).unwrap().address, Ipv4Addr::new(10, 0, 0, 9));
        }
    }
}
