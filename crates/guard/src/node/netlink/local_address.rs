//! Keeps track of one IPv4 address of a container, at which its nested containers can reach
//! agentguard's sockets. The guest chooses its addresses, so the result must never grant access.

use std::convert::Infallible;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Result, ensure};

use agentguard_sys::netlink::route::RouteSocket;
use agentguard_sys::netlink::{NetlinkSocket, Subscription};
use agentguard_sys::poll::{PollFlags, ready};
use agentguard_sys::run;

/// The minimum interval between updates, which limits the load that a guest can cause.
const MIN_INTERVAL: Duration = Duration::from_millis(100);
/// The maximum number of events that are read for one update.
const MAX_EVENTS: usize = 1024;

/// A thread that watches the addresses of a network namespace until this value is dropped.
pub(super) struct LocalAddressWatcher {
    _stop: UnixStream,
}

struct AddressTracker<F> {
    events: NetlinkSocket,
    routes: RouteSocket,
    current: Option<Ipv4Addr>,
    on_change: F,
}

impl<F: FnMut(Ipv4Addr) -> Result<()>> AddressTracker<F> {
    /// Selects another address if the current one has been removed.
    fn update(&mut self) -> Result<()> {
        let entries = self.routes.addresses()?;
        let usable: Vec<_> = entries
            .iter()
            .filter_map(|entry| match entry.address {
                IpAddr::V4(address) if !address.is_loopback() => Some(address),
                _ => None,
            })
            .collect();
        if let Some(&first) = usable.first()
            && self.current.is_none_or(|old| !usable.contains(&old))
        {
            (self.on_change)(first)?;
            self.current = Some(first);
        }
        Ok(())
    }

    /// Updates the address after each change until `stop` is closed, and retries a failed update.
    fn run(mut self, stop: &UnixStream) -> Result<Infallible> {
        let stopped = (stop.as_fd(), PollFlags::POLLIN);
        let mut timeout = Duration::MAX;
        loop {
            ready(
                &[stopped, (self.events.as_fd(), PollFlags::POLLIN)],
                timeout,
            )?;
            for _ in 0..MAX_EVENTS {
                if self.events.try_receive().is_err() {
                    break;
                }
            }
            timeout = self.update().map_or(MIN_INTERVAL, |()| Duration::MAX);
            ensure!(ready(&[stopped], MIN_INTERVAL)? == [false], "stopped");
        }
    }
}

impl LocalAddressWatcher {
    /// Watches the calling thread's network namespace. If the namespace already has an address,
    /// `on_change` is called before this function returns.
    pub(super) fn start(
        on_change: impl FnMut(Ipv4Addr) -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        let mut tracker = AddressTracker {
            events: NetlinkSocket::subscribe(Subscription::Ipv4Addresses)?,
            routes: RouteSocket::open()?,
            current: None,
            on_change,
        };
        tracker.update()?;
        let (_stop, stopped) = UnixStream::pair()?;
        run::background(move || tracker.run(&stopped))?;
        Ok(Self { _stop })
    }
}
