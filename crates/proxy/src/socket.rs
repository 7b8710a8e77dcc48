//! TCP sockets that end with a reset unless they are shut down cleanly.
//!
//! A peer must never mistake a broken connection for a complete one. Each socket therefore has a
//! zero `SO_LINGER` until its shutdown, so the kernel sends a reset on every other path: an error,
//! a revocation, or the death of this process.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use agentguard_sys::net;

const KEEPALIVE_IDLE: Duration = Duration::from_secs(60);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(15);

type OnDrop = Box<dyn FnOnce(&ResettingSocket) + Send + Sync>;

pub struct ResettingSocket {
    stream: TcpStream,
    /// Records a failure, because the kernel reports a reset only once, and an end of file after
    /// that.
    has_failed: bool,
    /// Bytes that were already read, and that the next read returns again.
    pub unread: Bytes,
    pub on_drop: Option<OnDrop>,
    pub bytes_read: u64,
    pub bytes_written: u64,
}

impl ResettingSocket {
    pub fn new(stream: TcpStream) -> io::Result<Self> {
        net::reset_on_close(&stream)?;
        stream.set_nodelay(true)?;
        // A peer that has vanished frees its connection slot after a few minutes.
        net::enable_keepalive(&stream, KEEPALIVE_IDLE, KEEPALIVE_INTERVAL)?;
        Ok(Self {
            stream,
            has_failed: false,
            unread: Bytes::new(),
            on_drop: None,
            bytes_read: 0,
            bytes_written: 0,
        })
    }

    /// Returns a second descriptor, which keeps the connection open after the socket is dropped.
    pub fn duplicate(&self) -> io::Result<OwnedFd> {
        self.stream.as_fd().try_clone_to_owned()
    }

    pub fn peer(&self) -> Option<std::net::IpAddr> {
        self.stream.peer_addr().ok().map(|peer| peer.ip())
    }

    /// Waits until the peer sends data or closes its side, without consuming anything.
    pub async fn await_input(&self) -> io::Result<()> {
        self.stream.peek(&mut [0]).await.map(drop)
    }

    fn poll_io<T>(
        &mut self,
        operation: impl FnOnce(Pin<&mut TcpStream>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let result = ready!(operation(Pin::new(&mut self.stream)));
        self.has_failed |= result.is_err();
        Poll::Ready(result)
    }

    fn check_not_failed(&self) -> io::Result<()> {
        if self.has_failed {
            Err(io::ErrorKind::ConnectionReset.into())
        } else {
            Ok(())
        }
    }
}

impl Drop for ResettingSocket {
    fn drop(&mut self) {
        if let Some(on_drop) = self.on_drop.take() {
            on_drop(self);
        }
    }
}

impl AsyncRead for ResettingSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        if !self.unread.is_empty() {
            let length = self.unread.len().min(buffer.remaining());
            buffer.put_slice(&self.unread.split_to(length));
            return Poll::Ready(Ok(()));
        }
        let before = buffer.filled().len();
        ready!(self.poll_io(|stream| stream.poll_read(context, buffer)))?;
        let length = buffer.filled().len() - before;
        self.bytes_read += length as u64;
        Poll::Ready(if length == 0 {
            self.check_not_failed()
        } else {
            Ok(())
        })
    }
}

impl AsyncWrite for ResettingSocket {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[io::IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        parts: &[io::IoSlice],
    ) -> Poll<io::Result<usize>> {
        let length = ready!(self.poll_io(|stream| stream.poll_write_vectored(context, parts)))?;
        self.bytes_written += length as u64;
        Poll::Ready(Ok(length))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.poll_io(|stream| stream.poll_flush(context))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.check_not_failed()?;
        net::close_gracefully(&self.stream)?;
        self.poll_io(|stream| stream.poll_shutdown(context))
    }
}
