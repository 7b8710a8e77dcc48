//! `agentguard check`

use anyhow::Result;
use serde_json::json;

use agentguard_admin::change::settings::broken_nat;
use agentguard_admin::host_firewall::nat;
use agentguard_guard::gather;
use agentguard_guard::node::proxmox::pools;
use agentguard_plan::judge::assess::Assessment;
use agentguard_plan::model::finding::{Finding, Id, Verdict, report};
use agentguard_plan::model::text::join;
use agentguard_pve::id::Vmid;

use super::output::{OutputFormat, Passed, coloured};

pub fn run(vmid: Vmid, out: OutputFormat) -> Result<Passed> {
    let container = gather::container(vmid)?;
    let node = gather::node()?;
    let start = gather::start_facts(&node, &container);
    let section = container.config.next_start();
    let mut assessment = Assessment::of_start(&node, &container, &section, &start);
    if assessment.snapshots.take.is_some() {
        match pools::survey([&section], &node.storages) {
            Ok(usages) => assessment.predict_free_space(&container, &section, &usages, start.now),
            Err(error) => {
                let finding = Finding::warn(
                    Id::Unchecked,
                    "could not check the free space for a snapshot",
                );
                let fix = "check the storage with `pvesm status`";
                assessment
                    .findings
                    .push(finding.because(format!("{error:#}")).fix(fix));
            }
        }
    }
    let Assessment {
        mut findings,
        network,
        snapshots,
        ..
    } = assessment;
    findings.extend(broken_nat(&node, vmid, &section, nat::needs_conntrack_zone));
    let verdict = Verdict::of(&findings);
    let starts = verdict == Verdict::Start;
    let mut lines = report(
        &format!(
            "CT {vmid} would {}",
            if starts { "start" } else { "be refused" }
        ),
        &findings,
    );
    lines[0] = coloured(std::mem::take(&mut lines[0]), starts);
    if starts {
        lines.push(format!("network:  {}", network.summary()));
        lines.push(format!(
            "snapshot: {}",
            snapshots.take.as_deref().unwrap_or("none")
        ));
        if !snapshots.prune.is_empty() {
            lines.push(format!("delete:   {}", join(&snapshots.prune)));
        }
    }
    let plan = starts.then(|| json!({ "network": network, "snapshots": snapshots }));
    out.show(
        json!({ "vmid": vmid, "verdict": verdict, "findings": findings, "plan": plan }),
        lines,
    )?;
    Ok(Passed(starts))
}
