//! Catches the signals that would terminate this process, for callers that must forward them or
//! clean up first.

use anyhow::Result;
pub use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};

pub use nix::sys::signal::Signal;

pub struct Signals(signal_hook::iterator::Signals);

fn is_ignored(signal: i32) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask & (1 << (signal - 1)) != 0)
}

impl Signals {
    /// Installs the handlers, so that these signals no longer terminate the process. Under `nohup`,
    /// SIGHUP stays ignored.
    pub fn catch() -> Result<Self> {
        let mut signals = vec![SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2];
        if !is_ignored(SIGHUP) {
            signals.push(SIGHUP);
        }
        Ok(Self(signal_hook::iterator::Signals::new(signals)?))
    }

    /// Returns the signals received since the last call.
    pub fn pending(&mut self) -> Vec<Signal> {
        self.0
            .pending()
            .filter_map(|number| Signal::try_from(number).ok())
            .collect()
    }

    /// Consumes the pending signals, and returns whether any of them requests termination.
    pub fn was_interrupted(&mut self) -> bool {
        self.pending().into_iter().any(is_termination_signal)
    }
}

pub fn is_termination_signal(signal: Signal) -> bool {
    !matches!(signal, Signal::SIGUSR1 | Signal::SIGUSR2)
}
