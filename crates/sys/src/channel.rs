//! A message channel between the service and its unprivileged child process, which can also pass
//! file descriptors.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use anyhow::{Result, ensure};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, Shutdown, SocketFlags, SocketType, recvmsg, sendmsg,
    socketpair,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The maximum message size. Large enough for a `github` secret with many repositories, and below
/// the kernel's default socket buffer size.
pub const MAX_MESSAGE: usize = 192 << 10;
const ANCILLARY_SIZE: usize = rustix::cmsg_space!(ScmRights(2));

/// One end of a `SOCK_SEQPACKET` socket pair that carries JSON messages.
///
/// When a send or a receive fails in the kernel, the error can be downcast to [`io::Error`].
pub struct Channel(pub OwnedFd);

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Channel {
    /// Creates a connected pair. Sends time out after `timeout` on the first end and after 10 ms on
    /// the second, so the two cannot deadlock.
    pub fn pair(timeout: Duration) -> Result<(Self, Self)> {
        let (first, second) = socketpair(
            AddressFamily::UNIX,
            SocketType::SEQPACKET,
            SocketFlags::CLOEXEC,
            None,
        )?;
        set_socket_timeout(&first, Timeout::Send, Some(timeout))?;
        set_socket_timeout(&second, Timeout::Send, Some(Duration::from_millis(10)))?;
        Ok((Self(first), Self(second)))
    }

    pub fn set_nonblocking(&self, nonblocking: bool) -> io::Result<()> {
        Ok(rustix::io::ioctl_fionbio(self, nonblocking)?)
    }

    /// Signals the end of the stream to the peer. Its messages can still be received.
    pub fn shut_down_sending(&self) -> io::Result<()> {
        Ok(rustix::net::shutdown(self, Shutdown::Write)?)
    }

    pub fn send(&self, message: &impl Serialize, descriptors: &[BorrowedFd]) -> Result<()> {
        let bytes = serde_json::to_vec(message)?;
        let mut space = [MaybeUninit::uninit(); ANCILLARY_SIZE];
        ensure!(bytes.len() <= MAX_MESSAGE, "a message is too long");
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        ensure!(
            descriptors.is_empty() || ancillary.push(SendAncillaryMessage::ScmRights(descriptors)),
            "too many descriptors"
        );
        sendmsg(
            self,
            &[IoSlice::new(&bytes)],
            &mut ancillary,
            SendFlags::NOSIGNAL,
        )
        .map_err(io::Error::from)?;
        Ok(())
    }

    /// Receives one message and its descriptors without blocking, so call this after `poll` reports
    /// the socket readable. Fails if the peer has closed its end.
    pub fn receive<T: DeserializeOwned>(&self, buffer: &mut [u8]) -> Result<(T, Vec<OwnedFd>)> {
        let mut space = [MaybeUninit::uninit(); ANCILLARY_SIZE];
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let length = recvmsg(self, &mut [IoSliceMut::new(buffer)], &mut ancillary, flags)
            .map_err(io::Error::from)?
            .bytes;
        ensure!(length > 0, "the other process has exited");
        let rights = |part| {
            if let RecvAncillaryMessage::ScmRights(all) = part {
                Some(all)
            } else {
                None
            }
        };
        let descriptors = ancillary.drain().filter_map(rights).flatten().collect();
        Ok((
            serde_json::from_slice(buffer.get(..length).unwrap_or_default())?,
            descriptors,
        ))
    }
}
