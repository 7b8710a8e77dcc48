//! `agentguard pending`

use anyhow::Result;
use clap::Args;

use agentguard_plan::model::text::{join, sanitize, shell_quote};
use agentguard_pve::id::Vmid;
use agentguard_sandbox::pending::{self, PendingTarget};

use super::change::{self, ChangeMode};
use super::output::{OutputFormat, Passed, local_time, table};

#[derive(Args)]
pub struct PendingArgs {
    /// Show only this container
    vmid: Option<Vmid>,
    /// Stop listing this target, even if it is denied again; it stays blocked
    #[arg(long, value_name = "TARGET", requires = "vmid")]
    dismiss: Option<String>,
    #[command(flatten)]
    mode: ChangeMode,
}

fn row(vmid: Vmid, pending: &PendingTarget) -> [String; 7] {
    let (label, option) = if pending.inbound {
        ("inbound ", "--inbound ")
    } else {
        ("", "")
    };
    let command = pending.allow.as_ref().map_or("-".into(), |entry| {
        format!("agentguard allow {vmid} {option}{}", shell_quote(entry))
    });
    [
        vmid.to_string(),
        sanitize(&format!("{label}{}", pending.target)),
        pending.count.to_string(),
        local_time(pending.first),
        local_time(pending.last),
        match &pending.runs[..] {
            [] => "-".into(),
            [_, .., before_last, last] if pending.runs.len() > 3 => {
                format!("{before_last}, {last} and {} more", pending.runs.len() - 2)
            }
            runs => join(runs),
        },
        sanitize(&command),
    ]
}

pub fn run(args: &PendingArgs, out: OutputFormat) -> Result<Passed> {
    if let (Some(vmid), Some(target)) = (args.vmid, &args.dismiss) {
        return change::run(args.mode, out, |steps| {
            pending::dismiss(steps, vmid, target)
        });
    }
    let report = pending::report(args.vmid)?;
    let mut rows = Vec::new();
    for container in &report.containers {
        rows.extend(container.pending.iter().map(|it| row(container.vmid, it)));
    }
    let lines = if rows.is_empty() {
        vec!["No denied target awaits a decision".into()]
    } else {
        let header = [
            "VMID",
            "TARGET",
            "COUNT",
            "FIRST",
            "LAST",
            "RUNS",
            "TO PERMIT",
        ];
        table(header, rows)
    };
    out.show(&report, lines)?;
    Ok(Passed(true))
}
