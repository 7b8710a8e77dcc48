//! Per-container logs in `/var/log/agentguard`, which persist across container stops and node
//! reboots.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::Duration;

use anyhow::{Context, Result};

use agentguard_plan::judge::identity::Identity;
use agentguard_plan::model::event::{Event, EventKind, LogOwner};
use agentguard_plan::model::text::sanitize_for_log;
use agentguard_pve::id::Vmid;
use agentguard_sys::clock;
use agentguard_sys::files::{self};

use super::ledger;
use crate::state::{Location, Lock};

/// The variable in which the plugin names the user who asked for a command.
const REQUESTED_BY: &str = "AGENTGUARD_REQUESTED_BY";
/// At this size, a file is rotated to `NAME.1`, replacing the previous one.
const ROTATE_AT: u64 = 1 << 20;

/// A category of log entries. Each has its own file, so that a guest cannot displace other events
/// by flooding the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogStream {
    Events,
    Blocked,
    Learned,
    Requests,
}

impl LogStream {
    pub const ALL: [Self; 4] = [Self::Events, Self::Blocked, Self::Learned, Self::Requests];

    fn of(kind: EventKind) -> Self {
        match kind {
            EventKind::Blocked | EventKind::Inbound | EventKind::Full | EventKind::Lookup => {
                Self::Blocked
            }
            EventKind::Learned => Self::Learned,
            EventKind::Request => Self::Requests,
            _ => Self::Events,
        }
    }

    /// Returns the paths of the rotated file and the current file, in that order.
    fn paths(self, vmid: Vmid) -> [String; 2] {
        let name = match self {
            Self::Events => "events",
            Self::Blocked => "blocked",
            Self::Learned => "learned",
            Self::Requests => "requests",
        };
        [".1", ""].map(|suffix| format!("{}/{vmid}.{name}{suffix}", Location::LogDir))
    }
}

/// Returns the container that last had this VMID on this node.
pub fn last_owner(vmid: Vmid) -> Option<LogOwner> {
    Location::LogOwner(vmid).read_or_report()
}

/// Returns the owner of this container's log entries, whether or not [`claim`] has been called yet.
pub fn owner(identity: &Identity) -> LogOwner {
    LogOwner::successor_of(
        last_owner(identity.id.vmid),
        identity.known_id(),
        identity.predates_ids,
        clock::now(),
    )
}

/// Attributes future log entries for the VMID to this container. Errors are ignored.
pub fn claim(identity: &Identity) {
    let vmid = identity.id.vmid;
    let owner = owner(identity);
    if last_owner(vmid) != Some(owner) {
        let _ = Location::LogDir
            .create_dir()
            .and_then(|_| Location::LogOwner(vmid).write(&owner));
    }
}

pub fn append(vmid: Vmid, events: &[Event]) -> Result<()> {
    let id = last_owner(vmid).and_then(|owner| owner.id);
    for stream in LogStream::ALL {
        let mut text = String::new();
        for event in events
            .iter()
            .filter(|event| LogStream::of(event.kind) == stream)
        {
            text += &(serde_json::to_string(&Event {
                id,
                ..event.clone()
            })? + "\n");
        }
        if text.is_empty() {
            continue;
        }
        Location::LogDir.create_dir()?;
        // If the lock stays busy, the lines are appended without it. Only rotation needs the lock.
        let lock = Lock::Journal.take(Duration::from_secs(1))?;
        let [older, path] = stream.paths(vmid);
        let write = || {
            if lock.is_some() && fs::metadata(&path).is_ok_and(|file| file.len() >= ROTATE_AT) {
                fs::rename(&path, older)?;
            }
            let mut file = File::options()
                .read(true)
                .append(true)
                .create(true)
                .open(&path)?;
            // A full disk may have left an incomplete line.
            let mut last = [b'\n'];
            file.read_at(&mut last, file.metadata()?.len().saturating_sub(1))?;
            file.write_all(
                [if last == [b'\n'] { "" } else { "\n" }, &text]
                    .concat()
                    .as_bytes(),
            )
        };
        write().with_context(|| format!("cannot write {path}"))?;
        if let (LogStream::Blocked, Some(lock), Some(id)) = (stream, &lock, id) {
            ledger::update_locked(lock, id, |ledger| {
                events.iter().for_each(|it| ledger.add(it))
            })?;
        }
    }
    Ok(())
}

/// Logs an event. Errors are ignored, so that logging never fails the operation being logged.
pub fn record(vmid: Vmid, kind: EventKind, text: &str) {
    let _ = append(
        vmid,
        &[Event {
            text: Some(sanitize_for_log(text)),
            user: std::env::var(REQUESTED_BY)
                .ok()
                .as_deref()
                .map(sanitize_for_log),
            ..Event::new(clock::now(), kind)
        }],
    );
}

/// Reads a container's log incrementally.
pub struct LogReader {
    vmid: Vmid,
    streams: Vec<LogStream>,
    /// The read offset of each file, keyed by inode, which does not change on rotation.
    offsets: BTreeMap<u64, (File, u64)>,
}

impl LogReader {
    pub fn new(vmid: Vmid, streams: &[LogStream]) -> Self {
        Self {
            vmid,
            streams: streams.into(),
            offsets: BTreeMap::new(),
        }
    }

    /// Returns the events added since the last call, oldest first. Lines that this version cannot
    /// parse are skipped.
    pub fn read(&mut self) -> Vec<Event> {
        // The files stay open until the next call, so that a new file cannot reuse the inode of a
        // deleted one.
        let before = std::mem::take(&mut self.offsets);
        let mut events: Vec<Event> = Vec::new();
        for path in self
            .streams
            .iter()
            .flat_map(|stream| stream.paths(self.vmid))
        {
            let mut read = || {
                let mut file = File::open(&path)?;
                let mut bytes = Vec::new();
                let inode = file.metadata()?.ino();
                let offset = self
                    .offsets
                    .get(&inode)
                    .or(before.get(&inode))
                    .map_or(0, |(_, offset)| *offset);
                file.seek(SeekFrom::Start(offset))?;
                (&file).take(2 * ROTATE_AT).read_to_end(&mut bytes)?;
                bytes.truncate(
                    bytes
                        .iter()
                        .rposition(|&b| b == b'\n')
                        .map_or(0, |last| last + 1),
                );
                self.offsets
                    .insert(inode, (file, offset + bytes.len() as u64));
                std::io::Result::Ok(bytes)
            };
            let bytes = read().unwrap_or_default();
            events.extend(
                bytes
                    .split(|&b| b == b'\n')
                    .filter_map(|line| serde_json::from_slice(line).ok()),
            );
        }
        events.sort_by_key(|event| event.time);
        events
    }
}

/// Returns the container's most recent refusal event.
pub fn last_refusal(identity: &Identity) -> Option<Event> {
    let owner = owner(identity);
    LogStream::Events
        .paths(identity.id.vmid)
        .iter()
        .rev()
        .find_map(|path| {
            let text = files::tail(path, 2 * ROTATE_AT);
            let likely = text
                .lines()
                .rev()
                .filter(|line| line.contains(r#""kind":"refusal""#));
            likely
                .filter_map(|line| serde_json::from_str(line).ok())
                .find(|event| owner.owns(event))
        })
}
