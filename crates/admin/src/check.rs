//! The `check` command. Predicts whether a container would be allowed to start.

use agentguard_guard::gather;
use agentguard_guard::node::proxmox::pools;
use agentguard_plan::judge::assess::Assessment;
use agentguard_plan::model::finding::{Finding, Id, Verdict};
use agentguard_plan::model::plan::{NetworkPlan, SnapshotPlan};
use agentguard_pve::id::Vmid;
use anyhow::Result;
use serde::Serialize;

use crate::change::settings::broken_nat;
use crate::host_firewall::nat;

/// What a start would apply.
#[derive(Serialize)]
pub struct StartPlan {
    pub network: NetworkPlan,
    pub snapshots: SnapshotPlan,
}

/// The result of `check`.
#[derive(Serialize)]
pub struct CheckResult {
    pub vmid: Vmid,
    pub verdict: Verdict,
    pub findings: Vec<Finding>,
    /// `None` if the start would be refused.
    pub plan: Option<StartPlan>,
}

/// Assesses the container's next start, without changing anything.
pub fn check(vmid: Vmid) -> Result<CheckResult> {
    let container = gather::container(vmid)?;
    let node = gather::node()?;
    let start = gather::start_facts(&node, &container);
    let section = container.config.next_start();
    let mut assessment = Assessment::of_start(&node, &container, &section, &start);
    if assessment.snapshots.take.is_some() {
        match pools::usage_of_sections([&section], &node.storages) {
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
    let plan = (verdict == Verdict::Start).then_some(StartPlan { network, snapshots });
    Ok(CheckResult {
        vmid,
        verdict,
        findings,
        plan,
    })
}
