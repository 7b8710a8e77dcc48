//! Findings, the results of checks: what is wrong, where, and how to fix it.

use serde::{Deserialize, Serialize};

pub use super::finding_id::Id;
use super::fix::Fix;
use super::text::{sanitize, sanitize_for_log};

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

    /// Returns whether both findings report the same problem, wherever in a file it is.
    pub fn has_same_cause(&self, other: &Self) -> bool {
        self.id == other.id && self.message == other.message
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
        lines.extend(self.details());
        lines
    }

    /// Returns `file:line`, unless the finding is a note or its cause already contains the path.
    /// Only the path is compared, so the result does not depend on the wording of the cause.
    fn location(&self) -> Option<String> {
        let file = self.file.as_ref()?;
        let is_repeated = self
            .because
            .as_ref()
            .is_some_and(|text| text.contains(file));
        if self.severity == Severity::Note || is_repeated {
            return None;
        }
        let line = self.line.map(|line| format!(":{line}")).unwrap_or_default();
        Some(format!("{file}{line}"))
    }

    /// Formats the indented location, cause and fix. The lines are escaped for display.
    pub fn details(&self) -> Vec<String> {
        let mut lines = Vec::new();
        if let Some(location) = self.location() {
            lines.push(format!("  where:   {}", sanitize(&location)));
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

/// Formats the refusals, with their causes and fixes, as one line that is safe to log.
pub fn refusal_summary(findings: &[Finding]) -> String {
    let mut parts = Vec::new();
    for finding in findings.iter().filter(|finding| finding.refuses()) {
        parts.push(finding.message.clone());
        parts.extend(
            finding
                .because
                .iter()
                .map(|text| format!("because: {text}")),
        );
        for (at, step) in finding.fix.iter().flat_map(|fix| &fix.steps).enumerate() {
            let label = if at == 0 { "fix: " } else { "" };
            parts.push(format!("{label}{step}"));
        }
    }
    let parts: Vec<_> = parts
        .iter()
        .map(|part| sanitize_for_log(sanitize(part).trim()))
        .collect();
    parts.join("; ")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::command;

    #[test]
    fn a_summary_has_the_cause_and_fix_of_refusals_only() {
        let findings = [
            Finding::warn(Id::Ipv6, "harmless").fix("ignore it"),
            Finding::refuse(Id::Policy, "first")
                .at("/file", Some(1))
                .because("a cause")
                .fix(Fix::from(command!["true"]).and("or wait")),
            Finding::refuse(Id::Error, "warning: second"),
        ];
        assert_eq!(
            refusal_summary(&findings),
            "first; because: a cause; fix: true; or wait; warning: second"
        );
    }
}
