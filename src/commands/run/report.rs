//! What a run did.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use crate::model::changes::Changes;
use crate::model::event::{Event, Kind};
use crate::model::text::plain;
use crate::pve::id::Vmid;

const MAX_DENIED: usize = 10_000;

#[derive(Serialize)]
pub struct Bytes {
    pub sent: u64,
    pub received: u64,
}

#[derive(Serialize)]
pub struct Denied {
    /// A name, or an address and port.
    pub target: String,
    /// Lookups or packets.
    pub count: u64,
}

/// To one host that has a secret.
#[derive(Default, Serialize)]
pub struct Requests {
    pub count: u64,
    pub refused: u64,
    /// The bytes of their bodies.
    pub sent: u64,
    pub received: u64,
}

#[derive(Serialize)]
pub struct Copied {
    pub from: String,
    pub to: String,
    pub entries: u64,
    pub bytes: u64,
    pub notes: Vec<String>,
}

/// A field is None where it could not be found out. Every text in it is safe to show.
#[derive(Serialize)]
pub struct Report {
    pub source: Vmid,
    pub vmid: Vmid,
    /// The command's.
    pub status: Option<u8>,
    pub timed_out: bool,
    pub seconds: f64,
    pub changes: Option<Changes>,
    /// Known only where egress is by name.
    pub names: Option<BTreeSet<String>>,
    pub bytes: Option<Bytes>,
    pub denied: Vec<Denied>,
    /// By host.
    pub requests: BTreeMap<String, Requests>,
    pub copied_in: Vec<Copied>,
    pub copied_out: Vec<Copied>,
    /// Why the copy still exists.
    pub kept: Option<String>,
    /// The failures of `run` itself.
    pub errors: Vec<String>,
}

impl Report {
    pub fn new(source: Vmid, vmid: Vmid) -> Self {
        Self {
            source,
            vmid,
            status: None,
            timed_out: false,
            seconds: 0.0,
            changes: None,
            names: None,
            bytes: None,
            denied: Vec::new(),
            requests: BTreeMap::new(),
            copied_in: Vec::new(),
            copied_out: Vec::new(),
            kept: None,
            errors: Vec::new(),
        }
    }

    pub fn add_error(&mut self, error: &anyhow::Error) {
        self.errors.push(plain(&format!("{error:#}")));
    }
}

/// The sums of a copy's log. They are kept up during the run, since a long log loses its oldest lines.
#[derive(Default)]
pub struct Usage {
    pub names: BTreeSet<String>,
    pub requests: BTreeMap<String, Requests>,
    denied: BTreeMap<String, u64>,
}

impl Usage {
    pub fn add(&mut self, event: &Event) {
        self.names.extend(event.learned_name().map(|name| name.to_string()));
        if let Some(request) = &event.request {
            let sum = self.requests.entry(plain(&request.host)).or_default();
            sum.count += 1;
            sum.refused += u64::from(request.is_denied());
            sum.sent = sum.sent.saturating_add(request.sent);
            sum.received = sum.received.saturating_add(request.received);
        }
        if matches!(event.kind, Kind::Blocked | Kind::Lookup | Kind::Flood) {
            let target = match (event.destination, &event.name) {
                (Some(to), Some(name)) => Some(format!("{name}:{}", to.port)),
                (Some(to), None) => Some(to.to_string()),
                (None, name) => name.clone().or(event.text.clone()),
            };
            let mut target = plain(&target.unwrap_or_default());
            if self.denied.len() >= MAX_DENIED && !self.denied.contains_key(&target) {
                target = "other targets".into();
            }
            *self.denied.entry(target).or_default() += event.count.unwrap_or(1);
        }
    }

    /// One entry for each target, the most often tried first.
    pub fn denied(&self) -> Vec<Denied> {
        let entry = |(target, count): (&String, &u64)| Denied { target: target.clone(), count: *count };
        let mut denied: Vec<_> = self.denied.iter().map(entry).collect();
        denied.sort_by_key(|entry| std::cmp::Reverse(entry.count));
        denied
    }
}
