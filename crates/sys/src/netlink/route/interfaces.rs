//! Reads and changes network interfaces.

use std::io;

use netlink_packet_route::AddressFamily;
use netlink_packet_route::link::{
    BridgeStpState, InfoBridge, InfoData, LinkAttribute, LinkFlags, LinkInfo, LinkMessage,
    LinkMessageBuffer, Prop,
};
use nix::libc;

use super::{RouteSocket, decode, invalid, only, retain};
use crate::netlink::{Attributes, DUMP, GET, Message};

const IFLA_BR_STP_STATE: u16 = 5;

/// A network interface.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Interface {
    pub index: u32,
    pub name: String,
    pub altnames: Vec<String>,
    /// `veth`, `bridge` and so on. It is empty for hardware and loopback.
    pub kind: String,
    pub hardware_address: Vec<u8>,
    pub up: bool,
    pub group: u32,
    /// The index of a veth's other end, or of the underlying interface.
    pub peer: Option<u32>,
    pub master: Option<u32>,
    pub master_kind: String,
    /// Whether the interface is a bridge that runs the spanning tree protocol.
    pub stp: bool,
}

/// A notification that an interface was created, changed or removed.
pub struct LinkEvent {
    pub interface: Interface,
    pub is_removal: bool,
    /// Whether a bridge sent the notification about one of its ports. A removal then only means
    /// that the port has left the bridge.
    pub is_from_bridge: bool,
}

impl LinkEvent {
    /// Decodes an rtnetlink notification. Returns `None` if it is not about an interface.
    pub fn parse(notification: &Message) -> io::Result<Option<Self>> {
        if ![libc::RTM_NEWLINK, libc::RTM_DELLINK].contains(&notification.kind) {
            return Ok(None);
        }
        let message = decode_link(&notification.body)?;
        Ok(Some(Self {
            is_removal: notification.kind == libc::RTM_DELLINK,
            is_from_bridge: message.header.interface_family != AddressFamily::Unspec,
            interface: to_interface(message)?,
        }))
    }
}

/// Replaces each byte that is not valid UTF-8 with `?`. The kernel accepts such names, and a guest
/// can choose them, but the decoder would reject them.
fn to_utf8(name: &[u8]) -> Vec<u8> {
    let mut valid = Vec::with_capacity(name.len());
    for chunk in name.utf8_chunks() {
        valid.extend(chunk.valid().as_bytes());
        valid.extend(chunk.invalid().iter().map(|_| b'?'));
    }
    valid
}

fn reduce_link_info(info: Attributes) -> Option<Vec<u8>> {
    // The attributes in IFLA_INFO_DATA have a different meaning for each kind of interface.
    let is_bridge = info.text(libc::IFLA_INFO_KIND).as_deref() == Some("bridge");
    let reduced = retain(info, |kind, value| match kind {
        libc::IFLA_INFO_KIND | libc::IFLA_INFO_SLAVE_KIND => Some(value.to_vec()),
        libc::IFLA_INFO_DATA if is_bridge => {
            Some(retain(Attributes(value), only(&[IFLA_BR_STP_STATE])))
        }
        _ => None,
    });
    // The decoder rejects an empty IFLA_LINKINFO.
    (!reduced.is_empty()).then_some(reduced)
}

fn decode_link(body: &[u8]) -> io::Result<LinkMessage> {
    let select = |kind, value: &[u8]| match kind {
        libc::IFLA_ADDRESS | libc::IFLA_GROUP | libc::IFLA_LINK | libc::IFLA_MASTER => {
            Some(value.to_vec())
        }
        libc::IFLA_IFNAME => Some(to_utf8(value)),
        libc::IFLA_PROP_LIST => Some(retain(Attributes(value), |kind, name| {
            (kind == libc::IFLA_ALT_IFNAME).then(|| to_utf8(name))
        })),
        libc::IFLA_LINKINFO => reduce_link_info(Attributes(value)),
        _ => None,
    };
    decode(body, size_of::<LinkMessageBuffer>(), select)
}

