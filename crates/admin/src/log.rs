//! The `log` command. Reads and follows a container's log.

use std::time::Duration;

use anyhow::Result;
use serde::Serialize;

use agentguard_guard::node::filter::denial_log::{flush, log_new_denials};
use agentguard_guard::node::host::service;
use agentguard_guard::node::log::journal::{self, LogReader, LogStream};
use agentguard_guard::node::netlink::nftables::Nftables;
use agentguard_guard::node::proxmox::policy_store;
use agentguard_guard::{admins, gather};
use agentguard_plan::judge::denials;
use agentguard_plan::judge::identity::Identity;
use agentguard_plan::model::denial_counts::DnsDenials;
use agentguard_plan::model::event::Event;
use agentguard_pve::id::Vmid;

const FOLLOW_INTERVAL: Duration = Duration::from_millis(500);

/// Selects entries from the log of a VMID.
#[derive(Clone, Copy)]
pub struct LogQuery {
    pub vmid: Vmid,
    /// The earliest time to include, in seconds since the epoch.
    pub since: Option<i64>,
    /// Whether to select the entries of earlier containers that had this VMID.
    pub earlier: bool,
}

/// The result of `log`.
#[derive(Serialize)]
pub struct ContainerLog {
    pub vmid: Vmid,
    pub events: Vec<Event>,
}

/// The position after the entries that have been read.
pub struct LogPosition {
    query: LogQuery,
    reader: LogReader,
}

/// Reads entries as they are logged.
pub struct LogFollower {
    position: LogPosition,
    nftables: Nftables,
}

impl LogQuery {
    /// Filters the events by container and time, and withdraws `allow` suggestions that would
    /// expose a protected address.
    ///
    /// A log outlives its container. If the container no longer exists, the last one with this VMID
    /// is selected.
    fn select(&self, mut events: Vec<Event>) -> Vec<Event> {
        if events.is_empty() {
            return events;
        }
        let owner = match gather::container(self.vmid) {
            Ok(container) => Some(journal::owner(&Identity::of(
                &container,
                &policy_store::policy(),
            ))),
            Err(_) => journal::last_owner(self.vmid),
        };
        events.retain(|event| owner.is_none_or(|owner| owner.owns(event)) != self.earlier);
        events.retain(|event| self.since.is_none_or(|since| event.time >= since));
        let suggests_an_address =
            |event: &Event| event.destination.is_some() && event.allow.is_some();
        if !events.iter().any(suggests_an_address) {
            return events;
        }
        // If the admins' addresses cannot be determined, any address could be one of them, so
        // suggest none.
        let protected = gather::node().and_then(|node| admins::protected(&node));
        let reconsider = |event: Event| match &protected {
            Ok(protected) => denials::withdraw_unsafe_suggestion(event, protected),
            Err(_) => Event {
                allow: None,
                ..event
            },
        };
        events.into_iter().map(reconsider).collect()
    }

    /// Reads the selected events. If the log is empty, fails unless the VMID is a guarded container
    /// on this node.
    pub fn read(&self, reader: &mut LogReader) -> Result<Vec<Event>> {
        let events = reader.read();
        if events.is_empty() {
            gather::guarded_container(self.vmid)?;
        }
        Ok(self.select(events))
    }

    /// Reads the selected events of all streams. Also returns the position from which to follow the
    /// log.
    pub fn open(self) -> Result<(ContainerLog, LogPosition)> {
        let vmid = self.vmid;
        // Ignore errors: the existing log can be shown even if the pending entries cannot be
        // written.
        let _ = flush(vmid);
        let mut reader = LogReader::new(vmid, &LogStream::ALL);
        let events = self.read(&mut reader)?;
        Ok((
            ContainerLog { vmid, events },
            LogPosition {
                query: self,
                reader,
            },
        ))
    }
}

impl LogPosition {
    pub fn follow(self) -> Result<LogFollower> {
        Ok(LogFollower {
            position: self,
            nftables: Nftables::open()?,
        })
    }
}

impl LogFollower {
    /// Waits briefly and returns the new events. Logs the denials itself if the service is not
    /// running.
    pub fn poll(&mut self) -> Vec<Event> {
        let LogPosition { query, reader } = &mut self.position;
        std::thread::sleep(FOLLOW_INTERVAL);
        if !service::is_running() {
            let _ = log_new_denials(&mut self.nftables, query.vmid, DnsDenials::default(), false);
        }
        query.select(reader.read())
    }
}
