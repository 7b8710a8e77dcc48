//! Sends raw Ethernet frames.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::ifaddrs::getifaddrs;
use nix::sys::socket::{AddressFamily, LinkAddr, MsgFlags, SockFlag, SockType, sendto, socket};

/// A non-blocking packet socket that sends on one interface and receives nothing.
pub struct PacketSocket {
    fd: OwnedFd,
    address: LinkAddr,
}

impl PacketSocket {
    /// Opens a socket in the calling thread's network namespace. Returns `None` if no interface
    /// there has this index.
    pub fn open(interface: u32) -> io::Result<Option<Self>> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let fd = socket(AddressFamily::Packet, SockType::Raw, flags, None)?;
        let address = getifaddrs()?
            .filter_map(|entry| entry.address?.as_link_addr().copied())
            .find(|address| u32::try_from(address.ifindex()) == Ok(interface));
        Ok(address.map(|address| Self { fd, address }))
    }

    /// Sends a frame, which must include its Ethernet header.
    pub fn send(&self, frame: &[u8]) -> io::Result<()> {
        sendto(self.fd.as_raw_fd(), frame, &self.address, MsgFlags::empty())?;
        Ok(())
    }
}
