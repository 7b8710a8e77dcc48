//! The `exec` command, and the command supervision that `run` and `create` share with it.

pub mod attach;
pub mod boot;
pub(crate) mod tail;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use agentguard_guard::confinement::{restore_rules, when_confined};
use agentguard_guard::gather;
use agentguard_guard::node::container::lxc::{self, Init};
use agentguard_guard::node::filter::records;
use agentguard_guard::warm_up::await_network;
use agentguard_plan::judge::facts::Container;
use agentguard_plan::model::container_id::ContainerId;
use agentguard_pve::id::Vmid;
use agentguard_sys::signals::{Signal, Signals, is_termination_signal};

use crate::diff::states::init_of;
use attach::{AttachedCommand, GuestCommand, PendingOutput, Streams};

/// How long after its start a container may take to bring up its network.
pub const BOOT_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a slow reader, such as a pager, may delay the end of a command's output.
pub const OUTPUT_TIMEOUT: Duration = Duration::from_secs(3600);
const TICK: Duration = Duration::from_millis(100);
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// How long a command has to exit after a termination signal.
const GRACE_PERIOD: Duration = Duration::from_secs(10);

/// How a supervised command ended. The values are exit statuses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CommandOutcome {
    Exited(u8),
    TimedOut(u8),
    Quarantined,
}

/// Options for [`supervise`].
#[derive(Default)]
pub struct Supervision<'a> {
    /// If set, the command starts only in the container with this id.
    pub id: Option<ContainerId>,
    pub limit: Option<Duration>,
    /// After a termination signal or the time limit, kill every process that the command started.
    /// If that fails, kill the container.
    pub kill_after_grace: bool,
    /// Called once a second.
    pub on_poll: Option<&'a mut dyn FnMut()>,
}

/// Returns the container's init process, or fails if the container is not running.
pub fn running_init(vmid: Vmid) -> Result<Init> {
    init_of(vmid)?.with_context(|| format!("CT {vmid} is not running; first run: pct start {vmid}"))
}

/// Waits until a newly started container has an address and a default route. Fails after
/// `BOOT_TIMEOUT` or if interrupted.
pub fn await_online(vmid: Vmid, signals: &mut Signals) -> Result<()> {
    restore_rules(vmid)?;
    let container = gather::container(vmid)?;
    let started = Instant::now();
    loop {
        let is_online = await_network(&container, Duration::from_millis(500))?;
        ensure!(!signals.was_interrupted(), "interrupted by a signal");
        if is_online {
            return Ok(());
        }
        ensure!(
            started.elapsed() < BOOT_TIMEOUT,
            "the container got no address and default route within a minute; check that the guest configures each of its NICs, \
             and if a bridge has no DHCP server, use --ip"
        );
    }
}

/// Waits for the network of a container that started less than `BOOT_TIMEOUT` ago. A timeout is not
/// an error, because a shell is still useful without a network.
pub(crate) fn await_network_if_booting(container: &Container) -> Result<()> {
    let timeout = BOOT_TIMEOUT.saturating_sub(running_init(container.vmid)?.age());
    if !timeout.is_zero() {
        restore_rules(container.vmid)?;
        await_network(container, timeout)?;
    }
    Ok(())
}

/// Runs a command in the container if it is confined, and forwards this process's signals to the
/// command.
pub fn supervise(
    vmid: Vmid,
    job: &GuestCommand,
    streams: Streams,
    signals: &mut Signals,
    mut supervision: Supervision,
) -> Result<(CommandOutcome, PendingOutput)> {
    let mut undelivered = Vec::new();
    let mut attached = when_confined(vmid, |init| {
        // Signals may have arrived during the wait for the container's lock.
        undelivered = signals.pending();
        ensure!(
            !undelivered.iter().copied().any(is_termination_signal),
            "interrupted before the command was started"
        );
        let is_expected = |id| records::running(vmid).is_some_and(|record| record.id == Some(id));
        ensure!(
            supervision.id.is_none_or(is_expected),
            "CT {vmid} has been replaced by another container"
        );
        AttachedCommand::start(vmid, init, job, streams)
    })?;
    let started = Instant::now();
    let mut last_poll = started;
    let mut asked_to_end: Option<Instant> = None;
    let mut has_timed_out = false;
    loop {
        if attached.exits_within(TICK)? {
            if let Some(since) = asked_to_end.filter(|_| supervision.kill_after_grace) {
                attached.terminate_remaining(GRACE_PERIOD.saturating_sub(since.elapsed()))?;
            }
            let (status, output) = attached.finish()?;
            return Ok((
                if has_timed_out {
                    CommandOutcome::TimedOut(status)
                } else {
                    CommandOutcome::Exited(status)
                },
                output,
            ));
        }
        undelivered.extend(signals.pending());
        if !has_timed_out
            && supervision
                .limit
                .is_some_and(|limit| started.elapsed() >= limit)
        {
            has_timed_out = true;
            undelivered.push(Signal::SIGTERM);
        }
        if undelivered.iter().copied().any(is_termination_signal) {
            asked_to_end.get_or_insert_with(Instant::now);
        }
        undelivered.retain(|signal| !attached.signal(*signal, supervision.kill_after_grace));
        if last_poll.elapsed() < POLL_INTERVAL {
            continue;
        }
        last_poll = Instant::now();
        if let Some(on_poll) = &mut supervision.on_poll {
            on_poll();
        }
        if gather::container(vmid).is_ok_and(|container| container.is_quarantined) {
            attached.detach();
            return Ok((CommandOutcome::Quarantined, PendingOutput::default()));
        }
        match asked_to_end
            .filter(|_| supervision.kill_after_grace)
            .map(|since| since.elapsed())
        {
            Some(waited) if waited >= 2 * GRACE_PERIOD => lxc::kill(vmid)?,
            Some(waited) if waited >= GRACE_PERIOD => undelivered.push(Signal::SIGKILL),
            _ => {}
        }
    }
}

/// Runs a command in a guarded container and returns its exit status.
pub fn exec(vmid: Vmid, job: &GuestCommand) -> Result<u8> {
    let container = gather::guarded_container(vmid)?;
    let quarantined = format!(
        "CT {vmid} is quarantined; `agentguard diff` and `agentguard cp` can read its files"
    );
    ensure!(!container.is_quarantined, quarantined);
    await_network_if_booting(&container)?;
    let (ending, mut output) = supervise(
        vmid,
        job,
        Streams::Forwarded(None),
        &mut Signals::catch()?,
        Supervision::default(),
    )?;
    match ending {
        CommandOutcome::Exited(status) | CommandOutcome::TimedOut(status) => {
            output.wait(status, OUTPUT_TIMEOUT)
        }
        CommandOutcome::Quarantined => Err(anyhow::Error::msg(quarantined)),
    }
}
