//! `agentguard cp`

use std::ffi::{OsStr, OsString};
use std::io::{self, IsTerminal};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use indicatif::HumanBytes;
use serde::Serialize;

use agentguard_plan::model::text::count;
use agentguard_sandbox::cp::{CopyEndpoint, CpOptions, cp, from_archive, to_archive};
use agentguard_sys::stdio::Blocking;

use super::output::{OutputFormat, Passed, Stdout, print_to_stderr};
use super::{container, values};

#[derive(Args)]
pub struct MaxSize {
    /// The maximum amount of data to copy, such as 500M or 20G
    #[arg(long, value_name = "SIZE", default_value = "10G", value_parser = values::size)]
    pub max_size: u64,
}

#[derive(Args)]
pub struct CpArgs {
    /// A path on the node, CT:PATH, CT@SNAPSHOT:PATH, or - to read a tar archive from standard
    /// input
    source: OsString,
    /// A path on the node, CT:PATH in a running container, or - to write a tar archive to standard
    /// output
    destination: OsString,
    /// The owner of files copied from the node [default: agent if that user exists, otherwise root]
    #[arg(long, short)]
    user: Option<String>,
    /// Accepted for compatibility with cp; copies are always recursive
    #[arg(short = 'r', short_alias = 'R', long, hide = true)]
    recursive: bool,
    #[command(flatten)]
    limit: MaxSize,
}

/// Splits `text` at its first colon.
pub fn split_at_colon(text: &OsStr) -> Option<(&OsStr, &OsStr)> {
    let bytes = text.as_bytes();
    let colon = bytes.iter().position(|byte| *byte == b':')?;
    Some((
        OsStr::from_bytes(&bytes[..colon]),
        OsStr::from_bytes(&bytes[colon + 1..]),
    ))
}

/// Parses a path in a container, which must be absolute.
pub fn guest_path(text: &OsStr) -> Result<PathBuf> {
    let path = PathBuf::from(text);
    ensure!(
        path.is_absolute(),
        "`{}` is a path in the container, so it must start with /",
        path.display()
    );
    Ok(path)
}

/// Parses a path on the node. Expands a leading `~`, because a shell does not do so after a colon
/// or an equals sign.
pub fn node_path(text: &OsStr) -> Result<PathBuf> {
    let path = Path::new(text);
    if !text.as_bytes().starts_with(b"~") {
        return Ok(path.into());
    }
    let rest = path.strip_prefix("~").ok().with_context(|| {
        format!(
            "`{0}` may name a user's home directory; write its full path, or ./{0}",
            path.display()
        )
    })?;
    Ok(std::env::home_dir()
        .context("cannot expand `~`, because HOME is not set")?
        .join(rest))
}

/// Parses a source or destination. As in scp, a slash before the first colon makes the argument a
/// local path.
fn location(text: &OsStr) -> Result<CopyEndpoint> {
    let Some((guest, path)) =
        split_at_colon(text).filter(|(guest, _)| !guest.as_bytes().contains(&b'/'))
    else {
        return Ok(CopyEndpoint::on_node(text.as_ref()));
    };
    let guest = guest.to_string_lossy();
    let (name, snapshot) = guest
        .split_once('@')
        .map_or((&*guest, None), |(name, snapshot)| (name, Some(snapshot)));
    let vmid = container::parse(name).map_err(|problem| anyhow!(problem))?;
    Ok(CopyEndpoint {
        guest: Some((vmid, snapshot.map(String::from))),
        path: guest_path(path)?,
    })
}

/// The JSON document for a completed copy.
#[derive(Serialize)]
struct CpReport<T> {
    ok: bool,
    #[serde(flatten)]
    totals: T,
}

pub fn run(args: &CpArgs, out: OutputFormat) -> Result<Passed> {
    let options = CpOptions {
        user: args.user.as_deref(),
        max_bytes: args.limit.max_size,
    };
    let writes_archive = args.destination == "-";
    let totals = if writes_archive {
        ensure!(
            !io::stdout().is_terminal(),
            "`-` writes a tar archive; redirect it to a file or a pipe"
        );
        to_archive(&location(&args.source)?, options.max_bytes, &mut Stdout)?
    } else if args.source == "-" {
        ensure!(
            !io::stdin().is_terminal(),
            "`-` reads a tar archive; redirect a file or a pipe to it"
        );
        from_archive(
            &location(&args.destination)?,
            &options,
            Blocking(io::stdin()),
        )?
    } else {
        cp(
            &location(&args.source)?,
            &location(&args.destination)?,
            &options,
        )?
    };
    let mut lines = vec![format!(
        "copied {} ({})",
        count(totals.entries, "item"),
        HumanBytes(totals.bytes)
    )];
    lines.extend(totals.notes.iter().map(|note| format!("  note: {note}")));
    let report = CpReport { ok: true, totals };
    if writes_archive {
        print_to_stderr(if out.json {
            vec![serde_json::to_value(&report)?.to_string()]
        } else {
            lines
        });
    } else {
        out.show(&report, lines)?;
    }
    Ok(Passed(true))
}