fn add_link_info(interface: &mut Interface, infos: Vec<LinkInfo>) {
    for info in infos {
        match info {
            LinkInfo::Kind(kind) => interface.kind = kind.to_string(),
            LinkInfo::PortKind(kind) => interface.master_kind = kind.to_string(),
            LinkInfo::Data(InfoData::Bridge(options)) => {
                interface.stp = options.iter().any(|option| {
                    matches!(option, InfoBridge::StpState(state) if *state != BridgeStpState::Disabled)
                });
            }
            _ => {}
        }
    }
}

fn to_interface(message: LinkMessage) -> io::Result<Interface> {
    let mut interface = Interface {
        index: message.header.index,
        up: message.header.flags.contains(LinkFlags::Up),
        ..Interface::default()
    };
    for attribute in message.attributes {
        match attribute {
            LinkAttribute::IfName(name) => interface.name = name,
            LinkAttribute::Address(address) => interface.hardware_address = address,
            LinkAttribute::Group(group) => interface.group = group,
            LinkAttribute::Link(index) => interface.peer = Some(index),
            LinkAttribute::Controller(index) => interface.master = Some(index),
            LinkAttribute::LinkInfo(infos) => add_link_info(&mut interface, infos),
            LinkAttribute::PropList(properties) => {
                for property in properties {
                    if let Prop::AltIfName(name) = property {
                        interface.altnames.push(name);
                    }
                }
            }
            _ => {}
        }
    }
    if interface.name.is_empty() {
        return Err(invalid(format!(
            "interface {} has no name",
            interface.index
        )));
    }
    Ok(interface)
}

pub(super) fn parse(body: &[u8]) -> io::Result<Interface> {
    to_interface(decode_link(body)?)
}

fn request_for(index: u32) -> LinkMessage {
    let mut request = LinkMessage::default();
    request.header.index = index;
    request
}

impl RouteSocket {
    fn find_interface(&mut self, request: &LinkMessage) -> io::Result<Option<Interface>> {
        // An invalid name or index cannot exist either.
        const ABSENT: [Option<i32>; 3] =
            [Some(libc::ENODEV), Some(libc::ERANGE), Some(libc::EINVAL)];
        match self.request(libc::RTM_GETLINK, GET, request) {
            Err(error) if ABSENT.contains(&error.raw_os_error()) => Ok(None),
            answer => answer?.first().map(|body| parse(body)).transpose(),
        }
    }

    pub fn interface_named(&mut self, name: &str) -> io::Result<Option<Interface>> {
        if name.len() >= libc::IFNAMSIZ {
            return Ok(None);
        }
        let mut request = LinkMessage::default();
        request.attributes.push(LinkAttribute::IfName(name.into()));
        self.find_interface(&request)
    }

    pub fn interface_at(&mut self, index: u32) -> io::Result<Option<Interface>> {
        self.find_interface(&request_for(index))
    }

    pub fn interfaces(&mut self) -> io::Result<Vec<Interface>> {
        let bodies = self.request(libc::RTM_GETLINK, DUMP, &LinkMessage::default())?;
        bodies.iter().map(|body| parse(body)).collect()
    }

    /// Sets an interface's administrative state.
    pub fn set_up(&mut self, index: u32, up: bool) -> io::Result<()> {
        let mut request = request_for(index);
        request.header.flags.set(LinkFlags::Up, up);
        request.header.change_mask = LinkFlags::Up;
        self.request(libc::RTM_SETLINK, GET, &request).map(drop)
    }

    /// Moves an interface into a device group. It is not an error if the interface is gone.
    pub fn set_group(&mut self, index: u32, group: u32) -> io::Result<()> {
        let mut request = request_for(index);
        request.attributes.push(LinkAttribute::Group(group));
        match self.request(libc::RTM_SETLINK, GET, &request) {
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(()),
            answer => answer.map(drop),
        }
    }
}
