//! A minimal netlink client that reads links, routes and agentguard's tables, and makes the few
//! changes that `nft` cannot.
//!
//! `ip` and `nft` dump all state before they respond, which on a node with hundreds of containers
//! takes longer than a whole start should. Only the requested attributes are decoded, so attributes
//! added by newer kernels are harmless.

pub mod constants;
pub mod route;

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use nix::libc;
use nix::sys::socket::{
    self, AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType, sockopt,
};
use nix::sys::time::TimeVal;

const HEADER: usize = 16;
/// The kernel returns at most 32 KiB per read.
const BUFFER: usize = 36 << 10;
const DUMP_TRIES: usize = 20;

pub const GET: u16 = libc::NLM_F_ACK as u16;
pub const DUMP: u16 = libc::NLM_F_DUMP as u16;
pub const CREATE: u16 = libc::NLM_F_CREATE as u16;

pub fn bytes_at<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..at + N)?.try_into().ok()
}

/// A sequence of netlink attributes.
#[derive(Clone, Copy, Default)]
pub struct Attributes<'a>(pub &'a [u8]);

impl<'a> Iterator for Attributes<'a> {
    type Item = (u16, &'a [u8]);

    fn next(&mut self) -> Option<Self::Item> {
        let length = usize::from(u16::from_ne_bytes(bytes_at(self.0, 0)?));
        let kind = u16::from_ne_bytes(bytes_at(self.0, 2)?) & libc::NLA_TYPE_MASK as u16;
        let value = self.0.get(4..length)?;
        self.0 = self.0.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some((kind, value))
    }
}

impl<'a> Attributes<'a> {
    /// Returns the attributes that follow a fixed header of `header` bytes.
    pub fn after(header: usize, body: &'a [u8]) -> Self {
        Self(body.get(header..).unwrap_or_default())
    }

    pub fn get(mut self, kind: u16) -> Option<&'a [u8]> {
        self.find(|(found, _)| *found == kind)
            .map(|(_, value)| value)
    }

    pub fn nested(self, kind: u16) -> Self {
        Self(self.get(kind).unwrap_or_default())
    }

    pub fn text(self, kind: u16) -> Option<String> {
        self.get(kind).map(text)
    }

    pub fn array<const N: usize>(self, kind: u16) -> Option<[u8; N]> {
        self.get(kind)?.try_into().ok()
    }
}

/// Decodes a NUL-terminated string.
pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|&b| b == 0).next().unwrap_or_default()).into_owned()
}

pub fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [
        &(value.len() as u16 + 4).to_ne_bytes(),
        &kind.to_ne_bytes(),
        value,
    ]
    .concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

pub fn nest(kind: u16, parts: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | libc::NLA_F_NESTED as u16, &parts.concat())
}

/// Encodes a `u32` attribute in network byte order, as nftables expects.
pub fn number_attribute(kind: u16, number: u32) -> Vec<u8> {
    attribute(kind, &number.to_be_bytes())
}

pub fn text_attribute(kind: u16, text: &str) -> Vec<u8> {
    attribute(kind, &[text.as_bytes(), &[0]].concat())
}

pub struct Message {
    pub kind: u16,
    pub flags: u16,
    pub body: Vec<u8>,
}

/// The kernel subsystem to which a socket sends its requests.
#[derive(Clone, Copy)]
pub enum NetlinkProtocol {
    Route,
    Netfilter,
}

/// The notifications that a socket receives.
#[derive(Clone, Copy)]
pub enum Subscription {
    /// Changes to any nftables table.
    Nftables,
    /// Changes to network interfaces.
    Links,
    /// Changes to IPv4 addresses.
    Ipv4Addresses,
    /// Changes to network interfaces, IPv4 addresses, IPv4 routes and nexthop objects.
    Ipv4Network,
}

/// One of a socket's two kernel buffers.
#[derive(Clone, Copy)]
pub enum SocketBuffer {
    Send,
    Receive,
}

/// A netlink socket, which stays in the network namespace where it was opened.
pub struct NetlinkSocket {
    fd: OwnedFd,
    buffer: Vec<u8>,
    sequence: u32,
}

impl AsFd for NetlinkSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl From<NetlinkSocket> for OwnedFd {
    fn from(socket: NetlinkSocket) -> Self {
        socket.fd
    }
}

impl NetlinkSocket {
    /// Opens a socket for requests.
    pub fn open(protocol: NetlinkProtocol) -> io::Result<Self> {
        Self::bind(protocol, 0)
    }

    /// Opens a socket that receives notifications.
    pub fn subscribe(subscription: Subscription) -> io::Result<Self> {
        match subscription {
            Subscription::Nftables => Self::bind(
                NetlinkProtocol::Netfilter,
                1 << (libc::NFNLGRP_NFTABLES - 1),
            ),
            Subscription::Links => Self::bind(NetlinkProtocol::Route, libc::RTMGRP_LINK as u32),
            Subscription::Ipv4Addresses => {
                Self::bind(NetlinkProtocol::Route, libc::RTMGRP_IPV4_IFADDR as u32)
            }
            Subscription::Ipv4Network => {
                let groups = libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV4_ROUTE;
                let nexthops = 1 << (libc::RTNLGRP_NEXTHOP - 1);
                Self::bind(NetlinkProtocol::Route, groups as u32 | nexthops)
            }
        }
    }

