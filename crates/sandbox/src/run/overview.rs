//! The results of `runs list`, `runs show` and `run --detach`.

use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;

use agentguard_plan::model::text::display_path;
use agentguard_pve::id::Vmid;

use super::history;
use super::record::{Delivery, RunName, RunOutput, RunRecord};
use super::report::RunReport;
use super::store::{self, REPORT};

#[derive(Serialize)]
struct OutputOverview {
    from: String,
    to: String,
    delivery: Delivery,
}

/// The public view of a run's record, which is independent of the stored format.
#[derive(Serialize)]
pub struct RunOverview {
    run: u64,
    name: RunName,
    source: Vmid,
    vmid: Option<Vmid>,
    state: &'static str,
    command: Vec<String>,
    allow: Vec<String>,
    created: i64,
    started: Option<i64>,
    deadline: Option<i64>,
    ended: Option<i64>,
    status: Option<u8>,
    timed_out: bool,
    outputs: Vec<OutputOverview>,
    kept: Option<String>,
    #[serde(skip)]
    pub record: RunRecord,
}

impl From<RunRecord> for RunOverview {
    fn from(record: RunRecord) -> Self {
        let output = |output: &RunOutput| OutputOverview {
            from: display_path(Path::new(&output.guest)),
            to: display_path(Path::new(&output.node)),
            delivery: output.delivery,
        };
        Self {
            run: record.number,
            name: record.name.clone(),
            source: record.source.vmid,
            vmid: record.vmid(),
            state: record.state(),
            command: record.command.clone(),
            allow: record.allow.clone(),
            created: record.created,
            started: record.started,
            deadline: record.deadline.map(|deadline| deadline.time),
            ended: record.ended,
            status: record.status,
            timed_out: record.timed_out,
            outputs: record.outputs.iter().map(output).collect(),
            kept: record.kept.map(|reason| reason.to_string()),
            record,
        }
    }
}

/// The result of `runs list`.
#[derive(Serialize)]
pub struct RunList {
    pub runs: Vec<RunOverview>,
    /// The errors for records that could not be read.
    #[serde(skip)]
    pub unreadable: Vec<anyhow::Error>,
}

impl RunList {
    /// Reads all runs, or only those of one container.
    pub fn read(source: Option<Vmid>) -> Self {
        Self {
            runs: history::list(source).into_iter().map(Into::into).collect(),
            unreadable: store::unreadable(),
        }
    }
}

/// The result of `runs show`.
#[derive(Serialize)]
pub struct RunDetails {
    #[serde(flatten)]
    pub overview: RunOverview,
    pub report: Option<RunReport>,
}

impl RunDetails {
    /// Reads the run with this number or name.
    pub fn read(run: &str) -> Result<Self> {
        let record = history::find(run)?;
        Ok(Self {
            report: store::read(record.number, REPORT)?,
            overview: record.into(),
        })
    }
}

/// The result of `run --detach`.
#[derive(Serialize)]
pub struct RunStarted {
    ok: bool,
    run: u64,
    name: RunName,
    pub vmid: Vmid,
}

impl RunStarted {
    pub fn of(record: &RunRecord) -> Result<Self> {
        Ok(Self {
            ok: true,
            run: record.number,
            name: record.name.clone(),
            vmid: record.vmid().context("the run has no copy")?,
        })
    }
}

/// The report of a run that failed before its command started.
#[derive(Serialize)]
pub struct FailedRunReport {
    errors: [String; 1],
    source: Vmid,
    status: Option<u8>,
}

impl FailedRunReport {
    pub fn new(source: Vmid, error: String) -> Self {
        Self {
            errors: [error],
            source,
            status: None,
        }
    }
}
