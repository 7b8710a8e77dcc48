//! `agentguard diff`

use std::ffi::OsString;
use std::io::{BufWriter, Write};

use anyhow::Result;
use clap::Args;
use serde::Serialize;
use serde_json::json;

use super::cp::guest_path;
use super::output::{Output, Passed, print};
use crate::commands::diff::{Pair, open};
use crate::model::changes::Changes;
use crate::node::guest_files::ask;
use crate::node::guest_files::compare::Compare;
use crate::pve::id::Vmid;
use crate::render::changes::{groups, unlisted};

/// Only for JSON is a patch held in memory.
const MAX_JSON_PATCH: u64 = 32 << 20;

#[derive(Args)]
pub struct DiffArgs {
    vmid: Vmid,
    /// The earlier state: a snapshot, with or without its `agentguard-`
    #[arg(default_value = "base")]
    from: String,
    /// The later state: a snapshot, or `now`
    #[arg(default_value = "now")]
    to: String,
    /// List every change: logs, caches, packages' files, and each file in a new directory
    #[arg(long)]
    all: bool,
    /// Compare only this file or directory
    #[arg(long, value_name = "PATH", default_value = "/")]
    path: OsString,
    /// Show how the text of this file, or of the files in this directory, has changed
    #[arg(long, value_name = "PATH", conflicts_with_all = ["all", "path"])]
    patch: Option<OsString>,
}

#[derive(Serialize)]
struct Document<'a> {
    vmid: Vmid,
    from: String,
    to: String,
    #[serde(flatten)]
    changes: &'a Changes,
}

pub fn run(args: &DiffArgs, out: Output) -> Result<Passed> {
    let vmid = args.vmid;
    let path = guest_path(args.patch.as_ref().unwrap_or(&args.path))?;
    let Pair { from, to, old, new } = open(vmid, &args.from, &args.to)?;
    if args.patch.is_some() && out.json {
        let mut text = Vec::new();
        ask::patch(&old.tree, &new.tree, &path, MAX_JSON_PATCH, &mut text)?;
        let patch = String::from_utf8_lossy(&text);
        out.show(
            json!({ "vmid": vmid, "from": from.to_string(), "to": to.to_string(), "patch": patch }),
            [],
        )?;
        return Ok(Passed(true));
    }
    if args.patch.is_some() {
        ask::patch(&old.tree, &new.tree, &path, u64::MAX, &mut std::io::stdout().lock())?;
        return Ok(Passed(true));
    }

    let changes =
        ask::changes(&old.tree, &new.tree, Compare { path: path.into(), all: args.all, since: None })?;
    // A pager must not keep the volumes mounted.
    drop((old, new));
    if out.json {
        // Straight from the list, which may be long.
        let mut stdout = BufWriter::new(std::io::stdout().lock());
        let document = Document { vmid, from: from.to_string(), to: to.to_string(), changes: &changes };
        let _ = serde_json::to_writer_pretty(&mut stdout, &document);
        let _ = writeln!(stdout);
        return Ok(Passed(true));
    }
    let groups = groups(&changes, args.all);
    let rest = unlisted(&changes).filter(|_| !args.all);
    let verdict = if groups.is_empty() && rest.is_none() { ": nothing has changed" } else { "" };
    print([format!("CT {vmid}, from {from} to {to}{verdict}")]);
    for (heading, lines) in groups {
        print([String::new(), heading].into_iter().chain(lines));
    }
    print(rest.map(|rest| format!("\nNot listed without --all: {rest}")));
    Ok(Passed(true))
}
