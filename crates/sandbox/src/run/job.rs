//! The persistent state of a run, which any process can take over.

use std::time::Duration;

use anyhow::{Context, Result};

use agentguard_admin::quarantine::freezer;
use agentguard_guard::node::container::lxc;
use agentguard_guard::node::log::journal::{self, LogReader, LogStream};
use agentguard_guard::node::proxmox::pct::pct_into;
use agentguard_plan::judge::facts::Container;
use agentguard_plan::model::event::EventKind;
use agentguard_plan::model::text::sanitize;
use agentguard_pve::id::Vmid;

use agentguard_guard::state::LockGuard;
use agentguard_sys::transcript::Transcript;

use super::detach::is_detached;
use super::lifecycle::{CopyState, PowerState};
use super::notify::DenialNotifier;
use super::record::{KeepReason, Phase, RunRecord};
use super::report::{NetworkUsage, RunReport};
use super::store::{self, REPORT};
use crate::copies::record::has_token;
use crate::copies::remove::{admin_hold, container_with_id};

pub const COPY_IS_GONE: &str = "the copy was destroyed, moved or unguarded during the run";

/// A run's record and report, with the lock that gives this process ownership of the run.
pub struct RunJob {
    pub record: RunRecord,
    pub report: RunReport,
    /// Every `pct` process that the run starts inherits this lock, so the run counts as alive until
    /// the last one has exited.
    lock: LockGuard,
    log: Option<LogReader>,
    notifier: DenialNotifier,
    pub usage: NetworkUsage,
    pub redact: fn(&str) -> String,
}

/// Returns the run's copy and its state. A different container with the same VMID is not returned.
pub fn observe(record: &RunRecord) -> Result<Option<(Container, CopyState)>> {
    let Some(copy) = &record.copy else {
        return Ok(None);
    };
    let Some(container) = container_with_id(copy.id)? else {
        return Ok(None);
    };
    let vmid = container.vmid;
    let power = match lxc::running().contains(&vmid) {
        true if freezer::is_frozen(vmid).unwrap_or(false) => PowerState::Frozen,
        true => PowerState::Running,
        false => PowerState::Stopped,
    };
    // Anyone who can edit the firewall can change the id, so destroying the copy also requires the
    // token.
    let is_unmarked = !has_token(&container.config.current, &copy.token);
    let hold = admin_hold(&container).or(is_unmarked.then_some(KeepReason::Unmarked));
    Ok(Some((container, CopyState { power, hold })))
}

impl RunJob {
    pub fn new(record: RunRecord, lock: LockGuard) -> Self {
        let stored = store::read(record.number, REPORT).ok().flatten();
        let report = stored.unwrap_or_else(|| RunReport::new(&record));
        Self {
            record,
            report,
            lock,
            log: None,
            notifier: DenialNotifier::default(),
            usage: NetworkUsage::default(),
            redact: str::to_owned,
        }
    }

    /// Takes over a run. Returns None if its process is alive, or if another process has taken it
    /// over.
    pub fn take_over(number: u64, timeout: Duration) -> Result<Option<Self>> {
        let Some(lock) = store::lock(number, timeout)? else {
            return Ok(None);
        };
        Ok(store::load(number)?.map(|record| Self::new(record, lock)))
    }

    /// Lets other processes take the run over. Nothing may be stored afterwards.
    pub fn unlock(&self) {
        let _ = self.lock.file().unlock();
    }

    pub fn vmid(&self) -> Result<Vmid> {
        self.record.vmid().context("the run has no copy")
    }

    pub fn copy(&self) -> Result<Container> {
        Ok(observe(&self.record)?.context(COPY_IS_GONE)?.0)
    }

    pub fn transcript(&self) -> Result<Transcript> {
        Transcript::at_end_of(self.lock.file())
    }

    /// Runs `pct` on the copy, after checking its id.
    pub fn pct(&self, command: &str, arguments: &[&str]) -> Result<()> {
        pct_into(&self.transcript()?, command, self.copy()?.vmid, arguments).map(drop)
    }

    pub fn add_error(&mut self, error: &anyhow::Error) {
        self.record.failed = true;
        let text = sanitize(&(self.redact)(&format!("{error:#}")));
        // Skip duplicates, because the service retries a failing step.
        if !self.report.errors.contains(&text) && self.report.errors.len() < 100 {
            self.report.errors.push(text);
        }
    }

    /// Saves `record` and then makes it the current one, so that a failure changes nothing.
    pub fn replace_record(&mut self, record: RunRecord) -> Result<()> {
        store::save(&record)?;
        self.record = record;
        Ok(())
    }

    /// Saves the record. A failure is only reported: the older record that remains never causes
    /// more to be destroyed.
    pub fn save(&mut self) {
        if let Err(error) = store::save(&self.record) {
            self.add_error(&error);
        }
    }

    pub fn advance(&mut self, phase: Phase) {
        self.record.phase = phase;
        self.save();
    }

    pub fn save_report(&mut self) {
        self.report.update(&self.record, &self.usage);
        if let Err(error) = store::write(self.record.number, REPORT, &self.report.for_history()) {
            self.add_error(&error);
        }
    }

    /// Adds the copy's new log lines to the usage. Returns the names that were denied for the first
    /// time, of which a detached run also notifies the admin.
    pub fn read_log(&mut self) -> Vec<String> {
        let Some(copy) = &self.record.copy else {
            return Vec::new();
        };
        let streams = [LogStream::Blocked, LogStream::Learned, LogStream::Requests];
        let mut events = self
            .log
            .get_or_insert_with(|| LogReader::new(copy.id.vmid, &streams))
            .read();
        events.retain(|event| event.id == Some(copy.id));
        let denied: Vec<_> = events
            .iter()
            .filter_map(|event| self.usage.add(event))
            .collect();
        if is_detached() {
            for entry in &denied {
                self.notifier.notify(&self.record, entry);
            }
        }
        denied
    }

    /// Writes to the source's log, unless its VMID now belongs to another container.
    pub fn log_to_source(&self, text: &str) {
        let source = self.record.source;
        if journal::last_owner(source.vmid).is_some_and(|owner| owner.id == Some(source)) {
            journal::record(
                source.vmid,
                EventKind::Run,
                &format!("{} {text}", self.record),
            );
        }
    }
}
