//! Finds recorded runs, and stops an active one.

use std::io;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::Serialize;

use agentguard_admin::change::steps::Steps;
use agentguard_admin::change::summary::Summary;
use agentguard_guard::gather;
use agentguard_guard::node::proxmox::pct;
use agentguard_plan::judge::identity::known_ids;
use agentguard_plan::model::finding::{Finding, Id};
use agentguard_pve::id::Vmid;
use agentguard_sys::job_control::signal_process;
use agentguard_sys::process;
use agentguard_sys::signals::Signal;

use super::driver::recover;
use super::output::{Chunk, Replay};
use super::record::{OwnerProcess, Phase, RunRecord};
use super::store;
use crate::copies::remove::reap_copies;

const POLL: Duration = Duration::from_millis(200);

/// Finds a run by its number, or the latest one with that name.
pub fn find(text: &str) -> Result<RunRecord> {
    let text = text.trim();
    let found = match text.parse() {
        Ok(number) => store::load(number)?,
        Err(_) => store::all()
            .into_iter()
            .rfind(|record| record.name.to_string() == text),
    };
    found.with_context(|| {
        format!("this node has no record of a run `{text}`; `agentguard runs list` shows the runs")
    })
}

/// Returns all runs, or only those of the container with this VMID. If that container no longer
/// exists, returns the runs of all earlier containers with the VMID.
pub fn list(source: Option<Vmid>) -> Vec<RunRecord> {
    let mut records = store::all();
    if let Some(vmid) = source {
        let ids = gather::container(vmid)
            .ok()
            .map(|container| known_ids(&container));
        records.retain(|run| {
            run.source.vmid == vmid && ids.as_ref().is_none_or(|ids| ids.contains(&run.source))
        });
    }
    records
}

pub(super) fn is_alive(owner: OwnerProcess) -> bool {
    process::start_time(owner.pid) == Some(owner.started)
}

/// Reloads a run's record. Also returns whether a process is still working on the run.
pub fn refresh(number: u64) -> Result<(RunRecord, bool)> {
    let is_locked = store::lock(number, Duration::ZERO)?.is_none();
    let record =
        store::load(number)?.with_context(|| format!("the record of run {number} was deleted"))?;
    let is_in_progress = is_locked && record.is_active();
    Ok((record, is_in_progress))
}

/// Passes a run's recorded output to `sink`. With `follow`, continues until the run has ended.
pub fn replay_output(
    number: u64,
    follow: bool,
    mut sink: impl FnMut(Chunk) -> io::Result<()>,
) -> Result<()> {
    let mut replay = Replay::new(store::path(number, "."));
    loop {
        let may_continue = follow && refresh(number)?.1;
        replay.read(&mut sink)?;
        if !may_continue {
            return Ok(());
        }
        std::thread::sleep(POLL);
    }
}

/// Terminates the run's command as Ctrl-C would, and waits until its outputs have been delivered.
fn terminate(steps: &mut Steps, record: &RunRecord) -> Result<RunRecord> {
    let number = record.number;
    if !record.is_active() {
        return Ok(record.clone());
    }
    steps.run(format!("stop {record}"), || {
        let is_before_end = matches!(record.phase, Phase::Preparing | Phase::Running);
        let signals = if is_before_end {
            &[Signal::SIGTERM, Signal::SIGCONT][..]
        } else {
            &[Signal::SIGCONT]
        };
        for signal in signals.iter().filter(|_| is_alive(record.owner)) {
            let _ = signal_process(record.owner.pid, *signal);
        }
        for _ in 0..pct::LONG_TIMEOUT.as_millis() / POLL.as_millis() {
            let (record, is_in_progress) = refresh(number)?;
            if !record.is_active() {
                return Ok(());
            } else if !is_in_progress {
                reap_copies(&mut Steps::silent())?;
                recover(&mut Steps::silent(), &record)?;
            }
            std::thread::sleep(POLL);
        }
        bail!("the run has not finished within 30 minutes; see `agentguard runs show {number}`")
    })?;
    Ok(refresh(number)?.0)
}

/// The result of `runs stop`.
#[derive(Serialize)]
pub struct StopResult {
    pub run: u64,
    pub status: Option<u8>,
    #[serde(skip)]
    pub record: RunRecord,
}

impl Summary for StopResult {
    fn summary(&self) -> String {
        let Self { run, record, .. } = self;
        let kept = record
            .vmid()
            .filter(|_| record.kept.is_some())
            .map(|vmid| format!("; CT {vmid} is kept"))
            .unwrap_or_default();
        let ending = record.describe_outcome();
        format!("{record} {ending}{kept}; see `agentguard runs show {run}`")
    }
}

/// Stops the run with this number or name.
pub fn stop(steps: &mut Steps, run: &str) -> Result<StopResult> {
    let record = terminate(steps, &find(run)?)?;
    if record.failed {
        let message = "a step of the run has failed; see the run's report for details";
        steps.findings.push(Finding::warn(Id::Step, message));
    }
    Ok(StopResult {
        run: record.number,
        status: record.status,
        record,
    })
}
