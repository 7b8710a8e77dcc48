//! `agentguard check`

use anyhow::Result;
use serde_json::json;

use super::output::{Output, Passed, coloured};
use crate::guard::assess::Assessment;
use crate::guard::gather::{Container, Node};
use crate::model::finding::{Verdict, report};
use crate::model::text::join;
use crate::pve::id::Vmid;

pub fn run(vmid: Vmid, out: Output) -> Result<Passed> {
    let (node, container) = (Node::gather()?, Container::gather(vmid)?);
    let assessment = Assessment::of_start(&node, &container, &container.config.next_start())?;
    let (verdict, Assessment { findings, network, snapshots, .. }) = (assessment.verdict(), assessment);
    let starts = verdict == Verdict::Start;
    let mut lines =
        report(&format!("CT {vmid} would {}", if starts { "start" } else { "be refused" }), &findings);
    lines[0] = coloured(std::mem::take(&mut lines[0]), starts);
    if starts {
        lines.push(format!("network:  {}", network.summary()));
        lines.push(format!("snapshot: {}", snapshots.take.as_deref().unwrap_or("none")));
        lines.extend((!snapshots.prune.is_empty()).then(|| format!("delete:   {}", join(&snapshots.prune))));
    }
    let plan = starts.then(|| json!({ "network": network, "snapshots": snapshots }));
    out.show(json!({ "vmid": vmid, "verdict": verdict, "findings": findings, "plan": plan }), lines)?;
    Ok(Passed(starts))
}
