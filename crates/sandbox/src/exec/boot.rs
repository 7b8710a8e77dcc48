//! Waits for a guest to finish booting.

use std::time::Duration;

use anyhow::{Result, bail};

use agentguard_plan::model::container_id::ContainerId;
use agentguard_pve::id::Vmid;
use agentguard_sys::signals::Signals;

use super::attach::{GuestCommand, Streams};
use super::{CommandOutcome, Supervision, supervise};

const AWAIT_BOOT: &str = include_str!("await-boot.sh");
/// How long a guest may take to start its services. This exceeds systemd's default timeout for one
/// service, which is 90 s.
pub const SERVICES_TIMEOUT: Duration = Duration::from_secs(120);

/// The result of a wait for a guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BootOutcome {
    Finished,
    TimedOut,
}

/// Runs a script as root that exits once the guest is ready, for at most `limit`.
pub fn await_script(
    vmid: Vmid,
    id: Option<ContainerId>,
    script: &str,
    limit: Duration,
    signals: &mut Signals,
) -> Result<BootOutcome> {
    let command = GuestCommand {
        user: Some("0".into()),
        argv: ["/bin/sh", "-c", script].map(Into::into).into(),
        skips_profile: true,
        ..GuestCommand::default()
    };
    let supervision = Supervision {
        id,
        limit: Some(limit),
        kill_after_grace: true,
        on_poll: None,
    };
    let streams = Streams::Scripted(Vec::new(), Box::new(std::io::sink()));
    match supervise(vmid, &command, streams, signals, supervision)?.0 {
        CommandOutcome::Exited(0) => Ok(BootOutcome::Finished),
        CommandOutcome::TimedOut(_) => Ok(BootOutcome::TimedOut),
        CommandOutcome::Exited(status) => bail!(
            "the wait for the guest to boot was interrupted, or its shell failed (status {status})"
        ),
        CommandOutcome::Quarantined => bail!("the container was quarantined"),
    }
}

/// Waits until the guest's init has started the enabled services, for at most
/// [`SERVICES_TIMEOUT`]. A service that has failed does not prolong the wait, and a guest that has
/// already booted is asked only once. If `id` is set, the container must have that id.
pub fn await_boot(
    vmid: Vmid,
    id: Option<ContainerId>,
    signals: &mut Signals,
) -> Result<BootOutcome> {
    await_script(vmid, id, AWAIT_BOOT, SERVICES_TIMEOUT, signals)
}
