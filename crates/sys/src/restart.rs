//! A reader that retries after `EINTR`, for libraries that treat an interrupted read as a failure.
//!
//! The kernel never restarts a read on a socket that has a timeout, not even after Ctrl-Z and `fg`.

use std::io::{self, ErrorKind, Read};

pub struct RetryOnInterrupt<R>(pub R);

impl<R: Read> Read for RetryOnInterrupt<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.0.read(buffer) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                outcome => return outcome,
            }
        }
    }
}
