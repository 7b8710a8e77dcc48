//! Parses container arguments, which may be a VMID or a hostname.

use clap::builder::{ValueParser, ValueParserFactory};

use crate::guard::gather;
use crate::judge::hostname;
use crate::pve::id::Vmid;

pub const NEEDS_ROOT: &str = "this needs root, like pct; try again with sudo";

/// Parses a VMID, or resolves a hostname to a VMID. Resolving a hostname requires root.
pub fn parse(text: &str) -> Result<Vmid, String> {
    let text = text.trim();
    let not_a_vmid = match text.parse() {
        Ok(vmid) => return Ok(vmid),
        Err(problem) if !hostname::is_possible(text) => return Err(problem),
        Err(problem) => problem,
    };
    if !nix::unistd::geteuid().is_root() {
        return Err(NEEDS_ROOT.into());
    }
    let named = gather::named(text).map_err(|error| format!("{error:#}"))?;
    hostname::choose(&named)?.ok_or(format!("no container has that hostname, and {not_a_vmid}"))
}

impl ValueParserFactory for Vmid {
    type Parser = ValueParser;

    fn value_parser() -> ValueParser {
        ValueParser::new(parse)
    }
}
