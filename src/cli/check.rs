//! `agentguard check`

use anyhow::Result;

use agentguard_admin::check::{StartPlan, check};
use agentguard_plan::model::finding::{Verdict, report};
use agentguard_plan::model::text::join;
use agentguard_pve::id::Vmid;

use super::output::{OutputFormat, Passed, coloured};

pub fn run(vmid: Vmid, out: OutputFormat) -> Result<Passed> {
    let result = check(vmid)?;
    let starts = result.verdict == Verdict::Start;
    let mut lines = report(
        &format!(
            "CT {vmid} would {}",
            if starts { "start" } else { "be refused" }
        ),
        &result.findings,
    );
    lines[0] = coloured(std::mem::take(&mut lines[0]), starts);
    if let Some(StartPlan { network, snapshots }) = &result.plan {
        lines.push(format!("network:  {}", network.summary()));
        lines.push(format!(
            "snapshot: {}",
            snapshots.take.as_deref().unwrap_or("none")
        ));
        if !snapshots.prune.is_empty() {
            lines.push(format!("delete:   {}", join(&snapshots.prune)));
        }
    }
    out.show(&result, lines)?;
    Ok(Passed(starts))
}
