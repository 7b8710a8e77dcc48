//! Blocks all guarded traffic after a flush, until the rules are reloaded.
//!
//! This protects nodes that cannot run the interlock. To react quickly, it takes no lock, runs no
//! program and reads no plan.

use std::convert::Infallible;
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::Result;

use agentguard_guard::node::filter::{events, inspect, records};
use agentguard_guard::node::netlink::nftables::Nftables;
use agentguard_guard::node::netlink::shutter::Shutter;
use agentguard_sys::poll::{PollFlags, ready};

use crate::rate_limited_log::RateLimitedLog;

fn close_if_unhooked(shutter: &mut Shutter, nftables: &mut Nftables) -> Result<()> {
    let seen = shutter.generation()?;
    if inspect::is_hooked(nftables)? || shutter.is_closed()? {
        return Ok(());
    }
    let guarded: Vec<_> = records::recorded().into_iter().collect();
    if guarded.is_empty() {
        Ok(())
    } else {
        shutter.close(seen, &guarded)
    }
}

pub fn run() -> Result<Infallible> {
    let mut changes = events::subscribe_to_rules()?;
    let mut shutter = Shutter::open()?;
    let mut nftables = Nftables::open()?;
    let mut error_log = RateLimitedLog::default();
    loop {
        ready(&[(changes.as_fd(), PollFlags::POLLIN)], Duration::MAX)?;
        // Check before draining the events, because a flush generates thousands, and again
        // afterwards for changes made in between.
        let first = close_if_unhooked(&mut shutter, &mut nftables);
        events::drain(&mut changes, |_| ());
        let second = close_if_unhooked(&mut shutter, &mut nftables);
        error_log.log_err(
            "block guarded traffic until the rules are restored",
            first.and(second),
        );
    }
}
