//! The steps of one change, so that a dry run can name them and a failure can say how far it got.

use anyhow::{Result, anyhow};
use serde_json::{Map, Value};

use agentguard_plan::model::finding::{Finding, Id};

/// The person at the terminal, or the flags that stand in for them.
pub trait Operator {
    fn show_progress(&self, what: &str);
    fn show_done(&self, what: &str);
    /// Fails unless they agree.
    fn confirm(&self, question: &str) -> Result<()>;
}

struct Unattended;

impl Operator for Unattended {
    fn show_progress(&self, _: &str) {}

    fn show_done(&self, _: &str) {}

    fn confirm(&self, question: &str) -> Result<()> {
        Err(anyhow!("nobody can answer: {question}"))
    }
}

pub struct Steps<'a> {
    pub dry_run: bool,
    operator: &'a dyn Operator,
    /// What was done, or would be. Each reads as an order: "take snapshot x".
    pub done: Vec<String>,
    /// One that refuses makes the exit status 1.
    pub findings: Vec<Finding>,
    /// More fields of the JSON report, such as the name of a new snapshot.
    pub fields: Map<String, Value>,
}

impl<'a> Steps<'a> {
    pub fn new(dry_run: bool, operator: &'a dyn Operator) -> Self {
        Self {
            dry_run,
            operator,
            done: Vec::new(),
            findings: Vec::new(),
            fields: Map::new(),
        }
    }

    /// Returns steps for work whose details are not shown.
    pub fn silent() -> Self {
        Self::new(false, &Unattended)
    }

    pub fn set_field(&mut self, key: &str, value: impl Into<Value>) {
        self.fields.insert(key.into(), value.into());
    }

    fn finish(&mut self, what: String) {
        self.operator.show_done(&what);
        self.done.push(what);
    }

    /// None in a dry run.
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

    /// Its error does not name the earlier steps, for a caller that undoes them.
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

    /// For a step that the change can do without.
    pub fn try_run(
        &mut self,
        what: impl Into<String>,
        fix: &str,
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

    pub fn confirm(&self, question: &str) -> Result<()> {
        if self.dry_run {
            Ok(())
        } else {
            self.operator.confirm(question)
        }
    }

    /// Keeps those of the findings that refuse. True if there were any.
    #[must_use]
    pub fn refused_by(&mut self, findings: impl IntoIterator<Item = Finding>) -> bool {
        let before = self.findings.len();
        self.findings
            .extend(findings.into_iter().filter(Finding::refuses));
        self.findings.len() > before
    }
}
