//! Replies to UDP datagrams from the address that they were sent to. For a socket that is bound to
//! the wildcard address, the kernel could otherwise choose a source that the client rejects.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::net::UdpSocket;
use std::os::fd::AsRawFd;

use nix::libc::in_pktinfo;
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, SockaddrIn, recvmsg, sendmsg, setsockopt,
    sockopt,
};

/// The sender of a datagram, and the local address at which the datagram arrived.
pub struct ReturnPath {
    peer: SockaddrIn,
    arrival: in_pktinfo,
}

/// Receives one datagram and returns its length. The socket must use IPv4 and have `IP_PKTINFO`
/// enabled.
pub fn receive(socket: &UdpSocket, buffer: &mut [u8]) -> io::Result<(usize, ReturnPath)> {
    let mut space = nix::cmsg_space!(in_pktinfo);
    let mut parts = [IoSliceMut::new(buffer)];
    let message = recvmsg::<SockaddrIn>(
        socket.as_raw_fd(),
        &mut parts,
        Some(&mut space),
        MsgFlags::empty(),
    )?;
    let arrival = message.cmsgs()?.find_map(|part| match part {
        // Clear the interface, so that the routing table chooses one for the reply.
        ControlMessageOwned::Ipv4PacketInfo(arrival) => Some(in_pktinfo {
            ipi_ifindex: 0,
            ..arrival
        }),
        _ => None,
    });
    let (Some(peer), Some(arrival)) = (message.address, arrival) else {
        return Err(ErrorKind::InvalidData.into());
    };
    Ok((message.bytes, ReturnPath { peer, arrival }))
}

/// Sends `payload` back along the path of a received datagram.
pub fn reply(socket: &UdpSocket, path: &ReturnPath, payload: &[u8]) -> io::Result<()> {
    sendmsg(
        socket.as_raw_fd(),
        &[IoSlice::new(payload)],
        &[ControlMessage::Ipv4PacketInfo(&path.arrival)],
        MsgFlags::empty(),
        Some(&path.peer),
    )?;
    Ok(())
}

/// Sets `IP_PKTINFO`, so that [`receive`] learns the local address at which each datagram arrived.
pub fn report_destinations(socket: &UdpSocket) -> io::Result<()> {
    Ok(setsockopt(socket, sockopt::Ipv4PacketInfo, &true)?)
}
