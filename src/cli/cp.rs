//! `agentguard cp`

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use indicatif::HumanBytes;
use serde_json::json;

use super::output::{Output, Passed};
use super::{container, values};
use crate::commands::cp::{CpOptions, Location, cp};
use crate::model::text::count;

#[derive(Args)]
pub struct MaxSize {
    /// Refuse to copy more than this
    #[arg(long, value_name = "SIZE", default_value = "10G", value_parser = values::size)]
    pub max_size: u64,
}

#[derive(Args)]
pub struct CpArgs {
    /// A path on the node, CT:PATH, or CT@SNAPSHOT:PATH
    source: OsString,
    /// A path on the node, or CT:PATH in a running container
    destination: OsString,
    /// Who owns the files that come from the node [default: agent if it exists, else root]
    #[arg(long, short)]
    user: Option<String>,
    /// It always is, but fingers type it.
    #[arg(short = 'r', short_alias = 'R', long, hide = true)]
    recursive: bool,
    #[command(flatten)]
    limit: MaxSize,
}

/// What stands before and after its first colon.
pub fn split_at_colon(text: &OsStr) -> Option<(&OsStr, &OsStr)> {
    let bytes = text.as_bytes();
    let colon = bytes.iter().position(|byte| *byte == b':')?;
    Some((OsStr::from_bytes(&bytes[..colon]), OsStr::from_bytes(&bytes[colon + 1..])))
}

pub fn guest_path(text: &OsStr) -> Result<PathBuf> {
    let path = PathBuf::from(text);
    ensure!(path.is_absolute(), "`{}` is a path in the container, so it must start with /", path.display());
    Ok(path)
}

/// As with scp, a slash before the colon makes it a path on the node.
fn location(text: &OsStr) -> Result<Location> {
    let Some((guest, path)) = split_at_colon(text).filter(|(guest, _)| !guest.as_bytes().contains(&b'/'))
    else {
        return Ok(Location::on_node(text.as_ref()));
    };
    let guest = guest.to_string_lossy();
    let (name, snapshot) =
        guest.split_once('@').map_or((&*guest, None), |(name, snapshot)| (name, Some(snapshot)));
    let vmid = container::parse(name).map_err(|problem| anyhow!(problem))?;
    Ok(Location { guest: Some((vmid, snapshot.map(String::from))), path: guest_path(path)? })
}

pub fn run(args: &CpArgs, out: Output) -> Result<Passed> {
    let options = CpOptions { user: args.user.as_deref(), max_bytes: args.limit.max_size, is_for_run: false };
    let tally = cp(&location(&args.source)?, &location(&args.destination)?, &options)?;
    let mut lines = vec![format!("copied {} ({})", count(tally.entries, "item"), HumanBytes(tally.bytes))];
    lines.extend(tally.notes.iter().map(|note| format!("  note: {note}")));
    if tally.more_notes > 0 {
        lines.push(format!("  note: {} more were left out or renamed", tally.more_notes));
    }
    let mut report = json!(tally);
    report["ok"] = true.into();
    out.show(report, lines)?;
    Ok(Passed(true))
}
