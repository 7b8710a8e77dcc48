//! One container's sockets, and the limits on what it can make the resolver do. Times are in milliseconds.

use std::collections::BTreeMap;
use std::io::{ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use nix::libc::in_pktinfo;
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, SockaddrIn, recvmsg, sendmsg,
};

use agentguard_dns::message::{Answer, MAX_DATAGRAM, Query, frame, framed};
use agentguard_plan::model::budget::{Budget, Rate};
use agentguard_pve::id::Vmid;

use super::messages::Request;

/// Every packet, connection and read counts, whether it makes sense or not.
const READS: Rate = Rate {
    cost: 2,
    burst: 4000,
};
/// Beyond either limit its sockets are left alone, and the kernel drops what does not fit in them.
const MAX_UNANSWERED: usize = 32;
const PAUSE: u64 = 100;
/// One more closes the oldest.
const MAX_CONNECTIONS: usize = 32;
/// For a whole query to arrive over TCP, and for its answer.
const PATIENCE: u64 = 10_000;

#[derive(Clone, Copy)]
pub enum Source {
    Udp,
    Listener,
    Connection(u64),
}

enum Route {
    Udp(SockaddrIn, in_pktinfo),
    Tcp(u64),
}

struct Connection {
    stream: TcpStream,
    input: Vec<u8>,
    /// It will send no more, but may still wait for answers.
    is_done: bool,
    deadline: u64,
}

impl Connection {
    /// Reads no further than the end of one query, so that `poll` reports the next.
    fn read(&mut self) -> Option<Vec<u8>> {
        let mut buffer = [0; MAX_DATAGRAM];
        loop {
            if let Some(query) = framed(&self.input).map(Vec::from) {
                self.input.clear();
                return Some(query);
            }
            let whole = self
                .input
                .first_chunk()
                .map_or(0, |length| u16::from_be_bytes(*length).into())
                + 2;
            match buffer
                .get_mut(..whole - self.input.len())
                .map(|room| self.stream.read(room))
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

pub struct Client {
    vmid: Vmid,
    udp: UdpSocket,
    listener: TcpListener,
    connections: BTreeMap<u64, Connection>,
    /// By ticket, each with its deadline.
    unanswered: BTreeMap<u64, (Query, Route, u64)>,
    budget: Budget,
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
            unanswered: BTreeMap::new(),
            budget: Budget::default(),
            paused_until: 0,
            // So that an answer from before the container restarted matches no new ticket.
            serial: now << 16,
        }
    }

    /// Drops what is overdue, and returns when to look again.
    pub fn tidy(&mut self, now: u64) -> Option<u64> {
        self.unanswered.retain(|_, (.., deadline)| *deadline > now);
        let is_owed = |id: &u64| {
            self.unanswered
                .values()
                .any(|(_, route, _)| matches!(route, Route::Tcp(own) if own == id))
        };
        self.connections.retain(|id, connection| {
            connection.deadline > now && (!connection.is_done || is_owed(id))
        });
        let deadlines = self.unanswered.values().map(|(.., deadline)| *deadline);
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
        now >= self.paused_until && self.unanswered.len() < MAX_UNANSWERED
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

    fn datagram(&self) -> Option<(Vec<u8>, Route)> {
        let mut buffer = [0; MAX_DATAGRAM];
        let mut space = nix::cmsg_space!(in_pktinfo);
        let mut parts = [IoSliceMut::new(&mut buffer)];
        let message = recvmsg::<SockaddrIn>(
            self.udp.as_raw_fd(),
            &mut parts,
            Some(&mut space),
            MsgFlags::empty(),
        )
        .ok()?;
        let arrival = message.cmsgs().ok()?.find_map(|part| match part {
            ControlMessageOwned::Ipv4PacketInfo(arrival) => Some(in_pktinfo {
                ipi_ifindex: 0,
                ..arrival
            }),
            _ => None,
        })?;
        let length = message.bytes;
        let route = Route::Udp(message.address?, arrival);
        Some((buffer.get(..length)?.into(), route))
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
            Connection {
                stream,
                input: Vec::new(),
                is_done: false,
                deadline: now + PATIENCE,
            },
        );
        Some(())
    }

    /// Anything that is not a query is dropped silently.
    pub fn read(&mut self, source: Source, now: u64) -> Option<Request> {
        if !self.is_reading(now) {
            return None;
        }
        if !self.budget.spend(READS, now) {
            self.paused_until = now + PAUSE;
            return Some(Request::Throttled(self.vmid));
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
                connection.deadline = now + PATIENCE;
                (query, Route::Tcp(id))
            }
        };
        let query = Query::parse(&bytes)?;
        let question = query.question();
        self.unanswered
            .insert(self.serial, (query, route, now + PATIENCE));
        match question {
            Some(question) => Some(Request::Ask {
                vmid: self.vmid,
                ticket: self.serial,
                question,
            }),
            None => {
                self.reply(self.serial, &Answer::EMPTY);
                None
            }
        }
    }

    /// It never waits: a client that does not read loses its connection.
    pub fn reply(&mut self, ticket: u64, answer: &Answer) -> Option<()> {
        let (query, route, _) = self.unanswered.remove(&ticket)?;
        let reply = query.reply(answer, matches!(route, Route::Udp(..)))?;
        match route {
            Route::Udp(peer, arrival) => {
                let from = [ControlMessage::Ipv4PacketInfo(&arrival)];
                sendmsg(
                    self.udp.as_raw_fd(),
                    &[IoSlice::new(&reply)],
                    &from,
                    MsgFlags::empty(),
                    Some(&peer),
                )
                .ok()?;
            }
            Route::Tcp(id) => {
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
