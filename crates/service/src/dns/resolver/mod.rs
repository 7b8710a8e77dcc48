//! The resolver process, which is the only code that parses guests' DNS packets. It has no
//! privileges, network access or files, and does not know the policy. It converts each query to a
//! name and a type, and the service's answer to a reply.

mod client;
mod messages;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Result, bail};

use agentguard_guard::state::Location;
use agentguard_pve::id::Vmid;
use agentguard_sys::channel::{Channel, MAX_MESSAGE};
use agentguard_sys::poll::{PollFlags, ready};
use agentguard_sys::{clock, sandbox};

use client::Client;
pub use messages::{ResolverCommand, ResolverRequest};

/// Runs the resolver until the service exits. Each round reads at most one packet per socket, so
/// that no guest can starve another.
pub fn run() -> Result<Infallible> {
    let channel = Channel(std::io::stdin().as_fd().try_clone_to_owned()?);
    sandbox::enter(&Location::EmptyDir.create_dir()?)?;
    let mut guests: BTreeMap<Vmid, Client> = BTreeMap::new();
    let mut buffer = vec![0; MAX_MESSAGE];
    loop {
        let now = clock::uptime_ms();
        let wake = guests
            .values_mut()
            .filter_map(|guest| guest.expire(now))
            .min();
        let mut sources = Vec::new();
        let mut all = Vec::new();
        for (&vmid, guest) in &guests {
            for (source, fd) in guest.sockets(now) {
                sources.push((vmid, source));
                all.push((fd, PollFlags::POLLIN));
            }
        }
        all.push((channel.as_fd(), PollFlags::POLLIN));
        let timeout = wake.map_or(Duration::MAX, |wake| {
            Duration::from_millis(wake.saturating_sub(now))
        });
        let ready = ready(&all, timeout)?;

        let now = clock::uptime_ms();
        for ((vmid, source), _) in sources.into_iter().zip(&ready).filter(|(_, ready)| **ready) {
            if let Some(request) = guests
                .get_mut(&vmid)
                .and_then(|guest| guest.read(source, now))
            {
                // If the service is overloaded, the query is dropped and the guest retries.
                let _ = channel.send(&request, &[]);
            }
        }
        if ready.last() == Some(&true) {
            match channel.receive(&mut buffer)? {
                (ResolverCommand::Serve(vmid), sockets) => {
                    let Ok([udp, tcp]) = <[_; 2]>::try_from(sockets) else {
                        bail!("the resolver cannot open more sockets")
                    };
                    guests.insert(vmid, Client::new(vmid, udp.into(), tcp.into(), now));
                }
                (ResolverCommand::Leave(vmid), _) => drop(guests.remove(&vmid)),
                (
                    ResolverCommand::Reply {
                        vmid,
                        ticket,
                        answer,
                    },
                    _,
                ) => {
                    guests
                        .get_mut(&vmid)
                        .and_then(|guest| guest.reply(ticket, &answer));
                }
            }
        }
    }
}
