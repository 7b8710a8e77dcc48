//! Decodes messages that are built by hand, in the layouts of the kernel's headers.

use netlink_packet_route::link::LinkMessage;
use netlink_packet_route::route::RouteMessage;
use nix::libc::*;

use super::*;
use crate::netlink::{Message, nest, text_attribute};

const RTA_ENCAP_TYPE: u16 = 21;
const RTA_NH_ID: u16 = 30;

fn number(kind: u16, value: u32) -> Vec<u8> {
    attribute(kind, &value.to_ne_bytes())
}

fn link(attributes: &[Vec<u8>]) -> Vec<u8> {
    let header = [0, 7, IFF_UP as u32, 0].map(u32::to_ne_bytes).concat();
    [header, attributes.concat()].concat()
}

/// Builds a route to 192.0.2.0/24 in the main table.
fn route(attributes: &[Vec<u8>]) -> Vec<u8> {
    let header = vec![
        AF_INET as u8,
        24,
        0,
        0,
        RT_TABLE_MAIN,
        0,
        0,
        RTN_UNICAST,
        0,
        0,
        0,
        0,
    ];
    [
        header,
        attribute(RTA_DST, &[192, 0, 2, 0]),
        attributes.concat(),
    ]
    .concat()
}

fn rtnexthop(interface: u32, attributes: &[Vec<u8>]) -> Vec<u8> {
    let attributes = attributes.concat();
    let length = (8 + attributes.len() as u16).to_ne_bytes();
    [&length[..], &[0, 0], &interface.to_ne_bytes(), &attributes].concat()
}

fn hop(interface: u32, gateway: Option<[u8; 4]>) -> NextHop {
    NextHop {
        interface,
        gateway: gateway.map(Into::into),
    }
}

#[test]
fn link_survives_attributes_that_the_decoder_rejects() {
    let body = link(&[
        attribute(IFLA_MTU, &[1]),
        text_attribute(IFLA_IFNAME, "veth101i0"),
        attribute(IFLA_ADDRESS, &[2, 0, 0, 0, 0, 1]),
        number(IFLA_GROUP, 9),
        number(IFLA_LINK, 2),
        number(IFLA_MASTER, 3),
        nest(IFLA_PROP_LIST, &[text_attribute(IFLA_ALT_IFNAME, "other")]),
        nest(
            IFLA_LINKINFO,
            &[
                text_attribute(IFLA_INFO_KIND, "veth"),
                attribute(IFLA_INFO_DATA, &[1]),
                text_attribute(IFLA_INFO_SLAVE_KIND, "openvswitch"),
            ],
        ),
    ]);
    assert!(LinkMessage::parse(&body).is_err());
    let expected = Interface {
        index: 7,
        name: "veth101i0".into(),
        altnames: vec!["other".into()],
        kind: "veth".into(),
        hardware_address: vec![2, 0, 0, 0, 0, 1],
        up: true,
        group: 9,
        peer: Some(2),
        master: Some(3),
        master_kind: "openvswitch".into(),
        stp: false,
    };
    assert_eq!(interfaces::parse(&body).unwrap(), expected);
}

#[test]
fn only_a_bridge_has_an_stp_state() {
    for (kind, state, expected) in [
        ("bridge", 0, false),
        ("bridge", 2, true),
        ("vxlan", 1, false),
    ] {
        let data = nest(IFLA_INFO_DATA, &[attribute(1, &[1]), number(5, state)]);
        let info = nest(IFLA_LINKINFO, &[text_attribute(IFLA_INFO_KIND, kind), data]);
        let body = link(&[text_attribute(IFLA_IFNAME, "x"), info]);
        assert_eq!(
            interfaces::parse(&body).unwrap().stp,
            expected,
            "{kind} {state}"
        );
    }
}

#[test]
fn link_name_need_not_be_utf8() {
    let body = link(&[
        attribute(IFLA_IFNAME, b"eth\xff\0"),
        nest(IFLA_LINKINFO, &[]),
    ]);
    assert_eq!(interfaces::parse(&body).unwrap().name, "eth?");
}

#[test]
fn link_event_distinguishes_a_port_leaving_its_bridge() {
    let mut body = link(&[text_attribute(IFLA_IFNAME, "x")]);
    for (family, expected) in [(AF_UNSPEC, false), (AF_BRIDGE, true)] {
        body[0] = family as u8;
        let message = Message {
            kind: RTM_DELLINK,
            flags: 0,
            body: body.clone(),
        };
        let event = LinkEvent::parse(&message).unwrap().unwrap();
        assert!(event.is_removal);
        assert_eq!(event.is_from_bridge, expected);
    }
}

