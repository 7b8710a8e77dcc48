//! Starts a run in its own systemd scope, so that it survives a logout or a stop of the service.
//!
//! The same command line is executed again there. It inherits the environment, so the values of
//! `--env` are never written to a file or into a unit.

use std::io::{self, IsTerminal, Read};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};

use agentguard_plan::model::facts::BINARY;
use agentguard_sys::job_control;
use agentguard_sys::stdio::Blocking;
use agentguard_sys::{random, run};

const MARKER: &str = "AGENTGUARD_DETACHED";

/// Returns whether this process was started by [`launch`].
pub fn is_detached() -> bool {
    std::env::var_os(MARKER).is_some()
}

/// Starts the detached process and waits until its command starts. Returns its standard output and
/// whether it succeeded. Its standard error is forwarded.
pub fn launch() -> Result<(String, bool)> {
    let unit = format!("--unit=agentguard-run-{:x}", random::number()?);
    let mut command = Command::new("/usr/bin/systemd-run");
    command.args([
        "--quiet",
        "--collect",
        "--scope",
        "--description=agentguard run",
        &unit,
        "--",
        BINARY,
    ]);
    // Pass the arguments in the environment, because systemd-run would expand variables in them.
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    command.env(MARKER, arguments.len().to_string());
    command.envs(
        arguments
            .iter()
            .enumerate()
            .map(|(index, word)| (format!("{MARKER}_{index}"), word)),
    );
    if io::stdin().is_terminal() {
        command.stdin(Stdio::null());
    }
    let mut child = command
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .context("cannot run systemd-run")?;
    let stdout = run::collect(child.stdout.take())?;
    if let Some(stderr) = child.stderr.take() {
        let _ = io::copy(&mut stderr.take(16 << 20), &mut Blocking(io::stderr()));
    }
    let stdout = stdout.recv()?;
    // The NUL byte comes from `release`.
    Ok(match stdout.strip_suffix('\0') {
        Some(text) => (text.into(), true),
        None => (stdout, false),
    })
}

/// Returns the command line of this process, which [`launch`] may have passed in the environment.
pub fn command_line() -> Vec<std::ffi::OsString> {
    let count = std::env::var(MARKER)
        .ok()
        .and_then(|count| count.parse().ok())
        .unwrap_or(0_usize);
    let passed = (0..count).map_while(|index| std::env::var_os(format!("{MARKER}_{index}")));
    std::env::args_os().chain(passed).collect()
}

/// Notifies [`launch`] that the command is starting, and leaves the caller's session. Called in the
/// detached process.
pub fn release() -> Result<()> {
    job_control::start_session()?;
    let _ = io::Write::write_all(&mut Blocking(io::stdout()), b"\0");
    job_control::discard_output()
}
