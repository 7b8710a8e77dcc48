//! `agentguard snapshots`

use anyhow::Result;

use agentguard_admin::snapshots::{self, SnapshotRow};
use agentguard_pve::id::Vmid;

use super::output::{OutputFormat, Passed, local_time, serialized_name, table};

pub fn list(vmid: Vmid, out: OutputFormat) -> Result<Passed> {
    let list = snapshots::list(vmid)?;
    let all = &list.snapshots;
    let row = |snapshot: &SnapshotRow| {
        let role = if snapshot.complete {
            serialized_name(snapshot.role)
        } else {
            "incomplete".into()
        };
        [
            snapshot.name.clone(),
            snapshot.time.map(local_time).unwrap_or_default(),
            role,
            snapshot.description.clone(),
        ]
    };
    let lines = if all.is_empty() {
        vec![format!("CT {vmid} has no snapshots")]
    } else {
        table(
            ["NAME", "TAKEN", "ROLE", "DESCRIPTION"],
            all.iter().map(row),
        )
    };
    out.show(&list, lines)?;
    Ok(Passed(true))
}
