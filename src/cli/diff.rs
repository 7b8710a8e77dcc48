//! `agentguard diff`

use std::ffi::OsString;
use std::io::IsTerminal;

use anyhow::{Result, bail};
use clap::Args;
use serde::Serialize;
use serde_json::json;

use agentguard_guestfs::changes::ContainerChanges;
use agentguard_guestfs::changes::render::{groups, unlisted};
use agentguard_guestfs::client;
use agentguard_guestfs::compare::Compare;
use agentguard_guestfs::spool::Spool;
use agentguard_pve::id::Vmid;
use agentguard_sandbox::diff::{StatePair, open};

use super::cp::guest_path;
use super::output::{OutputFormat, Passed, Stdout, print, write_json};

/// The maximum size of a patch with `--json`, the only case in which the patch is held in memory.
const MAX_JSON_PATCH: u64 = 32 << 20;

#[derive(Args)]
pub struct DiffArgs {
    /// The container's VMID or hostname
    vmid: Vmid,
    /// The earlier state: a snapshot name, with or without the `agentguard-` prefix
    #[arg(default_value = "base")]
    from: String,
    /// The later state: a snapshot name, or `now` for the current state
    #[arg(default_value = "now")]
    to: String,
    /// List every change, including logs, caches, files that belong to packages, and each file in a
    /// new directory
    #[arg(long)]
    all: bool,
    /// Compare only this file or directory
    #[arg(long, value_name = "PATH", default_value = "/")]
    path: OsString,
    /// Print the changes to this file or directory as a patch for `git apply`
    #[arg(long, value_name = "PATH", conflicts_with_all = ["all", "path"])]
    patch: Option<OsString>,
}

/// The output of `diff --json`.
#[derive(Serialize)]
struct DiffDocument<'a> {
    vmid: Vmid,
    from: String,
    to: String,
    #[serde(flatten)]
    changes: &'a ContainerChanges,
}

pub fn run(args: &DiffArgs, out: OutputFormat) -> Result<Passed> {
    let vmid = args.vmid;
    let path = guest_path(args.patch.as_ref().unwrap_or(&args.path))?;
    let StatePair { from, to, old, new } = open(vmid, &args.from, &args.to)?;
    if args.patch.is_some() {
        let mut spool = Spool::new()?;
        let limit = if out.json {
            MAX_JSON_PATCH
        } else {
            spool.capacity
        };
        let is_interactive = !out.json && std::io::stdout().is_terminal();
        let missing = client::patch(
            [&old.tree, &new.tree],
            &path,
            !is_interactive,
            limit,
            &mut spool.file,
        )?;
        drop((old, new));
        if !out.json {
            spool.replay(&mut Stdout)?;
        } else if missing.is_none() {
            let mut text = Vec::new();
            spool.replay(&mut text)?;
            let patch = String::from_utf8_lossy(&text);
            out.show(
                json!({ "vmid": vmid, "from": from.to_string(), "to": to.to_string(), "patch": patch }),
                [],
            )?;
        }
        if let Some(path) = missing {
            bail!(
                "the patch is incomplete: {path} is unreadable or larger than 128 MiB; use `agentguard cp` for it"
            );
        }
        return Ok(Passed(true));
    }

    let job = Compare {
        path: path.into(),
        all: args.all,
        since: None,
        inputs: Vec::new(),
    };
    let changes = client::changes(&old.tree, &new.tree, job)?;
    // Unmount the volumes before printing, because a pager can block the output indefinitely.
    drop((old, new));
    if out.json {
        write_json(
            &DiffDocument {
                vmid,
                from: from.to_string(),
                to: to.to_string(),
                changes: &changes,
            },
            Stdout,
        )?;
        return Ok(Passed(true));
    }
    let groups = groups(&changes, args.all);
    let rest = unlisted(&changes).filter(|_| !args.all);
    let verdict = if groups.is_empty() && rest.is_none() {
        ": nothing has changed"
    } else {
        ""
    };
    print([format!("CT {vmid}, from {from} to {to}{verdict}")]);
    for (heading, lines) in groups {
        print([String::new(), heading].into_iter().chain(lines));
    }
    print(rest.map(|rest| format!("\nNot listed without --all: {rest}")));
    Ok(Passed(true))
}
