//! The proxy's channel to its supervisor.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use tokio::io::Interest;
use tokio::net::{TcpStream, UnixStream};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use crate::socket::ResettingSocket;
use agentguard_proxy_protocol::{
    ProxyMessage, ProxyQuery, ProxySetup, SupervisorAnswer, SupervisorMessage,
};
use agentguard_sys::channel::{Channel, MAX_MESSAGE};

/// The timeout for a query, which is longer than a lookup plus three connection attempts.
const TIMEOUT: Duration = Duration::from_secs(60);

type QueryReply = (SupervisorAnswer, Option<OwnedFd>);
pub type Setups = mpsc::UnboundedReceiver<(ProxySetup, Option<OwnedFd>)>;

/// A client that sends queries and reports to the supervisor.
pub struct SupervisorClient {
    /// A duplicate of the channel's descriptor, which tokio polls for readiness.
    readiness: UnixStream,
    channel: Channel,
    next_ticket: AtomicU64,
    waiting: Mutex<BTreeMap<u64, oneshot::Sender<QueryReply>>>,
}

/// Converts to an I/O result, preserving `WouldBlock` so that tokio can wait on it.
pub fn as_io<T>(result: Result<T>) -> io::Result<T> {
    result.map_err(|error| error.downcast().unwrap_or_else(io::Error::other))
}

impl SupervisorClient {
    /// Starts receiving from the supervisor. The returned stream of setup messages ends when the
    /// supervisor exits.
    pub fn start(channel: Channel) -> Result<(Arc<Self>, Setups)> {
        channel.set_nonblocking(true)?;
        let readiness = UnixStream::from_std(channel.0.try_clone()?.into())?;
        let supervisor = Arc::new(Self {
            readiness,
            channel,
            next_ticket: AtomicU64::new(0),
            waiting: Mutex::default(),
        });
        let (setups, received) = mpsc::unbounded_channel();
        let listener = supervisor.clone();
        tokio::spawn(async move {
            let mut buffer = vec![0; MAX_MESSAGE];
            while let Ok((order, mut sockets)) = listener.receive(&mut buffer).await {
                match order {
                    SupervisorMessage::Setup(setup) => drop(setups.send((setup, sockets.pop()))),
                    SupervisorMessage::Answer(ticket, answer) => {
                        let reply_tx = listener.waiting().remove(&ticket);
                        reply_tx.map(|reply_tx| reply_tx.send((answer, sockets.pop())));
                    }
                }
            }
        });
        Ok((supervisor, received))
    }

    fn waiting(&self) -> MutexGuard<'_, BTreeMap<u64, oneshot::Sender<QueryReply>>> {
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn receive(&self, buffer: &mut [u8]) -> io::Result<(SupervisorMessage, Vec<OwnedFd>)> {
        self.readiness
            .async_io(Interest::READABLE, || as_io(self.channel.receive(buffer)))
            .await
    }

    pub async fn report(&self, report: &ProxyMessage) -> Result<()> {
        let sending = self
            .readiness
            .async_io(Interest::WRITABLE, || as_io(self.channel.send(report, &[])));
        Ok(timeout(TIMEOUT, sending).await??)
    }

    /// Sends a report without blocking, for use in destructors. If the channel is full, a task
    /// sends it later.
    pub fn report_nonblocking(self: &Arc<Self>, report: ProxyMessage) {
        if self.channel.send(&report, &[]).is_err() {
            let supervisor = self.clone();
            tokio::spawn(async move { supervisor.report(&report).await });
        }
    }

    /// Makes the channel blocking. Called before the runtime shuts down, so that the final reports
    /// of dropped tasks wait for buffer space.
    pub fn set_blocking(&self) -> Result<()> {
        Ok(self.channel.set_nonblocking(false)?)
    }

    /// Sends a query and waits for the answer. An answer that allows a new connection includes its
    /// socket.
    pub async fn query(
        &self,
        question: ProxyQuery,
    ) -> Result<(SupervisorAnswer, Option<ResettingSocket>)> {
        let ticket = self.next_ticket.fetch_add(1, Ordering::Relaxed);
        let (reply_tx, reply) = oneshot::channel();
        self.waiting().insert(ticket, reply_tx);
        self.report(&ProxyMessage::Question(ticket, question))
            .await?;
        let (answer, socket) = timeout(TIMEOUT, reply).await??;
        let Some(socket) = socket.map(std::net::TcpStream::from) else {
            return Ok((answer, None));
        };
        socket.set_nonblocking(true)?;
        Ok((
            answer,
            Some(ResettingSocket::new(TcpStream::from_std(socket)?)?),
        ))
    }
}
