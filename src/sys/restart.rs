//! Reads that go on after a signal. The kernel restarts none on a socket that has a timeout, not even after
//! Ctrl-Z and `fg`.

use std::io::{self, ErrorKind, Read};

pub fn restarting<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match call() {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            outcome => return outcome,
        }
    }
}

/// For a library that takes an interrupted read for a failure.
pub struct Restarting<R>(pub R);

impl<R: Read> Read for Restarting<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        restarting(|| self.0.read(buffer))
    }
}
