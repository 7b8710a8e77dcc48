//! One container's DNS sockets, and the limits on the load that it can put on the resolver. Times
//! are in milliseconds.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};

use agentguard_dns::message::{DnsAnswer, MAX_DATAGRAM, Query, first_tcp_message, frame};
use agentguard_plan::model::token_bucket::{Rate, TokenBucket};
use agentguard_pve::id::Vmid;
use agentguard_sys::datagram::{self, ReturnPath};

use super::messages::ResolverRequest;

/// The rate limit for reads. Every packet, connection and read counts, whether or not it is valid.
const READ_RATE: Rate = Rate {
    cost: 2,
    burst: 4000,
};
/// The maximum number of pending queries. Above this or the read limit, the container's sockets are
/// not read, and the kernel drops what overflows their buffers.
const MAX_PENDING: usize = 32;
/// How long the container's sockets are not read after it exceeds [`READ_RATE`].
const PAUSE: u64 = 100;
/// The maximum number of TCP connections. Accepting another closes the oldest.
const MAX_CONNECTIONS: usize = 32;
/// The time allowed for a complete query to arrive over TCP, and for a query to be answered.
const TIMEOUT_MS: u64 = 10_000;

/// A socket that is ready to be read.
#[derive(Clone, Copy)]
pub enum Source {
    Udp,
    Listener,
    Connection(u64),
}

enum ReplyRoute {
    Udp(ReturnPath),
    Tcp(u64),
}

struct TcpConnection {
    stream: TcpStream,
    input: Vec<u8>,
    /// Whether the client has finished sending. It may still be waiting for answers.
    is_done: bool,
    deadline: u64,
}

impl TcpConnection {
    /// Reads one query. Never reads past its end, so that `poll` reports the next one.
    fn read(&mut self) -> Option<Vec<u8>> {
        let mut buffer = [0; MAX_DATAGRAM];
        loop {
            if let Some(query) = first_tcp_message(&self.input).map(Vec::from) {
                self.input.clear();
                return Some(query);
            }
            let frame_length = self
                .input
                .first_chunk()
                .map_or(0, |length| u16::from_be_bytes(*length).into())
                + 2;
            match buffer
                .get_mut(..frame_length - self.input.len())
                .map(|unfilled| self.stream.read(unfilled))
            {
                Some(Ok(length @ 1..)) => self.input.extend(buffer.iter().take(length)),
                Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => return None,
                _ => {
                    self.is_done = true;
                    return None;
                }
            }
        }
    }
}

/// The resolver's state for one container.
pub struct Client {
    vmid: Vmid,
    udp: UdpSocket,
    listener: TcpListener,
    connections: BTreeMap<u64, TcpConnection>,
    /// The pending queries, each with its deadline. The key is the ticket, a serial number that the
    /// service returns with its answer.
    pending: BTreeMap<u64, (Query, ReplyRoute, u64)>,
    budget: TokenBucket,
    paused_until: u64,
    serial: u64,
}

impl Client {
    pub fn new(vmid: Vmid, udp: UdpSocket, listener: TcpListener, now: u64) -> Self {
        Self {
            vmid,
            udp,
            listener,
            connections: BTreeMap::new(),
            pending: BTreeMap::new(),
            budget: TokenBucket::default(),
            paused_until: 0,
            // Start from the current time, so that an answer from before a container restart cannot
            // match a new ticket.
            serial: now << 16,
        }
    }

    /// Drops expired queries and connections, and returns the time of the next deadline.
    pub fn expire(&mut self, now: u64) -> Option<u64> {
        self.pending.retain(|_, (.., deadline)| *deadline > now);
        let has_pending_query = |id: &u64| {
            self.pending.values().any(
                |(_, route, _)| matches!(route, ReplyRoute::Tcp(connection_id) if connection_id == id),
            )
        };
        self.connections.retain(|id, connection| {
            connection.deadline > now && (!connection.is_done || has_pending_query(id))
        });
        let deadlines = self.pending.values().map(|(.., deadline)| *deadline);
        let deadlines = deadlines.chain(
            self.connections
                .values()
                .map(|connection| connection.deadline),
        );
        deadlines
            .chain(Some(self.paused_until).filter(|until| *until > now))
            .min()
    }

