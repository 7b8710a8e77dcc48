//! Captures the output of child processes in a file. Unlike a pipe, a file lets them finish if this
//! process is killed.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::process::{Child, Command};
use std::time::Duration;

use anyhow::Result;
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::run::{self, CommandOutput};

const MAX_READ: u64 = 64 << 10;

/// A file that receives a child's standard output and standard error.
pub struct Transcript {
    file: File,
    /// The offset at which the child's output begins.
    start: u64,
}

impl Transcript {
    pub fn in_memory() -> Result<Self> {
        Self::at_end_of(&File::from(memfd_create(
            c"transcript",
            MFdFlags::MFD_CLOEXEC,
        )?))
    }

    /// Appends to `file`, which must be open for reading and appending. The child inherits any
    /// `flock` on the file, and holds it for as long as it runs.
    pub fn at_end_of(file: &File) -> Result<Self> {
        Ok(Self {
            file: file.try_clone()?,
            start: file.metadata()?.len(),
        })
    }

    pub fn spawn(&self, command: &mut Command) -> Result<Child> {
        run::spawn(
            command
                .stdout(self.file.try_clone()?)
                .stderr(self.file.try_clone()?),
        )
    }

    /// Waits for the child, and returns the end of its output. Both streams are combined in
    /// `stdout`.
    pub fn wait(&self, name: &str, child: Child, limit: Duration) -> Result<CommandOutput> {
        let status = run::wait(name, child, limit)?;
        let end = self.file.metadata()?.len();
        let start = self.start.max(end.saturating_sub(MAX_READ));
        let mut bytes = vec![0; end.saturating_sub(start).try_into()?];
        self.file.read_exact_at(&mut bytes, start)?;
        Ok(CommandOutput {
            status,
            stdout: String::from_utf8_lossy(&bytes).into_owned(),
            stderr: String::new(),
        })
    }
}