#[test]
fn route_with_one_next_hop() {
    let body = route(&[attribute(RTA_GATEWAY, &[10, 0, 0, 1]), number(RTA_OIF, 2)]);
    let route = routes::parse(&body).unwrap().unwrap();
    assert_eq!(route.destination.to_string(), "192.0.2.0");
    assert_eq!(route.prefix, 24);
    assert!(route.is_in_main_table && route.is_unicast);
    assert_eq!(route.next_hops, [hop(2, Some([10, 0, 0, 1]))]);
}

#[test]
fn multipath_route_keeps_every_next_hop() {
    let rejected = attribute(RTA_ENCAP_TYPE, &[1]);
    let hops = [
        rtnexthop(2, &[rejected, attribute(RTA_GATEWAY, &[10, 0, 0, 1])]),
        rtnexthop(3, &[]),
    ];
    let body = route(&[attribute(RTA_MULTIPATH, &hops.concat())]);
    assert!(RouteMessage::parse(&body).is_err());
    let route = routes::parse(&body).unwrap().unwrap();
    assert_eq!(route.next_hops, [hop(2, Some([10, 0, 0, 1])), hop(3, None)]);
}

#[test]
fn malformed_needed_attribute_is_an_error() {
    assert!(routes::parse(&route(&[attribute(RTA_OIF, &[1])])).is_err());
    assert!(routes::parse(&route(&[attribute(RTA_MULTIPATH, &[0; 8])])).is_err());
    assert!(interfaces::parse(&link(&[])).is_err());
    assert!(interfaces::parse(&[0; 3]).is_err());
}

#[test]
fn nexthop_objects_and_groups_are_resolved() {
    let object = |id, rest: &[Vec<u8>]| [vec![0; 8], number(1, id), rest.concat()].concat();
    let members = [1, 0, 2, 0].map(u32::to_ne_bytes).concat();
    let dump = [
        object(1, &[number(5, 2), attribute(6, &[10, 0, 0, 1])]),
        object(2, &[number(5, 3)]),
        object(3, &[attribute(2, &members)]),
    ];
    let mut entries = [
        route(&[number(RTA_NH_ID, 2)]),
        route(&[number(RTA_NH_ID, 3)]),
        route(&[number(RTA_NH_ID, 2), number(RTA_OIF, 3)]),
    ]
    .map(|body| routes::parse(&body).unwrap().unwrap());
    nexthop_objects::resolve(&mut entries, &dump);
    assert_eq!(entries[0].next_hops, [hop(3, None)]);
    assert_eq!(
        entries[1].next_hops,
        [hop(2, Some([10, 0, 0, 1])), hop(3, None)]
    );
    assert_eq!(entries[2].next_hops, [hop(3, None)]);
}

#[test]
fn point_to_point_address_is_the_local_one() {
    let mut body = [
        vec![AF_INET as u8, 32, 0, 0],
        4u32.to_ne_bytes().into(),
        attribute(IFA_ADDRESS, &[10, 0, 0, 2]),
        attribute(IFA_LOCAL, &[10, 0, 0, 1]),
    ]
    .concat();
    let expected = LinkAddress {
        interface: 4,
        address: [10, 0, 0, 1].into(),
        prefix: 32,
    };
    assert_eq!(addresses::parse(&body).unwrap(), Some(expected));
    body[0] = AF_PHONET as u8;
    assert_eq!(addresses::parse(&body).unwrap(), None);
}

#[test]
fn neighbour_has_its_addresses_and_state() {
    let body = [
        vec![AF_INET as u8, 0, 0, 0],
        4u32.to_ne_bytes().into(),
        [NUD_REACHABLE.to_ne_bytes(), [0, 0]].concat(),
        attribute(NDA_CACHEINFO, &[1]),
        attribute(NDA_DST, &[10, 0, 0, 1]),
        attribute(NDA_LLADDR, &[2, 0, 0, 0, 0, 1]),
    ];
    let expected = NeighbourEntry {
        interface: 4,
        address: Some([10, 0, 0, 1].into()),
        hardware_address: vec![2, 0, 0, 0, 0, 1],
        reachable: true,
    };
    assert_eq!(neighbours::parse(&body.concat()).unwrap(), expected);
}
