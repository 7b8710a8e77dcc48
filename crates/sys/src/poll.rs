//! A wrapper around `poll(2)`.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::errno::Errno;
pub use nix::poll::PollFlags;
use nix::poll::{PollFd, PollTimeout, poll};

/// Waits until any descriptor is ready, and returns whether each one is. All results are `false`
/// after a timeout or a signal.
pub fn ready(wanted: &[(BorrowedFd, PollFlags)], limit: Duration) -> Result<Vec<bool>> {
    let mut all: Vec<_> = wanted
        .iter()
        .map(|&(fd, flags)| PollFd::new(fd, flags))
        .collect();
    match poll(
        &mut all,
        PollTimeout::try_from(limit).unwrap_or(PollTimeout::MAX),
    ) {
        Ok(_) | Err(Errno::EINTR) => Ok(all.iter().map(|fd| fd.any().unwrap_or(true)).collect()),
        Err(error) => Err(error).context("cannot wait for events"),
    }
}
