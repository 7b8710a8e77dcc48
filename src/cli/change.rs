//! Progress display, confirmation prompts and reporting, shared by the commands that make changes.

use std::io::{BufRead, IsTerminal, Read, Write};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use agentguard_admin::change::steps::{Operator, Steps};
use agentguard_admin::change::summary::Summary;
use agentguard_admin::platform::LocalNode;
use agentguard_plan::model::finding::{Finding, Verdict, report};
use agentguard_plan::model::text::sanitize;
use agentguard_pve::id::Vmid;
use agentguard_sys::run;

use super::credentials::redact_arguments;
use super::output::{
    AlreadyReported, ErrorReport, OutputFormat, Passed, coloured, print, print_error,
};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Args, Clone, Copy)]
pub struct ChangeMode {
    /// Show what would be done, without changing anything
    #[arg(long)]
    pub dry_run: bool,
    /// Do not ask for confirmation
    #[arg(long, short)]
    pub yes: bool,
}

/// An [`Operator`] that shows progress and asks for confirmation on the terminal.
struct TerminalOperator {
    /// Hidden unless standard error is a terminal.
    spinner: ProgressBar,
    mode: ChangeMode,
    out: OutputFormat,
}

impl Operator for TerminalOperator {
    fn show_progress(&self, step: &str) {
        self.spinner.set_message(sanitize(step));
        if !self.spinner.is_hidden() {
            self.spinner.enable_steady_tick(Duration::from_millis(100));
        }
    }

    fn show_done(&self, step: &str) {
        if !self.out.json {
            let label = if self.mode.dry_run { "would" } else { "done:" };
            self.spinner
                .suspend(|| print([format!("{label} {}", sanitize(step))]));
        }
    }

    fn confirm(&self, question: &str) -> Result<()> {
        if self.mode.yes {
            return Ok(());
        }
        ensure!(
            std::io::stdin().is_terminal(),
            "{question} Nothing was changed; add --yes to confirm"
        );
        let answer = self.spinner.suspend(|| {
            let _ = write!(std::io::stderr(), "{} [y/N] ", sanitize(question));
            run::with_timeout(ANSWER_TIMEOUT, || {
                let mut answer = String::new();
                std::io::stdin()
                    .lock()
                    .take(100)
                    .read_line(&mut answer)
                    .map(|_| answer)
            })
        })??;
        if !["y", "yes"].contains(&&*answer.trim().to_lowercase()) {
            bail!("nothing was changed");
        }
        Ok(())
    }
}

/// The result of a change or of a dry run, with its steps and findings.
pub struct ChangeOutcome<T> {
    pub result: T,
    dry_run: bool,
    steps: Vec<String>,
    pub findings: Vec<Finding>,
}

/// The JSON document for a change.
#[derive(Serialize)]
pub struct ChangeReport<'a, T> {
    pub ok: bool,
    dry_run: bool,
    changed: bool,
    message: String,
    steps: &'a [String],
    pub findings: Vec<Finding>,
    #[serde(flatten)]
    result: &'a T,
}

/// The JSON document for one of several containers.
#[derive(Serialize)]
struct ContainerReport<'a, T> {
    vmid: Vmid,
    #[serde(flatten)]
    change: Option<ChangeReport<'a, T>>,
    #[serde(flatten)]
    error: Option<ErrorReport>,
}

/// The JSON document for a change to several containers.
#[derive(Serialize)]
struct BatchReport<'a, T> {
    ok: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    containers: Vec<ContainerReport<'a, T>>,
}

/// Runs `work` while showing its progress, and returns the outcome for the caller to report.
pub fn execute<T>(
    mode: ChangeMode,
    out: OutputFormat,
    work: impl FnOnce(&mut Steps) -> Result<T>,
) -> Result<ChangeOutcome<T>> {
    // `wide_msg` truncates a long message to one line.
    let style = ProgressStyle::with_template("{spinner} {wide_msg}")?;
    let terminal = TerminalOperator {
        spinner: ProgressBar::new_spinner().with_style(style),
        mode,
        out,
    };
    let mut steps = Steps::new(&LocalNode, mode.dry_run, &terminal);
    let result = work(&mut steps);
    terminal.spinner.finish_and_clear();
    Ok(ChangeOutcome {
        result: result?,
        dry_run: mode.dry_run,
        steps: steps.done,
        findings: steps.findings,
    })
}

impl<T: Summary> ChangeOutcome<T> {
    /// Returns whether no finding refused the change.
    pub fn passed(&self) -> bool {
        Verdict::of(&self.findings) == Verdict::Start
    }

    /// Builds the JSON report.
    pub fn report(&self) -> ChangeReport<'_, T> {
        ChangeReport {
            ok: self.passed(),
            dry_run: self.dry_run,
            changed: !self.steps.is_empty(),
            message: self.result.summary(),
            steps: &self.steps,
            findings: self.findings.clone(),
            result: &self.result,
        }
    }

    /// Returns the closing lines of the text report. The steps are omitted, because they were
    /// printed as they completed.
    pub fn lines(&self) -> Vec<String> {
        let message = &self.result.summary();
        let would_change = self.dry_run && !self.steps.is_empty() && self.passed();
        let mut lines = report(
            if would_change {
                "a dry run; nothing was changed"
            } else {
                message
            },
            &self.findings,
        );
        lines[0] = coloured(std::mem::take(&mut lines[0]), self.passed());
        lines
    }
}

/// Runs a change, and prints the report.
pub fn run<T: Summary>(
    mode: ChangeMode,
    out: OutputFormat,
    work: impl FnOnce(&mut Steps) -> Result<T>,
) -> Result<Passed> {
    let outcome = execute(mode, out, work)?;
    out.show(&outcome.report(), outcome.lines())?;
    Ok(Passed(outcome.passed()))
}

/// Applies the same change to several containers. A failure for one container does not stop the
/// others.
pub fn run_each<T: Summary>(
    vmids: &[Vmid],
    mode: ChangeMode,
    out: OutputFormat,
    work: impl Fn(&mut Steps, Vmid) -> Result<T>,
) -> Result<Passed> {
    let mut outcomes = Vec::new();
    for &vmid in vmids {
        if !out.json && vmids.len() > 1 {
            print([format!("CT {vmid}:")]);
        }
        let outcome = execute(mode, out, |steps| work(steps, vmid));
        match &outcome {
            _ if out.json => {}
            Ok(outcome) => print(outcome.lines()),
            Err(error) => print_error(error),
        }
        outcomes.push(outcome);
    }
    let errors: Vec<_> = outcomes
        .iter()
        .filter_map(|outcome| outcome.as_ref().err())
        .collect();
    let causes: Vec<_> = errors.iter().map(|error| format!("{error:#}")).collect();
    let passed = outcomes
        .iter()
        .all(|outcome| outcome.as_ref().is_ok_and(ChangeOutcome::passed));
    let containers = vmids
        .iter()
        .zip(&outcomes)
        .map(|(&vmid, outcome)| ContainerReport {
            vmid,
            change: outcome.as_ref().ok().map(ChangeOutcome::report),
            error: outcome
                .as_ref()
                .err()
                .map(|error| ErrorReport::new(&format!("{error:#}"))),
        });
    let report = BatchReport {
        ok: passed,
        error: (!causes.is_empty()).then(|| redact_arguments(&causes.join("; "))),
        containers: containers.collect(),
    };
    out.show(&report, [])?;
    if out.json {
        errors.iter().copied().for_each(print_error);
    }
    if errors.is_empty() {
        Ok(Passed(passed))
    } else {
        Err(AlreadyReported.into())
    }
}
