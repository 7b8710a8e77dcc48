//! `agentguard diff`

use std::ffi::OsString;
use std::io::IsTerminal;

use anyhow::Result;
use clap::Args;

use agentguard_guestfs::changes::render::{groups, unlisted};
use agentguard_pve::id::Vmid;
use agentguard_sandbox::diff::{DiffResult, open};

use super::cp::guest_path;
use super::output::{OutputFormat, Passed, Stdout, print, write_json};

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

pub fn run(args: &DiffArgs, out: OutputFormat) -> Result<Passed> {
    let vmid = args.vmid;
    let path = guest_path(args.patch.as_ref().unwrap_or(&args.path))?;
    let states = open(vmid, &args.from, &args.to)?;
    if args.patch.is_some() {
        if out.json {
            out.show(&states.patch_text(&path)?, [])?;
        } else {
            states.write_patch(&path, !std::io::stdout().is_terminal(), &mut Stdout)?;
        }
        return Ok(Passed(true));
    }

    let result = states.compare(path, args.all)?;
    if out.json {
        write_json(&result, Stdout)?;
        return Ok(Passed(true));
    }
    let DiffResult {
        from, to, changes, ..
    } = result;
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
