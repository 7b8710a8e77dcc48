//! Removes secret placeholders that an earlier boot left in a guest.

use std::time::Duration;

use agentguard_plan::model::event::EventKind;
use agentguard_plan::model::facts::BINARY;
use agentguard_pve::id::Vmid;
use agentguard_sys::dir::Dir;
use agentguard_sys::run;

use super::container::lxc::Init;
use super::log::journal;

/// The proxy's CA certificate in the guest. `update-ca-certificates` adds this directory to the
/// system's bundle.
pub const CERTIFICATE: &str = "/usr/local/share/ca-certificates/agentguard.crt";

/// The directory in the guest for the other files that agentguard generates for a secret.
pub const DIRECTORY: &str = "/etc/agentguard-proxy";

/// The timeout for the child process. It is longer than the child's own timeout for writing to the
/// guest.
const TIMEOUT: Duration = Duration::from_secs(10);

/// Removes the placeholders and the CA certificate from a guest that starts without a proxy. The
/// guest may have had a secret when it last ran, or when its snapshot was taken.
///
/// The main binary does the work, so that the hookscript does not link the code that accesses guest
/// files. A failure is only logged, because a placeholder grants nothing.
pub fn remove_stale(vmid: Vmid, init: Init) {
    let has_files = |root: Dir| root.has_beneath(CERTIFICATE) || root.has_beneath(DIRECTORY);
    if !Dir::open(init.proc_file("root")).is_ok_and(has_files) {
        return;
    }
    let mut command = run::system(BINARY);
    command.args(["internal", "remove-placeholders"]);
    command.args([vmid.to_string(), init.pid.to_string()]);
    if let Err(error) = run::check_output(&mut command, "", TIMEOUT) {
        let message = format!("cannot remove the secret placeholders from the guest: {error:#}");
        journal::record(vmid, EventKind::Policy, &message);
    }
}
