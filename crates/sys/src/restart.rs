//! A reader that goes on after a signal, for a library that takes an interrupted read for a failure.
//!
//! The kernel restarts no read on a socket that has a timeout, not even after Ctrl-Z and `fg`.

use std::io::{self, ErrorKind, Read};

pub struct Restarting<R>(pub R);

impl<R: Read> Read for Restarting<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.0.read(buffer) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                outcome => return outcome,
            }
        }
    }
}
