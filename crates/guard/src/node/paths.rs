//! Where agentguard keeps its own files.

use std::path::PathBuf;

use agentguard_pve::id::Vmid;

/// Gone after a reboot, like the rules that it describes.
pub const RUN: &str = "/run/agentguard";
pub const LIB: &str = "/var/lib/agentguard";
/// In [`RUN`]. The service holds a lock on it.
pub const SERVICE_LOCK: &str = "watch.lock";

pub fn run_file(vmid: Vmid, extension: &str) -> PathBuf {
    PathBuf::from(format!("{RUN}/{vmid}.{extension}"))
}
