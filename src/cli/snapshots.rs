//! `agentguard snapshots`

use anyhow::Result;
use serde::Serialize;
use serde_json::json;

use agentguard_guard::gather;
use agentguard_plan::judge::snapshots::{SnapshotRole, is_complete, taken_at};
use agentguard_pve::id::Vmid;

use super::output::{OutputFormat, Passed, local_time, serialized_name, table};

/// One snapshot in the output of `agentguard snapshots`.
#[derive(Serialize)]
struct SnapshotRow<'a> {
    name: &'a str,
    time: Option<i64>,
    role: SnapshotRole,
    complete: bool,
    description: String,
}

pub fn list(vmid: Vmid, out: OutputFormat) -> Result<Passed> {
    let config = gather::container(vmid)?.config;
    let mut all: Vec<_> = config
        .snapshots
        .iter()
        .map(|(name, snapshot)| SnapshotRow {
            name,
            time: taken_at(snapshot),
            role: SnapshotRole::of(name),
            complete: is_complete(snapshot),
            description: String::from_utf8_lossy(&snapshot.notes)
                .lines()
                .next()
                .unwrap_or_default()
                .into(),
        })
        .collect();
    all.sort_by_key(|snapshot| (snapshot.time, snapshot.role != SnapshotRole::Base));
    let row = |snapshot: &SnapshotRow| {
        let role = if snapshot.complete {
            serialized_name(snapshot.role)
        } else {
            "incomplete".into()
        };
        [
            snapshot.name.into(),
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
    out.show(json!({ "vmid": vmid, "snapshots": all }), lines)?;
    Ok(Passed(true))
}
