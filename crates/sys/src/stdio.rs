//! Reads and writes inherited descriptors, which the caller may have left in non-blocking mode.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use nix::poll::PollFlags;
use rustix::io::Errno;

use crate::poll;

/// An unbuffered reader or writer that blocks even if the descriptor is in non-blocking mode.
pub struct Blocking<F>(pub F);

fn retry(
    descriptor: BorrowedFd,
    readiness: PollFlags,
    mut call: impl FnMut() -> Result<usize, Errno>,
) -> io::Result<usize> {
    loop {
        match call() {
            Err(Errno::INTR) => {}
            Err(Errno::AGAIN) => {
                poll::ready(&[(descriptor, readiness)], Duration::from_secs(60))
                    .map_err(io::Error::other)?;
            }
            result => return Ok(result?),
        }
    }
}

impl<F: AsFd> Read for Blocking<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        retry(self.0.as_fd(), PollFlags::POLLIN, || {
            rustix::io::read(&self.0, &mut *buffer)
        })
    }
}

impl<F: AsFd> Write for Blocking<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        retry(self.0.as_fd(), PollFlags::POLLOUT, || {
            rustix::io::write(&self.0, bytes)
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_is_lost_in_a_non_blocking_pipe() {
        let (reader, writer) = io::pipe().unwrap();
        rustix::io::ioctl_fionbio(&reader, true).unwrap();
        rustix::io::ioctl_fionbio(&writer, true).unwrap();
        let sender = std::thread::spawn(move || Blocking(writer).write_all(&[7; 1 << 20]));
        assert_eq!(
            io::copy(&mut Blocking(reader), &mut io::sink()).unwrap(),
            1 << 20
        );
        sender.join().unwrap().unwrap();
    }
}
