//! Wrappers for Proxmox's command-line tools, through which all changes to a container are made.

use std::process::Stdio;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use serde::Deserialize;

use agentguard_pve::id::Vmid;
use agentguard_sys::run;
use agentguard_sys::transcript::Transcript;

use crate::node::container::refusal;

const SHORT_TIMEOUT: Duration = Duration::from_secs(60);
/// The timeout for commands that move data or run hookscripts.
pub const LONG_TIMEOUT: Duration = Duration::from_secs(1800);

/// Runs `pct COMMAND VMID ARGUMENT...`, and returns its stdout.
pub fn pct(command: &str, vmid: Vmid, arguments: &[&str]) -> Result<String> {
    let timeout = if command == "set" {
        SHORT_TIMEOUT
    } else {
        LONG_TIMEOUT
    };
    let mut pct = run::system("pct");
    pct.args([command, &vmid.to_string()]).args(arguments);
    stdout_of(command, vmid, || run::capture(&mut pct, "", timeout))
}

/// Like [`pct`], but the command runs to completion even if agentguard is killed.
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
    stdout_of(command, vmid, || {
        transcript.wait("pct", transcript.spawn(&mut pct)?, LONG_TIMEOUT)
    })
}

/// Starts a container, and on failure finds the cause.
///
/// When one of Proxmox's LXC hooks fails, for example because it does not support the guest's
/// distribution, `pct` reports only the exit status. The hook's message is in the debug log, so the
/// start is repeated with that log enabled.
pub fn start_with_diagnosis(vmid: Vmid) -> Result<()> {
    let error = match pct("start", vmid, &[]) {
        Err(error) if !error.is::<StartRefused>() => error,
        other => return other.map(drop),
    };
    let mut again = run::system("pct");
    again.args(["start", &vmid.to_string(), "--debug=1"]);
    let output = run::capture(&mut again, "", LONG_TIMEOUT)?;
    if output.status.success() {
        return Ok(());
    }
    match hook_messages(&(output.stdout + &output.stderr)) {
        Some(cause) => bail!("{cause} ({error})"),
        None => Err(error),
    }
}

/// Returns the last lines that LXC's hooks printed, according to a debug log.
fn hook_messages(log: &str) -> Option<String> {
    let messages: Vec<_> = log
        .lines()
        .filter_map(|line| Some(line.split_once(" produced output: ")?.1.trim()))
        .filter(|message| !message.is_empty())
        .collect();
    let last = &messages[messages.len().saturating_sub(4)..];
    (!last.is_empty()).then(|| last.join("; "))
}

/// The error for a start that the hookscript refused.
#[derive(Debug, thiserror::Error)]
#[error("agentguard refused the start: {0}")]
struct StartRefused(String);

/// Runs a `pct` command through `execute`. If the hook refuses a start, the error has its reasons.
fn stdout_of(
    command: &str,
    vmid: Vmid,
    execute: impl FnOnce() -> Result<run::CommandOutput>,
) -> Result<String> {
    let start = SystemTime::now();
    let output = execute()?;
    if output.status.success() {
        return Ok(output.stdout);
    }
    if matches!(command, "start" | "reboot")
        && let Some(reasons) = refusal::take_since(vmid, start)
    {
        bail!(StartRefused(reasons));
    }
    bail!("pct failed: {}", output.error_summary())
}

/// Formats an option as a single argument, so that its value cannot be parsed as another option.
pub fn option(key: &str, value: impl std::fmt::Display) -> String {
    format!("--{key}={value}")
}

/// Builds the `pct set` options that set each key, or delete it if its value is `None`.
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

fn get<T: serde::de::DeserializeOwned>(path: &str) -> Result<T> {
    let json = run::check_output(
        run::system("pvesh").args(["get", path, "--output-format", "json"]),
        "",
        SHORT_TIMEOUT,
    )?;
    // Parse only the last line, because warnings about offline storages precede it.
    let last = json.lines().next_back().unwrap_or_default();
    serde_json::from_str(last)
        .with_context(|| format!("cannot parse the output of `pvesh get {path}`"))
}

/// The current status of a storage on this node.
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
    /// Returns true if the storage is active and supports this content type.
    pub fn supports(&self, content: &str) -> bool {
        self.active == 1
            && self
                .content
                .split(',')
                .any(|supported| supported == content)
    }
}

pub fn storages(node: &str) -> Result<Vec<StorageStatus>> {
    get(&format!("/nodes/{node}/storage"))
}

/// Runs `pveam ARGUMENT...`, and returns its output split at whitespace.
pub fn pveam(arguments: &[&str]) -> Result<Vec<String>> {
    let text = run::check_output(run::system("pveam").args(arguments), "", LONG_TIMEOUT)?;
    Ok(text.split_whitespace().map(String::from).collect())
}

/// Updates the template index. The output is checked, because `pveam update` exits with 0 even on
/// failure.
pub fn update_templates() -> Result<()> {
    let output = run::capture(run::system("pveam").arg("update"), "", LONG_TIMEOUT)?;
    if !output.status.success() || !output.stdout.contains("update successful") {
        bail!("pveam failed: {}", output.error_summary());
    }
    Ok(())
}
