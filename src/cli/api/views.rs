//! Reduces the results of commands to what each of the plugin's routes may return, and bounds their
//! size.

use anyhow::{Context, Result};
use serde::Serialize;

use agentguard_admin::check::CheckResult;
use agentguard_admin::log::LogQuery;
use agentguard_admin::status::{ContainerState, RulesStatus, Status, StatusReport};
use agentguard_guard::gather;
use agentguard_guard::node::log::journal::{LogReader, LogStream};
use agentguard_plan::model::event::EventKind;
use agentguard_plan::model::finding::{Finding, Verdict};
use agentguard_plan::model::plan::Egress;
use agentguard_plan::model::profile::ProfileName;
use agentguard_plan::model::text::escape_line;
use agentguard_plan::policy::{AccessEntry, arguments};
use agentguard_pve::id::Vmid;
use agentguard_sandbox::diff::{self, DiffResult};
use agentguard_sandbox::pending::{self, PendingTarget};
use agentguard_sandbox::run::history;
use agentguard_sandbox::run::output::Chunk;
use agentguard_sandbox::run::overview::RunDetails;
use agentguard_sandbox::run::record::{RunName, RunRecord};

use crate::cli::log::describe;
use crate::cli::output::serialized_name;

const MAX_CHANGES: usize = 5000;
/// The limit on the combined length of the paths in a list of changes.
const MAX_PATH_BYTES: usize = 1 << 20;
const MAX_OUTPUT: usize = 256 << 10;

#[derive(Serialize)]
pub struct ContainerRow {
    vmid: Vmid,
    name: String,
    node: String,
    state: ContainerState,
    kernel: RulesStatus,
    quarantined: bool,
    egress: Egress,
    profile: Option<ProfileName>,
    pending: usize,
}

pub fn list() -> Result<Vec<ContainerRow>> {
    let counts = pending::counts()?;
    let mut containers = StatusReport::gather(None)?.containers;
    containers.retain(|status| status.state != ContainerState::Unknown);
    let row = |status: Status| ContainerRow {
        vmid: status.vmid,
        name: status.name,
        node: status.node,
        state: status.state,
        kernel: status.kernel,
        quarantined: status.quarantined,
        egress: status.egress,
        profile: status.profile,
        pending: counts.get(&status.vmid).copied().unwrap_or(0),
    };
    Ok(containers.into_iter().map(row).collect())
}

#[derive(Default, Serialize)]
pub struct ContainerOverview {
    guarded: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    service: Option<bool>,
    #[serde(flatten)]
    status: Option<Status>,
}

pub fn status(vmid: Vmid) -> Result<ContainerOverview> {
    if !gather::container(vmid)?.is_guarded() {
        return Ok(ContainerOverview::default());
    }
    let mut report = StatusReport::gather(Some(vmid))?;
    Ok(ContainerOverview {
        guarded: true,
        service: Some(report.service_is_up),
        status: report.containers.pop(),
    })
}

/// The result of `check` without the plan, which describes the node's networks.
#[derive(Serialize)]
pub struct StartCheck {
    verdict: Verdict,
    findings: Vec<Finding>,
}

impl From<CheckResult> for StartCheck {
    fn from(result: CheckResult) -> Self {
        Self {
            verdict: result.verdict,
            findings: result.findings,
        }
    }
}

#[derive(Serialize)]
pub struct LogRow {
    time: i64,
    kind: EventKind,
    text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    user: Option<String>,
}

pub fn log(vmid: Vmid, kind: Option<&str>, limit: usize, shows_runs: bool) -> Result<Vec<LogRow>> {
    // A log outlives its container, but the privileges on a VMID apply to the present one.
    gather::guarded_container(vmid)?;
    let query = LogQuery {
        vmid,
        since: None,
        earlier: false,
    };
    // `LogQuery::open` would log repeated denials early, which spends the log's rate limit.
    let events = query.read(&mut LogReader::new(vmid, &LogStream::ALL))?;
    let events = events.into_iter().rev();
    let selected = events.filter(|event| kind.is_none_or(|it| it == serialized_name(event.kind)));
    let rows = selected.take(limit).map(|event| LogRow {
        time: event.time,
        kind: event.kind,
        text: if event.kind == EventKind::Run && !shows_runs {
            "The details of a run need the privilege VM.Console.".into()
        } else {
            describe(&event)
        },
        user: event.user,
    });
    Ok(rows.collect())
}

