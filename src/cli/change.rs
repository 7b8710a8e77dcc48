//! What the commands that change something have in common: progress, questions and the report.

use std::io::{BufRead, IsTerminal, Read, Write};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::Args;
use indicatif::ProgressBar;
use serde_json::{Value, json};

use super::output::{Output, Passed, coloured, complain, print};
use crate::commands::steps::{Operator, Steps};
use crate::model::finding::{Finding, Verdict, report};
use crate::model::text::plain;
use crate::pve::id::Vmid;
use crate::sys::run;

const ANSWER_PATIENCE: Duration = Duration::from_secs(300);

#[derive(Args, Clone, Copy)]
pub struct Mode {
    /// Say what would be done, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Do not ask before destroying anything
    #[arg(long, short)]
    pub yes: bool,
}

struct Terminal {
    /// Draws nothing unless standard error is a terminal.
    spinner: ProgressBar,
    yes: bool,
}

impl Operator for Terminal {
    fn show_progress(&self, what: &str) {
        self.spinner.set_message(plain(what));
        if !self.spinner.is_hidden() {
            self.spinner.enable_steady_tick(Duration::from_millis(100));
        }
    }

    fn confirm(&self, question: &str) -> Result<()> {
        if self.yes {
            return Ok(());
        }
        ensure!(std::io::stdin().is_terminal(), "{question} Nothing was changed; add --yes to agree");
        let answer = self.spinner.suspend(|| {
            let _ = write!(std::io::stderr(), "{} [y/N] ", plain(question));
            run::within(ANSWER_PATIENCE, || {
                let mut answer = String::new();
                std::io::stdin().lock().take(100).read_line(&mut answer).map(|_| answer)
            })
        })??;
        if !["y", "yes"].contains(&&*answer.trim().to_lowercase()) {
            bail!("nothing was changed");
        }
        Ok(())
    }
}

/// A change that was made, or would be.
pub struct Outcome<T> {
    pub result: T,
    dry_run: bool,
    steps: Vec<String>,
    findings: Vec<Finding>,
}

pub fn make<T>(mode: Mode, work: impl FnOnce(&mut Steps) -> Result<T>) -> Result<Outcome<T>> {
    let terminal = Terminal { spinner: ProgressBar::new_spinner(), yes: mode.yes };
    let mut steps = Steps::new(mode.dry_run, &terminal);
    let result = work(&mut steps);
    terminal.spinner.finish_and_clear();
    Ok(Outcome { result: result?, dry_run: mode.dry_run, steps: steps.done, findings: steps.findings })
}

impl<T> Outcome<T> {
    pub fn passed(&self) -> bool {
        Verdict::of(&self.findings) == Verdict::Start
    }

    pub fn json(&self, message: &str) -> Value {
        json!({
            "ok": self.passed(),
            "dry_run": self.dry_run,
            "changed": !self.steps.is_empty(),
            "message": message,
            "steps": self.steps,
            "findings": self.findings,
        })
    }

    pub fn lines(&self, message: &str) -> Vec<String> {
        let label = if self.dry_run { "would" } else { "done:" };
        let mut lines: Vec<_> = self.steps.iter().map(|step| format!("{label} {}", plain(step))).collect();
        let foreseen = self.dry_run && !self.steps.is_empty() && self.passed();
        let mut rest =
            report(if foreseen { "a dry run; nothing was changed" } else { message }, &self.findings);
        rest[0] = coloured(std::mem::take(&mut rest[0]), self.passed());
        lines.extend(rest);
        lines
    }
}

/// For a change whose result is its message.
pub fn run(mode: Mode, out: Output, work: impl FnOnce(&mut Steps) -> Result<String>) -> Result<Passed> {
    let outcome = make(mode, work)?;
    out.show(outcome.json(&outcome.result), outcome.lines(&outcome.result))?;
    Ok(Passed(outcome.passed()))
}

/// The same change to several containers. One that fails does not stop the rest.
pub fn run_each(
    vmids: &[Vmid],
    mode: Mode,
    out: Output,
    work: fn(&mut Steps, Vmid) -> Result<String>,
) -> Result<Passed> {
    let mut reports = Vec::new();
    let mut errors = Vec::new();
    let mut passed = true;
    for &vmid in vmids {
        match make(mode, |steps| work(steps, vmid)) {
            Ok(outcome) => {
                passed &= outcome.passed();
                if !out.json {
                    print((vmids.len() > 1).then(|| format!("CT {vmid}:")));
                    print(outcome.lines(&outcome.result));
                }
                let mut report = outcome.json(&outcome.result);
                report["vmid"] = json!(vmid);
                reports.push(report);
            }
            Err(error) => errors.push(error),
        }
    }
    if !reports.is_empty() {
        out.show(json!({ "containers": reports }), [])?;
    }
    let last = errors.pop();
    errors.iter().for_each(complain);
    last.map_or(Ok(Passed(passed)), Err)
}
