//! Findings, the results of checks: what is wrong, where, and how to fix it.

use serde::{Deserialize, Serialize};

pub use super::finding_id::Id;
use super::fix::Fix;
use super::text::sanitize;

/// The severity of a finding, from highest to lowest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Refuse,
    Warn,
    Note,
}

/// One result of a check. The strings are unescaped, and must be escaped for display.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub id: Id,
    pub severity: Severity,
    /// The config or policy key that the finding is about.
    pub key: Option<String>,
    pub file: Option<String>,
    pub line: Option<usize>,
    pub message: String,
    pub because: Option<String>,
    pub fix: Option<Fix>,
}

impl Finding {
    pub fn new(severity: Severity, id: Id, message: impl Into<String>) -> Self {
        let message = message.into();
        Self {
            id,
            severity,
            key: None,
            file: None,
            line: None,
            message,
            because: None,
            fix: None,
        }
    }

    pub fn refuse(id: Id, message: impl Into<String>) -> Self {
        Self::new(Severity::Refuse, id, message)
    }

    pub fn warn(id: Id, message: impl Into<String>) -> Self {
        Self::new(Severity::Warn, id, message)
    }

    pub fn note(id: Id, message: impl Into<String>) -> Self {
        Self::new(Severity::Note, id, message)
    }

    pub fn key(self, key: impl Into<String>) -> Self {
        Self {
            key: Some(key.into()),
            ..self
        }
    }

    pub fn at(self, file: impl Into<String>, line: Option<usize>) -> Self {
        Self {
            file: Some(file.into()),
            line,
            ..self
        }
    }

    pub fn because(self, because: impl Into<String>) -> Self {
        Self {
            because: Some(because.into()),
            ..self
        }
    }

    pub fn fix(self, fix: impl Into<Fix>) -> Self {
        Self {
            fix: Some(fix.into()),
            ..self
        }
    }

    pub fn refuses(&self) -> bool {
        self.severity == Severity::Refuse
    }
}

/// Whether a set of findings allows the container to start.
#[must_use]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Start,
    Refuse,
}

impl Verdict {
    pub fn of(findings: &[Finding]) -> Self {
        if findings.iter().any(Finding::refuses) {
            Self::Refuse
        } else {
            Self::Start
        }
    }
}

impl Finding {
    /// Formats the finding as its message, followed by the indented location, cause and fix. The
    /// lines are escaped for display.
    pub fn lines(&self) -> Vec<String> {
        let prefix = match self.severity {
            Severity::Refuse => "",
            Severity::Warn => "warning: ",
            Severity::Note => "note: ",
        };
        let mut lines = vec![format!("{prefix}{}", sanitize(&self.message))];
        let because_names = |file: &str| {
            self.because
                .as_ref()
                .is_some_and(|text| text.contains(file))
        };
        if self.severity != Severity::Note
            && let Some(file) = &self.file
            && !because_names(file)
        {
            let line = self.line.map(|line| format!(":{line}")).unwrap_or_default();
            lines.push(format!("  where:   {}{line}", sanitize(file)));
        }
        if let Some(because) = &self.because {
            lines.push(format!("  because: {}", sanitize(because)));
        }
        // Only a fix may span several lines. Each is indented so that it cannot be mistaken for
        // other output.
        for (at, step) in self.fix.iter().flat_map(|fix| &fix.steps).enumerate() {
            let label = if at == 0 { "fix:" } else { "" };
            lines.push(format!("  {label:9}{}", sanitize(&step.to_string())));
        }
        lines
    }
}

/// Formats a headline followed by the findings, highest severity first.
pub fn report(headline: &str, findings: &[Finding]) -> Vec<String> {
    let mut findings: Vec<_> = findings.iter().collect();
    findings.sort_by_key(|finding| finding.severity);
    let details = findings
        .into_iter()
        .flat_map(Finding::lines)
        .map(|line| format!("  {line}"));
    [sanitize(headline)].into_iter().chain(details).collect()
}
