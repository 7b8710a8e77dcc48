//! Kernel notifications about changes to the rules, veths, the node's addresses, and agentguard's
//! records.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::libc;
use nix::poll::PollFlags;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use nix::sys::socket::{MsgFlags, SockProtocol, setsockopt, sockopt};

use agentguard_pve::id::Vmid;
use agentguard_sys::netlink::{Message, NetlinkSocket};
use agentguard_sys::poll::ready;

use super::records;
use crate::node::netlink::nftables::{ChangeScope, change_scope};
use crate::node::netlink::route::parse_link;
use crate::state::{Location, Lock};

/// Limits the reads per call, so that continuous rule changes on the node cannot cause an endless
/// loop.
const MAX_READS: usize = 512;

/// Watches for container records that are written, damaged or removed.
pub struct RecordWatcher(Inotify);

impl AsFd for RecordWatcher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl RecordWatcher {
    pub fn watch() -> Result<Self> {
        let inotify = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK)
            .context("cannot use inotify")?;
        let changes = AddWatchFlags::IN_MOVED_TO
            | AddWatchFlags::IN_MOVED_FROM
            | AddWatchFlags::IN_MODIFY
            | AddWatchFlags::IN_DELETE
            | AddWatchFlags::IN_MOVE_SELF;
        inotify.add_watch(&Location::RuntimeDir.create_dir()?, changes)?;
        Ok(Self(inotify))
    }

    /// Returns the containers whose records have changed. Fails if the directory was removed,
    /// because no further events would arrive.
    pub fn changed(&self) -> Result<BTreeSet<Vmid>> {
        let mut vmids = BTreeSet::new();
        for event in std::iter::from_fn(|| self.0.read_events().ok())
            .take(MAX_READS)
            .flatten()
        {
            // The service holds its lock file open, which keeps the kernel from reporting the
            // directory's removal. Watch for that file's removal too.
            let is_gone = event
                .mask
                .intersects(AddWatchFlags::IN_IGNORED | AddWatchFlags::IN_MOVE_SELF)
                || event.name.as_deref() == Lock::Service.path().file_name();
            anyhow::ensure!(!is_gone, "{} was removed or emptied", Location::RuntimeDir);
            match event.name {
                Some(name) => vmids.extend(Location::vmid_of_record(&name)),
                None => vmids.extend(records::recorded()),
            }
        }
        Ok(vmids)
    }
}

/// The changes that one call to [`EventSource::wait`] has collected.
#[derive(Debug, Default)]
pub struct NodeChanges {
    /// The containers whose own rules were modified.
    pub rules: BTreeSet<Vmid>,
    pub shared_rules: bool,
    pub veths: BTreeSet<Vmid>,
    pub records: BTreeSet<Vmid>,
    /// Whether the node's addresses or routes changed.
    pub node_network: bool,
    /// Whether the kernel dropped events, in which case anything may have changed.
    pub lost: bool,
}

/// Subscriptions to rule, network and record changes.
pub struct EventSource {
    rules: NetlinkSocket,
    network: NetlinkSocket,
    records: RecordWatcher,
    /// The last known master, up state and device group of each veth, by interface index.
    veths: BTreeMap<u32, (Option<u32>, bool, u32)>,
}

/// Passes each pending message to `handle`. Returns false if the kernel dropped messages.
pub fn drain(socket: &mut NetlinkSocket, mut handle: impl FnMut(&Message)) -> bool {
    let mut is_complete = true;
    for _ in 0..MAX_READS {
        match socket.receive(MsgFlags::MSG_DONTWAIT) {
            Ok(messages) => messages.iter().for_each(|(_, message)| handle(message)),
            Err(Errno::EAGAIN) => break,
            Err(_) => is_complete = false,
        }
    }
    is_complete
}

/// Opens a socket that receives every change to any nftables table.
pub fn subscribe_to_rules() -> Result<NetlinkSocket> {
    NetlinkSocket::open(
        SockProtocol::NetlinkNetFilter,
        1 << (libc::NFNLGRP_NFTABLES - 1),
    )
    .context("cannot subscribe to nftables events")
}

/// Reports changes to the node's network interfaces.
pub struct LinkEvents(NetlinkSocket);

impl AsFd for LinkEvents {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl LinkEvents {
    pub fn subscribe() -> Result<Self> {
        let socket = NetlinkSocket::open(SockProtocol::NetlinkRoute, libc::RTMGRP_LINK as u32);
        socket
            .map(Self)
            .context("cannot subscribe to network events")
    }

    /// Reads the pending events, and returns true if one of them may have concerned a veth of this container.
    pub fn affects(&mut self, vmid: Vmid) -> bool {
        let mut is_concerned = false;
        let is_complete = drain(&mut self.0, |event| {
            is_concerned |=
                parse_link(&event.body).is_some_and(|link| Vmid::of_veth(&link.name) == Some(vmid));
        });
        is_concerned || !is_complete
    }
}

impl EventSource {
    pub fn subscribe() -> Result<Self> {
        let groups =
            (libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV4_ROUTE) as u32;
        let rules = subscribe_to_rules()?;
        let network = NetlinkSocket::open(SockProtocol::NetlinkRoute, groups)
            .context("cannot subscribe to network events")?;
        for socket in [&rules, &network] {
            let _ = setsockopt(socket, sockopt::RcvBufForce, &(1 << 20));
        }
        Ok(Self {
            rules,
            network,
            records: RecordWatcher::watch()?,
            veths: BTreeMap::new(),
        })
    }

    pub fn wait(&mut self, limit: Duration) -> Result<NodeChanges> {
        let all = [
            self.rules.as_fd(),
            self.network.as_fd(),
            self.records.as_fd(),
        ];
        ready(&all.map(|fd| (fd, PollFlags::POLLIN)), limit)?;
        let mut changes = NodeChanges {
            records: self.records.changed()?,
            ..NodeChanges::default()
        };
        changes.lost |= !drain(&mut self.rules, |event| match change_scope(event) {
            Some(ChangeScope::Container(vmid)) => {
                changes.rules.insert(vmid);
            }
            Some(ChangeScope::Shared) => changes.shared_rules = true,
            None => {}
        });
        changes.lost |= !drain(&mut self.network, |event| match event.kind {
            libc::RTM_NEWLINK | libc::RTM_DELLINK => {
                // Skip the notifications that a bridge sends about its ports, which use another
                // address family.
                if event.body.first() != Some(&0) {
                    return;
                }
                let Some(link) = parse_link(&event.body) else {
                    return;
                };
                let Some(vmid) = Vmid::of_veth(&link.name) else {
                    return;
                };
                // Ignore the carrier state, which a guest can toggle at will.
                let state = (link.master, link.up, link.group);
                if event.kind == libc::RTM_DELLINK {
                    self.veths.remove(&link.index);
                    changes.veths.insert(vmid);
                } else if self.veths.insert(link.index, state) != Some(state) {
                    changes.veths.insert(vmid);
                }
            }
            _ => changes.node_network = true,
        });
        if changes.lost {
            self.veths.clear();
        }
        Ok(changes)
    }
}
