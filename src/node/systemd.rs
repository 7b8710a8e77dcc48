//! Units of the node's systemd.

use std::time::Duration;

use anyhow::Result;

use super::run;

pub fn systemctl(arguments: &[&str]) -> Result<String> {
    run::succeed(run::system("systemctl").args(arguments), "", Duration::from_secs(60))
}

pub fn is_active(unit: &str) -> bool {
    systemctl(&["is-active", unit]).is_ok()
}

pub fn is_enabled(unit: &str) -> bool {
    systemctl(&["is-enabled", unit]).is_ok()
}