    /// Opens a socket that is subscribed to the multicast groups in the mask `groups`.
    fn bind(protocol: NetlinkProtocol, groups: u32) -> io::Result<Self> {
        let protocol = match protocol {
            NetlinkProtocol::Route => SockProtocol::NetlinkRoute,
            NetlinkProtocol::Netfilter => SockProtocol::NetlinkNetFilter,
        };
        let fd = socket::socket(
            AddressFamily::Netlink,
            SockType::Raw,
            SockFlag::SOCK_CLOEXEC,
            protocol,
        )?;
        socket::setsockopt(&fd, sockopt::ReceiveTimeout, &TimeVal::new(5, 0))?;
        socket::bind(fd.as_raw_fd(), &NetlinkAddr::new(0, groups))?;
        Ok(Self {
            fd,
            buffer: vec![0; BUFFER],
            sequence: 0,
        })
    }

    /// Sets the size of a buffer. Exceeding the system's limit requires `CAP_NET_ADMIN`. Without
    /// it, the buffer is enlarged as far as the limit allows, and an error is returned.
    pub fn set_buffer_size(&self, buffer: SocketBuffer, size: usize) -> io::Result<()> {
        match buffer {
            SocketBuffer::Send => {
                socket::setsockopt(self, sockopt::SndBuf, &size)?;
                socket::setsockopt(self, sockopt::SndBufForce, &size)?;
            }
            SocketBuffer::Receive => {
                socket::setsockopt(self, sockopt::RcvBuf, &size)?;
                socket::setsockopt(self, sockopt::RcvBufForce, &size)?;
            }
        }
        Ok(())
    }

    /// Reads once without blocking. Fails with [`ErrorKind::WouldBlock`] if nothing is pending.
    pub fn try_receive(&mut self) -> io::Result<Vec<Message>> {
        let messages = self.receive(MsgFlags::MSG_DONTWAIT)?;
        Ok(messages.into_iter().map(|(_, message)| message).collect())
    }

    /// Reads once, and returns the messages with their sequence numbers.
    fn receive(&mut self, flags: MsgFlags) -> io::Result<Vec<(u32, Message)>> {
        let length = socket::recv(self.fd.as_raw_fd(), &mut self.buffer, flags)?;
        let mut rest = self.buffer.get(..length).unwrap_or_default();
        let next = || {
            let length = u32::from_ne_bytes(bytes_at(rest, 0)?) as usize;
            let kind = u16::from_ne_bytes(bytes_at(rest, 4)?);
            let flags = u16::from_ne_bytes(bytes_at(rest, 6)?);
            let sequence = u32::from_ne_bytes(bytes_at(rest, 8)?);
            let body = rest.get(HEADER..length)?.into();
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            Some((sequence, Message { kind, flags, body }))
        };
        Ok(std::iter::from_fn(next).collect())
    }

    /// Sends the messages and returns the bodies of the replies. Exactly one message must request
    /// an acknowledgement or a dump.
    pub fn exchange(&mut self, messages: &[Message]) -> io::Result<Vec<Vec<u8>>> {
        self.sequence = self.sequence.wrapping_add(1);
        let mut request = Vec::new();
        for Message { kind, flags, body } in messages {
            request.extend(((HEADER + body.len()) as u32).to_ne_bytes());
            request.extend(
                [
                    kind.to_ne_bytes(),
                    (flags | libc::NLM_F_REQUEST as u16).to_ne_bytes(),
                ]
                .concat(),
            );
            request.extend([self.sequence.to_ne_bytes(), [0; 4]].concat());
            request.extend(body);
        }
        socket::send(self.fd.as_raw_fd(), &request, MsgFlags::empty())?;
        let mut bodies = Vec::new();
        let mut interrupted = false;
        loop {
            for (sequence, message) in self.receive(MsgFlags::empty())? {
                if sequence != self.sequence {
                    continue;
                }
                interrupted |= message.flags & libc::NLM_F_DUMP_INTR as u16 != 0;
                if ![libc::NLMSG_ERROR, libc::NLMSG_DONE].contains(&message.kind.into()) {
                    bodies.push(message.body);
                    continue;
                }
                return match bytes_at(&message.body, 0).map_or(0, i32::from_ne_bytes) {
                    code @ ..0 => Err(io::Error::from_raw_os_error(code.saturating_neg())),
                    _ if interrupted => Err(ErrorKind::Interrupted.into()),
                    _ => Ok(bodies),
                };
            }
        }
    }

    /// Sends one request and returns the replies. A dump is retried if a concurrent change
    /// interrupts it.
    pub fn request(&mut self, kind: u16, flags: u16, body: Vec<u8>) -> io::Result<Vec<Vec<u8>>> {
        let request = [Message { kind, flags, body }];
        for _ in 1..DUMP_TRIES {
            match self.exchange(&request) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                answer => return answer,
            }
        }
        self.exchange(&request)
    }
}
