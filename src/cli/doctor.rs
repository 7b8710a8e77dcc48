//! `agentguard doctor`

use anyhow::Result;
use serde_json::json;

use agentguard_admin::doctor::doctor;
use agentguard_plan::model::finding::{Severity, report};
use agentguard_plan::model::text::count;

use super::output::{OutputFormat, Passed, coloured};

pub fn run(out: OutputFormat) -> Result<Passed> {
    let findings = doctor()?;
    let problems = findings
        .iter()
        .filter(|finding| finding.severity != Severity::Note)
        .count() as u64;
    let headline = if problems == 0 {
        "Found no problem".into()
    } else {
        format!("Found {}", count(problems, "problem"))
    };
    let mut lines = report(&headline, &findings);
    lines[0] = coloured(headline, problems == 0);
    out.show(
        json!({ "passed": problems == 0, "findings": findings }),
        lines,
    )?;
    Ok(Passed(problems == 0))
}