#[derive(Serialize)]
pub struct PendingRow {
    #[serde(flatten)]
    target: PendingTarget,
    /// Whether allowing the target opens an address rather than a name.
    lan: bool,
}

pub fn pending(vmid: Vmid) -> Result<Vec<PendingRow>> {
    gather::guarded_container(vmid)?;
    let is_address = |entry: &str| matches!(arguments::target(entry), Ok(AccessEntry::Allow(_)));
    let rows = pending::list(vmid)?.into_iter().map(|target| PendingRow {
        lan: target.inbound || target.allow.as_deref().is_some_and(is_address),
        target,
    });
    Ok(rows.collect())
}

#[derive(Serialize)]
pub struct BoundedDiff {
    #[serde(flatten)]
    result: DiffResult,
    /// The number of changed files and packages that are not listed because of the size limits.
    omitted: usize,
}

pub fn diff(vmid: Vmid, from: &str) -> Result<BoundedDiff> {
    let mut result = diff::open(vmid, from, "now")?.compare("/".into(), false)?;
    let omitted = result.changes.truncate(MAX_CHANGES, MAX_PATH_BYTES);
    Ok(BoundedDiff { result, omitted })
}

#[derive(Serialize)]
pub struct RunRow {
    run: u64,
    name: RunName,
    vmid: Option<Vmid>,
    state: &'static str,
    created: i64,
    started: Option<i64>,
    ended: Option<i64>,
    status: Option<u8>,
    timed_out: bool,
    kept: Option<String>,
}

/// Returns the runs of the container that has this VMID now.
fn records(vmid: Vmid) -> Result<Vec<RunRecord>> {
    gather::container(vmid)?;
    Ok(history::list(Some(vmid)))
}

fn require_own_run(vmid: Vmid, number: u64) -> Result<()> {
    let found = records(vmid)?.into_iter().find(|run| run.number == number);
    found
        .map(drop)
        .with_context(|| format!("CT {vmid} has no run {number} on this node"))
}

pub fn runs(vmid: Vmid) -> Result<Vec<RunRow>> {
    let rows = records(vmid)?.into_iter().rev().map(|record| RunRow {
        run: record.number,
        vmid: record.vmid(),
        state: record.state(),
        created: record.created,
        started: record.started,
        ended: record.ended,
        status: record.status,
        timed_out: record.timed_out,
        kept: record.kept.map(|reason| reason.to_string()),
        name: record.name,
    });
    Ok(rows.collect())
}

pub fn run(vmid: Vmid, number: u64) -> Result<RunDetails> {
    require_own_run(vmid, number)?;
    let mut details = RunDetails::read(&number.to_string())?;
    if let Some(report) = &mut details.report
        && let Some(changes) = &mut report.changes
        && let omitted @ 1.. = changes.truncate(MAX_CHANGES, MAX_PATH_BYTES)
    {
        report
            .notes
            .push(format!("{omitted} more changes are not listed"));
    }
    Ok(details)
}

#[derive(Serialize)]
pub struct OutputTail {
    text: String,
    truncated: bool,
}

pub fn output(vmid: Vmid, number: u64) -> Result<OutputTail> {
    require_own_run(vmid, number)?;
    let mut bytes = Vec::new();
    history::replay_output(number, false, |chunk| {
        if let Chunk::Data(_, data) = chunk {
            bytes.extend_from_slice(data);
        }
        Ok(())
    })?;
    let start = bytes.len().saturating_sub(MAX_OUTPUT);
    let text = String::from_utf8_lossy(&bytes[start..]);
    Ok(OutputTail {
        text: text.lines().map(|line| escape_line(line) + "\n").collect(),
        truncated: start > 0,
    })
}
