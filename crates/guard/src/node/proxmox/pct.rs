//! Proxmox's own tools, through which every change to a container goes.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::Deserialize;

use agentguard_pve::id::Vmid;
use agentguard_sys::run;
use agentguard_sys::transcript::Transcript;

const QUICK: Duration = Duration::from_secs(60);
/// For what moves data or runs hookscripts.
pub const SLOW: Duration = Duration::from_secs(1800);

/// `pct COMMAND VMID ARGUMENT...`. Returns what it printed.
pub fn pct(command: &str, vmid: Vmid, arguments: &[&str]) -> Result<String> {
    let patience = if command == "set" { QUICK } else { SLOW };
    outcome(run::capture(
        run::system("pct")
            .args([command, &vmid.to_string()])
            .args(arguments),
        "",
        patience,
    )?)
}

/// Like [`pct`], but it runs to its end even if agentguard is killed.
pub fn pct_into(
    transcript: &Transcript,
    command: &str,
    vmid: Vmid,
    arguments: &[&str],
) -> Result<String> {
    let mut pct = run::system("pct");
    pct.args([command, &vmid.to_string()])
        .args(arguments)
        .stdin(Stdio::null());
    outcome(transcript.wait("pct", transcript.spawn(&mut pct)?, SLOW)?)
}

fn outcome(output: run::Output) -> Result<String> {
    if output.status.success() {
        return Ok(output.stdout);
    }
    match refusal_in(&output.stdout).or_else(|| refusal_in(&output.stderr)) {
        Some(reasons) => bail!("agentguard refused the start: {reasons}"),
        None => bail!("pct failed: {}", output.complaint()),
    }
}

/// Our hook's reasons and their fixes, in one line. `pct` itself ends with no more than the hook's exit code.
fn refusal_in(output: &str) -> Option<String> {
    let report = output
        .lines()
        .skip_while(|line| !line.contains("agentguard: refusing to start"))
        .skip(1);
    // The warnings come last.
    let refusals =
        report.take_while(|line| line.starts_with(' ') && !line.starts_with("  warning: "));
    let mut parts = Vec::new();
    for line in refusals
        .map(str::trim)
        .filter(|line| !line.starts_with("where: "))
    {
        match line.strip_prefix("fix: ") {
            Some(fix) => parts.push(format!("fix: {}", fix.trim_start())),
            None => parts.push(line.into()),
        }
    }
    (!parts.is_empty()).then(|| parts.join("; "))
}

/// In one word, so that no value can pass for an option.
pub fn option(key: &str, value: impl std::fmt::Display) -> String {
    format!("--{key}={value}")
}

/// The options of `pct set` that set each key, or delete it for `None`.
pub fn set_options(changes: &[(String, Option<String>)]) -> Vec<String> {
    let deleted: Vec<_> = changes
        .iter()
        .filter(|(_, value)| value.is_none())
        .map(|(key, _)| key.as_str())
        .collect();
    let mut options: Vec<_> = changes
        .iter()
        .filter_map(|(key, value)| Some(option(key, value.as_ref()?)))
        .collect();
    if !deleted.is_empty() {
        options.push(option("delete", deleted.join(",")));
    }
    options
}

pub fn set(vmid: Vmid, changes: &[(String, Option<String>)]) -> Result<()> {
    let options = set_options(changes);
    pct(
        "set",
        vmid,
        &options.iter().map(String::as_str).collect::<Vec<_>>(),
    )
    .map(drop)
}

fn get<T: serde::de::DeserializeOwned>(path: &str) -> Result<T> {
    let json = run::succeed(
        run::system("pvesh").args(["get", path, "--output-format", "json"]),
        "",
        QUICK,
    )?;
    // Warnings about a storage that is offline come first.
    let last = json.lines().next_back().unwrap_or_default();
    serde_json::from_str(last)
        .with_context(|| format!("cannot parse the output of `pvesh get {path}`"))
}

/// A storage as this node finds it now.
#[derive(Clone, Debug, Deserialize)]
pub struct StorageStatus {
    pub storage: String,
    #[serde(default)]
    content: String,
    #[serde(default)]
    active: u8,
    #[serde(default)]
    pub avail: f64,
    #[serde(default)]
    pub total: f64,
}

impl StorageStatus {
    pub fn takes(&self, content: &str) -> bool {
        self.active == 1 && self.content.split(',').any(|own| own == content)
    }
}

pub fn storages(node: &str) -> Result<Vec<StorageStatus>> {
    get(&format!("/nodes/{node}/storage"))
}

/// The words that `pveam ARGUMENT...` prints.
pub fn pveam(arguments: &[&str]) -> Result<Vec<String>> {
    let text = run::succeed(run::system("pveam").args(arguments), "", SLOW)?;
    Ok(text.split_whitespace().map(String::from).collect())
}

/// `pveam update` exits with 0 when it fails, too.
pub fn update_templates() -> Result<()> {
    let output = run::capture(run::system("pveam").arg("update"), "", SLOW)?;
    if !output.status.success() || !output.stdout.contains("update successful") {
        bail!("pveam failed: {}", output.complaint());
    }
    Ok(())
}