    fn is_reading(&self, now: u64) -> bool {
        now >= self.paused_until && self.pending.len() < MAX_PENDING
    }

    pub fn sockets(&self, now: u64) -> Vec<(Source, BorrowedFd<'_>)> {
        if !self.is_reading(now) {
            return Vec::new();
        }
        let mut sockets = vec![
            (Source::Udp, self.udp.as_fd()),
            (Source::Listener, self.listener.as_fd()),
        ];
        for (&id, connection) in &self.connections {
            if !connection.is_done {
                sockets.push((Source::Connection(id), connection.stream.as_fd()));
            }
        }
        sockets
    }

    fn datagram(&self) -> Option<(Vec<u8>, ReplyRoute)> {
        let mut buffer = [0; MAX_DATAGRAM];
        let (length, path) = datagram::receive(&self.udp, &mut buffer).ok()?;
        Some((buffer.get(..length)?.into(), ReplyRoute::Udp(path)))
    }

    fn accept(&mut self, now: u64) -> Option<()> {
        let (stream, _) = self.listener.accept().ok()?;
        stream
            .set_nonblocking(true)
            .and_then(|()| stream.set_nodelay(true))
            .ok()?;
        if self.connections.len() >= MAX_CONNECTIONS {
            self.connections.pop_first();
        }
        self.connections.insert(
            self.serial,
            TcpConnection {
                stream,
                input: Vec::new(),
                is_done: false,
                deadline: now + TIMEOUT_MS,
            },
        );
        Some(())
    }

    /// Reads from `source` and returns the request to pass to the service, if any. Input that is
    /// not a DNS query is dropped silently.
    pub fn read(&mut self, source: Source, now: u64) -> Option<ResolverRequest> {
        if !self.is_reading(now) {
            return None;
        }
        if !self.budget.try_take(READ_RATE, now) {
            self.paused_until = now + PAUSE;
            return Some(ResolverRequest::Throttled(self.vmid));
        }
        self.serial += 1;
        let (bytes, route) = match source {
            Source::Udp => self.datagram()?,
            Source::Listener => {
                self.accept(now);
                return None;
            }
            Source::Connection(id) => {
                let connection = self.connections.get_mut(&id)?;
                let query = connection.read()?;
                connection.deadline = now + TIMEOUT_MS;
                (query, ReplyRoute::Tcp(id))
            }
        };
        let query = Query::parse(&bytes)?;
        let question = query.question();
        self.pending
            .insert(self.serial, (query, route, now + TIMEOUT_MS));
        match question {
            Some(question) => Some(ResolverRequest::Ask {
                vmid: self.vmid,
                ticket: self.serial,
                question,
            }),
            None => {
                self.reply(self.serial, &DnsAnswer::EMPTY);
                None
            }
        }
    }

    /// Sends the answer to a pending query. Never blocks: a TCP client that does not read is
    /// disconnected.
    pub fn reply(&mut self, ticket: u64, answer: &DnsAnswer) -> Option<()> {
        let (query, route, _) = self.pending.remove(&ticket)?;
        let reply = query.reply(answer, matches!(route, ReplyRoute::Udp(..)))?;
        match route {
            ReplyRoute::Udp(path) => datagram::reply(&self.udp, &path, &reply).ok()?,
            ReplyRoute::Tcp(id) => {
                if self
                    .connections
                    .get_mut(&id)?
                    .stream
                    .write_all(&frame(&reply))
                    .is_err()
                {
                    self.connections.remove(&id);
                }
            }
        }
        Some(())
    }
}
