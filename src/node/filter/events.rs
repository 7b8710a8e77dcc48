//! What the kernel tells of changes: to the rules, to veths, to the node's addresses, and to our records.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use nix::sys::socket::{MsgFlags, SockProtocol, setsockopt, sockopt};

use super::records::{self, RUN};
use crate::node::netlink::nftables::{Touched, touched};
use crate::node::netlink::route::parse_link;
use crate::node::netlink::{Message, Socket};
use crate::pve::id::Vmid;
use crate::sys::files::private_dir;

/// So that a node that never stops changing its rules cannot keep us reading.
const MAX_READS: usize = 512;

/// For each descriptor, whether it is ready. All false once the limit has passed.
pub fn ready(wanted: &[(BorrowedFd, PollFlags)], limit: Duration) -> Result<Vec<bool>> {
    let mut all = Vec::from_iter(wanted.iter().map(|&(fd, flags)| PollFd::new(fd, flags)));
    match poll(&mut all, PollTimeout::try_from(limit).unwrap_or(PollTimeout::MAX)) {
        Ok(_) | Err(Errno::EINTR) => Ok(all.iter().map(|fd| fd.any().unwrap_or(true)).collect()),
        Err(error) => Err(error).context("cannot wait for events"),
    }
}

/// Tells whose record was written or removed.
pub struct Records(Inotify);

impl AsFd for Records {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Records {
    pub fn watch() -> Result<Self> {
        let inotify =
            Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK).context("cannot use inotify")?;
        inotify.add_watch(&private_dir(RUN)?, AddWatchFlags::IN_MOVED_TO | AddWatchFlags::IN_DELETE)?;
        Ok(Self(inotify))
    }

    /// Fails if the directory itself was removed, since nothing more would be heard.
    pub fn changed(&self) -> Result<BTreeSet<Vmid>> {
        let mut vmids = BTreeSet::new();
        for event in std::iter::from_fn(|| self.0.read_events().ok()).take(MAX_READS).flatten() {
            anyhow::ensure!(!event.mask.contains(AddWatchFlags::IN_IGNORED), "{RUN} was removed");
            match event.name {
                Some(name) => vmids.extend(records::record_of(&name)),
                None => vmids.extend(records::recorded()),
            }
        }
        Ok(vmids)
    }
}

#[derive(Debug, Default)]
pub struct Changes {
    /// Containers whose own rules were touched.
    pub rules: BTreeSet<Vmid>,
    pub shared_rules: bool,
    pub veths: BTreeSet<Vmid>,
    pub records: BTreeSet<Vmid>,
    /// The node's addresses or routes.
    pub surroundings: bool,
    /// There were too many to tell, so anything may have happened.
    pub lost: bool,
}

pub struct Events {
    rules: Socket,
    network: Socket,
    records: Records,
    /// By interface index: its master, and whether it is up.
    veths: BTreeMap<u32, (Option<u32>, bool)>,
}

/// Passes on what is waiting. False if the kernel had to drop some.
fn drain(socket: &mut Socket, mut note: impl FnMut(&Message)) -> bool {
    let mut is_whole = true;
    for _ in 0..MAX_READS {
        match socket.receive(MsgFlags::MSG_DONTWAIT) {
            Ok(messages) => messages.iter().for_each(|(_, message)| note(message)),
            Err(Errno::EAGAIN) => break,
            Err(_) => is_whole = false,
        }
    }
    is_whole
}

impl Events {
    pub fn subscribe() -> Result<Self> {
        let groups = (libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV4_ROUTE) as u32;
        let rules = Socket::open(SockProtocol::NetlinkNetFilter, 1 << (libc::NFNLGRP_NFTABLES - 1));
        let rules = rules.context("cannot listen to nftables")?;
        let network =
            Socket::open(SockProtocol::NetlinkRoute, groups).context("cannot listen to the network")?;
        for socket in [&rules, &network] {
            let _ = setsockopt(socket, sockopt::RcvBufForce, &(1 << 20));
        }
        Ok(Self { rules, network, records: Records::watch()?, veths: BTreeMap::new() })
    }

    pub fn wait(&mut self, limit: Duration) -> Result<Changes> {
        let all = [self.rules.as_fd(), self.network.as_fd(), self.records.as_fd()];
        ready(&all.map(|fd| (fd, PollFlags::POLLIN)), limit)?;
        let mut changes = Changes { records: self.records.changed()?, ..Changes::default() };
        changes.lost |= !drain(&mut self.rules, |event| match touched(event) {
            Some(Touched::Container(vmid)) => drop(changes.rules.insert(vmid)),
            Some(Touched::Shared) => changes.shared_rules = true,
            None => {}
        });
        changes.lost |= !drain(&mut self.network, |event| match event.kind {
            libc::RTM_NEWLINK | libc::RTM_DELLINK => {
                // A bridge tells of its ports too, under its own family.
                let link = parse_link(&event.body).filter(|_| event.body.first() == Some(&0));
                let Some((vmid, link)) = link.and_then(|link| Some((Vmid::of_veth(&link.name)?, link)))
                else {
                    return;
                };
                // A guest can switch its carrier as often as it likes, and that changes none of these.
                let state = Some((link.master, link.up)).filter(|_| event.kind == libc::RTM_NEWLINK);
                let before = match state {
                    Some(state) => self.veths.insert(link.index, state),
                    None => self.veths.remove(&link.index),
                };
                changes.veths.extend((state.is_none() || state != before).then_some(vmid));
            }
            _ => changes.surroundings = true,
        });
        if changes.lost {
            self.veths.clear();
        }
        Ok(changes)
    }
}
