//! Kernel notifications about changes to the rules, veths, the node's addresses, and agentguard's
//! records.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use anyhow::{Context, Result};

use agentguard_pve::id::Vmid;
use agentguard_sys::inotify::{DirectoryEvent, DirectoryWatcher};
use agentguard_sys::netlink::route::LinkEvent;
use agentguard_sys::netlink::{Message, NetlinkSocket, SocketBuffer, Subscription};
use agentguard_sys::poll::{PollFlags, ready};

use super::records;
use crate::node::netlink::nftables::{ChangeScope, change_scope};
use crate::state::{Location, Lock};

/// Limits the reads per call, so that continuous rule changes on the node cannot cause an endless
/// loop.
const MAX_READS: usize = 512;

/// Watches for container records that are written, damaged or removed.
pub struct RecordWatcher(DirectoryWatcher);

impl AsFd for RecordWatcher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl RecordWatcher {
    pub fn watch() -> Result<Self> {
        let watcher = DirectoryWatcher::watch(&Location::RuntimeDir.create_dir()?)
            .context("cannot use inotify")?;
        Ok(Self(watcher))
    }

    /// Returns the containers whose records have changed. Fails if the directory was removed,
    /// because no further events would arrive.
    pub fn changed(&self) -> Result<BTreeSet<Vmid>> {
        let mut vmids = BTreeSet::new();
        for event in std::iter::from_fn(|| self.0.read_events().ok())
            .take(MAX_READS)
            .flatten()
        {
            match event {
                DirectoryEvent::Changed(name) if !Lock::Service.path().ends_with(&name) => {
                    vmids.extend(Location::vmid_of_record(&name));
                }
                DirectoryEvent::Overflow => vmids.extend(records::recorded()),
                // The service holds its lock file open, which keeps the kernel from reporting the
                // directory's removal. Watch for that file's removal too.
                DirectoryEvent::Changed(_) | DirectoryEvent::Gone => {
                    anyhow::bail!("{} was removed or emptied", Location::RuntimeDir)
                }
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
    /// Whether events were dropped or unreadable, in which case anything may have changed.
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
        match socket.try_receive() {
            Ok(messages) => messages.iter().for_each(&mut handle),
            Err(error) if error.kind() == ErrorKind::WouldBlock => break,
            Err(_) => is_complete = false,
        }
    }
    is_complete
}

/// Opens a socket that receives every change to any nftables table.
pub fn subscribe_to_rules() -> Result<NetlinkSocket> {
    NetlinkSocket::subscribe(Subscription::Nftables).context("cannot subscribe to nftables events")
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
        NetlinkSocket::subscribe(Subscription::Links)
            .map(Self)
            .context("cannot subscribe to network events")
    }

    /// Reads the pending events, and returns true if one of them may have concerned a veth of this
    /// container.
    pub fn affects(&mut self, vmid: Vmid) -> bool {
        let mut is_concerned = false;
        let is_complete = drain(&mut self.0, |event| {
            is_concerned |= match LinkEvent::parse(event) {
                Ok(event) => {
                    event.is_some_and(|event| Vmid::of_veth(&event.interface.name) == Some(vmid))
                }
                Err(_) => true,
            };
        });
        is_concerned || !is_complete
    }
}

impl EventSource {
    pub fn subscribe() -> Result<Self> {
        let rules = subscribe_to_rules()?;
        let network = NetlinkSocket::subscribe(Subscription::Ipv4Network)
            .context("cannot subscribe to network events")?;
        for socket in [&rules, &network] {
            let _ = socket.set_buffer_size(SocketBuffer::Receive, 1 << 20);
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
        let is_complete = drain(&mut self.network, |event| match LinkEvent::parse(event) {
            Ok(Some(event)) if event.is_from_bridge => {}
            Ok(Some(event)) => {
                let link = event.interface;
                let Some(vmid) = Vmid::of_veth(&link.name) else {
                    return;
                };
                // Ignore the carrier state, which a guest can toggle at will.
                let state = (link.master, link.up, link.group);
                if event.is_removal {
                    self.veths.remove(&link.index);
                    changes.veths.insert(vmid);
                } else if self.veths.insert(link.index, state) != Some(state) {
                    changes.veths.insert(vmid);
                }
            }
            Ok(None) => changes.node_network = true,
            Err(_) => changes.lost = true,
        });
        changes.lost |= !is_complete;
        if changes.lost {
            self.veths.clear();
        }
        Ok(changes)
    }
}
