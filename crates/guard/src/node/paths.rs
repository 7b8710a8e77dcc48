//! The locations of agentguard's state files.

use std::path::PathBuf;

use agentguard_pve::id::Vmid;

/// The runtime directory. Like the rules that it describes, it does not survive a reboot.
pub const RUN: &str = "/run/agentguard";
/// The directory for persistent state.
pub const LIB: &str = "/var/lib/agentguard";
/// The name of the file in [`RUN`] that the service holds locked.
pub const SERVICE_LOCK: &str = "watch.lock";

pub fn run_file(vmid: Vmid, extension: &str) -> PathBuf {
    PathBuf::from(format!("{RUN}/{vmid}.{extension}"))
}
