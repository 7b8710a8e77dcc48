//! The report of a run.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::{Deserialize, Serialize};

use agentguard_guestfs::changes::{Commit, ContainerChanges, FileChange};
use agentguard_guestfs::limits::TransferStats;
use agentguard_plan::model::event::{Event, EventKind};
use agentguard_plan::model::text::{display_path, sanitize};
use agentguard_proxy_protocol::Tokens;
use agentguard_pve::id::Vmid;

use super::git;
use super::record::{Delivery, Phase, RunRecord};

const MAX_DENIED: usize = 10_000;
/// The maximum number of changed files stored in the history for one run.
const MAX_STORED_CHANGES: usize = 10_000;

/// The bytes that the copy sent and received.
#[derive(Clone, Serialize, Deserialize)]
pub struct TrafficBytes {
    pub sent: u64,
    pub received: u64,
}

/// A destination that the copy tried to reach and was denied.
#[derive(Clone, Serialize, Deserialize)]
pub struct Denied {
    /// A name, or an address and port.
    pub target: String,
    /// The number of denied lookups or packets.
    pub count: u64,
}

/// The requests to one host that has a secret.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Requests {
    pub count: u64,
    pub refused: u64,
    /// The total size of the request bodies, in bytes.
    pub sent: u64,
    pub received: u64,
    pub tokens: Option<Tokens>,
}

/// The result of copying one path in or out.
#[derive(Clone, Serialize, Deserialize)]
pub struct Copied {
    pub from: String,
    pub to: String,
    pub entries: u64,
    pub bytes: u64,
    pub notes: Vec<String>,
}

impl Copied {
    pub fn new(from: &Path, to: &Path, stats: TransferStats) -> Self {
        let TransferStats {
            entries,
            bytes,
            notes,
            ..
        } = stats;
        Self {
            from: display_path(from),
            to: display_path(to),
            entries,
            bytes,
            notes,
        }
    }
}

/// The results of a run. A field is `None` if it could not be determined. All strings are safe to
/// display.
#[derive(Clone, Serialize, Deserialize)]
pub struct RunReport {
    pub run: u64,
    pub name: String,
    pub source: Vmid,
    pub vmid: Option<Vmid>,
    /// The command's exit status.
    pub status: Option<u8>,
    pub timed_out: bool,
    pub seconds: f64,
    pub changes: Option<ContainerChanges>,
    pub commits: Vec<Commit>,
    /// Whether the copy was destroyed with listed changes that no `--out` covers.
    pub discarded: bool,
    /// The names that the copy resolved. Only known if egress is filtered by name.
    pub names: Option<BTreeSet<String>>,
    pub bytes: Option<TrafficBytes>,
    pub denied: Vec<Denied>,
    /// Indexed by host.
    pub requests: BTreeMap<String, Requests>,
    pub copied_in: Vec<Copied>,
    pub copied_out: Vec<Copied>,
    /// The directory on the node that holds the agent's transcript.
    pub transcript: Option<String>,
    /// Why the copy still exists.
    pub kept: Option<String>,
    /// For each path that a stop would have lost, the path on the kept copy's disk that holds its
    /// files.
    pub salvaged: BTreeMap<String, String>,
    /// Whether the source had changes that its base, and therefore the copy, lacks.
    #[serde(default)]
    pub source_differs: Option<bool>,
    pub notes: Vec<String>,
    /// The failures of `run` itself.
    pub errors: Vec<String>,
}

/// Returns whether a change is at or below one of these paths in the guest.
pub fn is_below<'a>(
    change: &FileChange,
    roots: impl IntoIterator<Item = &'a std::ffi::OsString>,
) -> bool {
    roots
        .into_iter()
        .any(|root| Path::new(&change.path).starts_with(display_path(root.as_ref())))
}

impl RunReport {
    pub fn new(record: &RunRecord) -> Self {
        Self {
            run: record.number,
            name: record.name.to_string(),
            source: record.source.vmid,
            vmid: record.vmid(),
            status: None,
            timed_out: false,
            seconds: 0.0,
            changes: None,
            commits: Vec::new(),
            discarded: false,
            names: None,
            bytes: None,
            denied: Vec::new(),
            requests: BTreeMap::new(),
            copied_in: Vec::new(),
            copied_out: Vec::new(),
            transcript: None,
            kept: None,
            salvaged: BTreeMap::new(),
            source_differs: None,
            notes: Vec::new(),
            errors: Vec::new(),
        }
    }

