//! `agentguard doctor`

use anyhow::Result;

use agentguard_admin::doctor::doctor;
use agentguard_plan::model::finding::report;
use agentguard_plan::model::text::count;

use super::output::{OutputFormat, Passed, coloured};

pub fn run(out: OutputFormat) -> Result<Passed> {
    let result = doctor()?;
    let headline = if result.passed {
        "Found no problems".into()
    } else {
        format!("Found {}", count(result.problems as u64, "problem"))
    };
    let mut lines = report(&headline, &result.findings);
    lines[0] = coloured(headline, result.passed);
    out.show(&result, lines)?;
    Ok(Passed(result.passed))
}
