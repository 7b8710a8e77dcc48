//! What a check has to say: what is wrong, where, and how to fix it.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Refuse,
    Warn,
    Note,
}

/// Texts are raw here. Whatever shows them escapes them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    /// Stable, for scripts.
    pub id: String,
    pub severity: Severity,
    /// The config or policy key that decides.
    pub key: Option<String>,
    pub file: Option<String>,
    pub line: Option<usize>,
    pub message: String,
    pub because: Option<String>,
    pub fix: Option<String>,
}

impl Finding {
    pub fn new(severity: Severity, id: &str, message: impl Into<String>) -> Self {
        let message = message.into();
        Self { id: id.into(), severity, key: None, file: None, line: None, message, because: None, fix: None }
    }

    pub fn refuse(id: &str, message: impl Into<String>) -> Self {
        Self::new(Severity::Refuse, id, message)
    }

    pub fn warn(id: &str, message: impl Into<String>) -> Self {
        Self::new(Severity::Warn, id, message)
    }

    pub fn note(id: &str, message: impl Into<String>) -> Self {
        Self::new(Severity::Note, id, message)
    }

    pub fn key(self, key: impl Into<String>) -> Self {
        Self { key: Some(key.into()), ..self }
    }

    pub fn at(self, file: impl Into<String>, line: Option<usize>) -> Self {
        Self { file: Some(file.into()), line, ..self }
    }

    pub fn because(self, because: impl Into<String>) -> Self {
        Self { because: Some(because.into()), ..self }
    }

    pub fn fix(self, fix: impl Into<String>) -> Self {
        Self { fix: Some(fix.into()), ..self }
    }

    pub fn refuses(&self) -> bool {
        self.severity == Severity::Refuse
    }
}

#[must_use]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Start,
    Refuse,
}

impl Verdict {
    pub fn of(findings: &[Finding]) -> Self {
        if findings.iter().any(Finding::refuses) { Self::Refuse } else { Self::Start }
    }
}
