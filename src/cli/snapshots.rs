//! `agentguard snapshots`

use anyhow::Result;
use serde::Serialize;
use serde_json::json;

use agentguard_guard::gather;
use agentguard_plan::judge::snapshots::{Role, is_complete, taken_at};
use agentguard_pve::id::Vmid;

use super::output::{Output, Passed, local_time, table, word};

/// One snapshot in the output of `agentguard snapshots`.
#[derive(Serialize)]
struct Listed<'a> {
    name: &'a str,
    time: Option<i64>,
    role: Role,
    complete: bool,
    description: String,
}

pub fn list(vmid: Vmid, out: Output) -> Result<Passed> {
    let config = gather::container(vmid)?.config;
    let mut all: Vec<_> = config
        .snapshots
        .iter()
        .map(|(name, snapshot)| Listed {
            name,
            time: taken_at(snapshot),
            role: Role::of(name),
            complete: is_complete(snapshot),
            description: String::from_utf8_lossy(&snapshot.notes)
                .lines()
                .next()
                .unwrap_or_default()
                .into(),
        })
        .collect();
    all.sort_by_key(|snapshot| (snapshot.time, snapshot.role != Role::Base));
    let row = |snapshot: &Listed| {
        let role = if snapshot.complete {
            word(snapshot.role)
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
