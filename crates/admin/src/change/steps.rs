//! Tracks the steps of a change, so that a dry run can list them and an error can report which ones
//! completed.

use anyhow::{Result, anyhow};

use agentguard_plan::model::finding::{Finding, Id};
use agentguard_plan::model::fix::Fix;

use crate::platform::LocalNode;

/// The user interface of a command: the person at the terminal, or the flags that answer for them.
pub trait Operator {
    fn show_progress(&self, what: &str);
    fn show_done(&self, what: &str);
    /// Asks for confirmation, and fails unless it is given.
    fn confirm(&self, question: &str) -> Result<()>;
}

struct Unattended;

impl Operator for Unattended {
    fn show_progress(&self, _: &str) {}

    fn show_done(&self, _: &str) {}

    fn confirm(&self, question: &str) -> Result<()> {
        Err(anyhow!(
            "cannot ask for confirmation in an unattended operation: {question}"
        ))
    }
}

/// Runs the steps of a command, and collects its findings.
pub struct Steps<'a, P = LocalNode> {
    /// The node that the command reads and changes.
    pub platform: &'a P,
    pub dry_run: bool,
    operator: &'a dyn Operator,
    /// The steps that were done, or would be in a dry run. Each is an imperative, such as "take
    /// snapshot x".
    pub done: Vec<String>,
    /// The findings to report. Any refusal makes the exit status 1.
    pub findings: Vec<Finding>,
}

impl Steps<'_> {
    /// Returns steps for work on the local node whose details are not shown.
    pub fn silent() -> Self {
        Self::new(&LocalNode, false, &Unattended)
    }
}

impl<'a, P> Steps<'a, P> {
    pub fn new(platform: &'a P, dry_run: bool, operator: &'a dyn Operator) -> Self {
        Self {
            platform,
            dry_run,
            operator,
            done: Vec::new(),
            findings: Vec::new(),
        }
    }

    /// Returns the operator, for a step that reports its own progress.
    pub fn operator(&self) -> &'a dyn Operator {
        self.operator
    }

    fn finish(&mut self, what: String) {
        self.operator.show_done(&what);
        self.done.push(what);
    }

    /// Runs one step. On failure, the error lists the steps already done. In a dry run, skips
    /// `work` and returns `None`.
    pub fn run<T>(
        &mut self,
        what: impl Into<String>,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<Option<T>> {
        self.run_bare(what, work)
            .map_err(|error| match &self.done[..] {
                [] => error,
                done => anyhow!(
                    "{error}; these steps were done and stay: {}",
                    done.join("; ")
                ),
            })
    }

    /// Like [`Self::run`], but the error does not list the earlier steps. For callers that undo
    /// them.
    pub fn run_bare<T>(
        &mut self,
        what: impl Into<String>,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<Option<T>> {
        let what = what.into();
        self.operator.show_progress(&what);
        let outcome = (!self.dry_run)
            .then(work)
            .transpose()
            .map_err(|error| anyhow!("cannot {what}: {error:#}"))?;
        self.finish(what);
        Ok(outcome)
    }

    /// Runs an optional step. A failure becomes a warning with `fix` as its suggested fix.
    pub fn try_run(
        &mut self,
        what: impl Into<String>,
        fix: impl Into<Fix>,
        work: impl FnOnce() -> Result<()>,
    ) {
        let what = what.into();
        self.operator.show_progress(&what);
        let outcome = if self.dry_run { Ok(()) } else { work() };
        match outcome {
            Ok(()) => self.finish(what),
            Err(error) => {
                let finding = Finding::warn(Id::Step, format!("could not {what}"));
                self.findings
                    .push(finding.because(format!("{error:#}")).fix(fix));
            }
        }
    }

    /// Asks for confirmation, except in a dry run.
    pub fn confirm(&self, question: &str) -> Result<()> {
        if self.dry_run {
            Ok(())
        } else {
            self.operator.confirm(question)
        }
    }

    /// Records the refusals among `findings`, and returns whether there were any.
    #[must_use]
    pub fn refused_by(&mut self, findings: impl IntoIterator<Item = Finding>) -> bool {
        let before = self.findings.len();
        self.findings
            .extend(findings.into_iter().filter(Finding::refuses));
        self.findings.len() > before
    }
}
