//! Messages between the service and its unprivileged child, with descriptors beside them.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use anyhow::{Result, ensure};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType, recvmsg, sendmsg, socketpair,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// It fits a `github` secret with many repositories, and stays below the kernel's default socket buffer.
pub const MAX_MESSAGE: usize = 192 << 10;
const SPACE: usize = rustix::cmsg_space!(ScmRights(2));

pub struct Channel(pub OwnedFd);

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Channel {
    /// Sending waits this long at most on the first, and hardly at all on the second, so they cannot deadlock.
    pub fn pair(patience: Duration) -> Result<(Self, Self)> {
        let (first, second) = socketpair(
            AddressFamily::UNIX,
            SocketType::SEQPACKET,
            SocketFlags::CLOEXEC,
            None,
        )?;
        set_socket_timeout(&first, Timeout::Send, Some(patience))?;
        set_socket_timeout(&second, Timeout::Send, Some(Duration::from_millis(10)))?;
        Ok((Self(first), Self(second)))
    }

    pub fn send(&self, message: &impl Serialize, descriptors: &[BorrowedFd]) -> Result<()> {
        let bytes = serde_json::to_vec(message)?;
        let mut space = [MaybeUninit::uninit(); SPACE];
        ensure!(bytes.len() <= MAX_MESSAGE, "a message is too long");
        let mut beside = SendAncillaryBuffer::new(&mut space);
        ensure!(
            descriptors.is_empty() || beside.push(SendAncillaryMessage::ScmRights(descriptors)),
            "too many descriptors"
        );
        Ok(sendmsg(
            self,
            &[IoSlice::new(&bytes)],
            &mut beside,
            SendFlags::NOSIGNAL,
        )
        .map(drop)?)
    }

    /// Call it once `poll` says so. It fails when the other end has gone.
    pub fn receive<T: DeserializeOwned>(&self, buffer: &mut [u8]) -> Result<(T, Vec<OwnedFd>)> {
        let mut space = [MaybeUninit::uninit(); SPACE];
        let mut beside = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let length = recvmsg(self, &mut [IoSliceMut::new(buffer)], &mut beside, flags)?.bytes;
        ensure!(length > 0, "the other process has exited");
        let rights = |part| {
            if let RecvAncillaryMessage::ScmRights(all) = part {
                Some(all)
            } else {
                None
            }
        };
        let descriptors = beside.drain().filter_map(rights).flatten().collect();
        Ok((
            serde_json::from_slice(buffer.get(..length).unwrap_or_default())?,
            descriptors,
        ))
    }
}
