//! Controls systemd units on the node.

use std::time::Duration;

use anyhow::Result;

use agentguard_plan::model::facts::BINARY;
use agentguard_sys::run;

pub fn systemctl(arguments: &[&str]) -> Result<String> {
    run::check_output(
        run::system("systemctl").args(arguments),
        "",
        Duration::from_secs(60),
    )
}

pub fn is_active(unit: &str) -> bool {
    systemctl(&["is-active", unit]).is_ok()
}

pub fn is_enabled(unit: &str) -> bool {
    systemctl(&["is-enabled", unit]).is_ok()
}

/// Starts agentguard with these arguments as a transient unit, unless a unit of that name is still
/// running.
pub fn run_detached(name: &str, arguments: &[&str]) -> Result<()> {
    let options = [
        "--quiet",
        "--collect",
        "--no-block",
        &format!("--unit=agentguard-{name}"),
        BINARY,
    ];
    run::check_output(
        run::system("systemd-run").args(options).args(arguments),
        "",
        Duration::from_secs(5),
    )
    .map(drop)
}
