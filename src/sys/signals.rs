//! The signals that would end this process, for a caller that has to pass them on or clean up first.

use anyhow::Result;
use nix::sys::signal::Signal;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};

pub struct Signals(signal_hook::iterator::Signals);

impl Signals {
    /// From now on none of them ends the process.
    pub fn catch() -> Result<Self> {
        Ok(Self(signal_hook::iterator::Signals::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2])?))
    }

    /// Those that have arrived since the last call.
    pub fn arrived(&mut self) -> Vec<Signal> {
        self.0.pending().filter_map(|number| Signal::try_from(number).ok()).collect()
    }
}

pub fn asks_to_end(signal: Signal) -> bool {
    !matches!(signal, Signal::SIGUSR1 | Signal::SIGUSR2)
}
