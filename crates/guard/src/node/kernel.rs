//! Reads what the running kernel supports.

use std::fs;

use anyhow::{Context, Result};

use agentguard_plan::render::nft::Layout;

const RELEASE: &str = "/proc/sys/kernel/osrelease";

/// Returns the layout of the filter. Every process gets the same answer until the node reboots.
pub fn layout() -> Result<Layout> {
    let release = fs::read_to_string(RELEASE).with_context(|| format!("cannot read {RELEASE}"))?;
    Layout::for_release(&release)
        .with_context(|| format!("{RELEASE} does not start with a version number"))
}
