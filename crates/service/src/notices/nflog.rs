//! Receives the notices that the rules log to their nflog group.

use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context, Result};

use agentguard_plan::render::nft::{NOTICE_GROUP, Notice};
use agentguard_sys::netlink::{
    Attributes, GET, NetlinkProtocol, NetlinkSocket, SocketBuffer, attribute, constants,
};
use agentguard_sys::poll::{PollFlags, ready};

/// The size of `nfgenmsg`.
const HEADER: usize = 4;
const MAX_PACKET_SIZE: u32 = 1500 + constants::ETH_HLEN as u32;
/// `NF_NETDEV_EGRESS`
const EGRESS_HOOK: u8 = 1;

/// Returns the logged packet from its IP header on. The netdev egress hook logs the Ethernet header
/// as well.
fn ip_packet(body: &[u8]) -> Option<&[u8]> {
    let attributes = Attributes::after(HEADER, body);
    let [_, _, hook, _] = attributes.array(constants::NFULA_PACKET_HDR as u16)?;
    let is_egress = i32::from(*body.first()?) == constants::NFPROTO_NETDEV && hook == EGRESS_HOOK;
    let start = if is_egress {
        constants::ETH_HLEN as usize
    } else {
        0
    };
    attributes
        .get(constants::NFULA_PAYLOAD as u16)?
        .get(start..)
}

/// A subscription to agentguard's nflog group.
pub struct Notices(NetlinkSocket);

impl Notices {
    /// Binds to the group. Only one process can be bound to a group at a time.
    pub fn listen() -> Result<Self> {
        let mut socket = NetlinkSocket::open(NetlinkProtocol::Netfilter)?;
        let _ = socket.set_buffer_size(SocketBuffer::Receive, 4 << 20);
        let mode = [
            &MAX_PACKET_SIZE.to_be_bytes()[..],
            &[constants::NFULNL_COPY_PACKET as u8, 0],
        ]
        .concat();
        let request = [
            [[0, 0], NOTICE_GROUP.to_be_bytes()].concat(),
            attribute(
                constants::NFULA_CFG_CMD as u16,
                &[constants::NFULNL_CFG_CMD_BIND as u8],
            ),
            attribute(constants::NFULA_CFG_MODE as u16, &mode),
        ];
        let kind = (constants::NFNL_SUBSYS_ULOG << 8 | constants::NFULNL_MSG_CONFIG) as u16;
        socket
            .request(kind, GET, request.concat())
            .with_context(|| format!("cannot listen to nflog group {NOTICE_GROUP}"))?;
        Ok(Self(socket))
    }

    /// Waits up to `limit`, and returns each notice with its IP packet. The packets are untrusted,
    /// and must not be parsed in this process.
    pub fn wait(&mut self, limit: Duration) -> Result<Vec<(Notice, Vec<u8>)>> {
        ready(&[(self.0.as_fd(), PollFlags::POLLIN)], limit)?;
        let mut notices = Vec::new();
        // Notices that overflow the socket buffer are lost. DHCP retransmits, and sessions are also
        // saved every minute.
        for message in self.0.try_receive().unwrap_or_default() {
            let attributes = Attributes::after(HEADER, &message.body);
            let prefix = attributes
                .text(constants::NFULA_PREFIX as u16)
                .unwrap_or_default();
            let packet = ip_packet(&message.body).unwrap_or_default();
            notices.extend(Notice::from_prefix(&prefix).map(|notice| (notice, packet.to_vec())));
        }
        Ok(notices)
    }
}