    /// Updates the report from the run's record and the totals of the copy's log.
    pub fn update(&mut self, record: &RunRecord, usage: &NetworkUsage) {
        self.vmid = record.vmid();
        self.status = record.status;
        self.timed_out = record.timed_out;
        self.kept = record.kept.map(|reason| reason.to_string());
        let delivered = record
            .outputs
            .iter()
            .filter(|output| output.delivery == Delivery::Delivered);
        let covered: Vec<_> = delivered
            .map(|output| git::covered_by(&output.guest))
            .collect();
        let is_lost = |change| !is_below(change, &covered);
        self.discarded = record.phase == Phase::Finished
            && self
                .changes
                .as_ref()
                .is_some_and(|changes| changes.files.iter().any(is_lost));
        // Keep the stored values if no events were read, as when a successor handles a run that was
        // already concluded.
        if usage.has_events {
            self.denied = usage.denied();
            self.requests = usage.requests.clone();
        }
        if let Some(names) = &mut self.names {
            names.extend(usage.names.iter().cloned());
        }
    }

    /// Returns the report to store, with at most `MAX_STORED_CHANGES` changed files.
    pub fn for_history(&self) -> Self {
        let mut report = self.clone();
        if let Some(changes) = report
            .changes
            .as_mut()
            .filter(|changes| changes.files.len() > MAX_STORED_CHANGES)
        {
            changes.files.truncate(MAX_STORED_CHANGES);
            report.notes.push(format!(
                "the history keeps only the first {MAX_STORED_CHANGES} changed files"
            ));
        }
        report
    }
}

/// Totals from a copy's log. They are updated during the run, because a long log loses its oldest
/// lines.
#[derive(Default)]
pub struct NetworkUsage {
    has_events: bool,
    names: BTreeSet<String>,
    requests: BTreeMap<String, Requests>,
    denied: BTreeMap<String, u64>,
    suggested: BTreeSet<String>,
}

impl NetworkUsage {
    /// Adds an event to the totals. The first time a name is denied, returns the policy entry that
    /// would allow it.
    pub fn add(&mut self, event: &Event) -> Option<String> {
        self.has_events = true;
        self.names
            .extend(event.learned_name().map(|name| name.to_string()));
        if let Some(request) = &event.request {
            let sum = self.requests.entry(sanitize(&request.host)).or_default();
            sum.count += 1;
            sum.refused += u64::from(request.is_denied());
            sum.sent = sum.sent.saturating_add(request.sent);
            sum.received = sum.received.saturating_add(request.received);
            if let Some(tokens) = request.tokens {
                sum.tokens = Some(sum.tokens.unwrap_or_default().plus(tokens));
            }
        }
        if !matches!(
            event.kind,
            EventKind::Blocked | EventKind::Lookup | EventKind::Flood
        ) {
            return None;
        }
        let target = match (event.destination, &event.name) {
            (Some(to), Some(name)) => Some(format!("{name}:{}", to.port)),
            (Some(to), None) => Some(to.to_string()),
            (None, name) => name.clone().or(event.text.clone()),
        };
        let mut target = sanitize(&target.unwrap_or_default());
        if self.denied.len() >= MAX_DENIED && !self.denied.contains_key(&target) {
            target = "other targets".into();
        }
        *self.denied.entry(target).or_default() += event.count.unwrap_or(1);
        // Never suggest an address here. Only `agentguard log` checks that an address is not an
        // administrator's.
        let name = event.name.as_deref()?;
        let entry = event
            .allow
            .clone()
            .filter(|entry| entry.split(':').next() == Some(name))?;
        (self.suggested.len() < MAX_DENIED && self.suggested.insert(entry.clone())).then_some(entry)
    }

    /// Returns the size of the bodies of all requests to hosts that have a secret.
    pub fn request_bytes(&self) -> TrafficBytes {
        let sum = |size: fn(&Requests) -> u64| {
            self.requests
                .values()
                .map(size)
                .fold(0, u64::saturating_add)
        };
        TrafficBytes {
            sent: sum(|requests| requests.sent),
            received: sum(|requests| requests.received),
        }
    }

    /// Returns one entry per denied target, most frequent first.
    fn denied(&self) -> Vec<Denied> {
        let entry = |(target, count): (&String, &u64)| Denied {
            target: target.clone(),
            count: *count,
        };
        let mut denied: Vec<_> = self.denied.iter().map(entry).collect();
        denied.sort_by_key(|entry| std::cmp::Reverse(entry.count));
        denied
    }
}
