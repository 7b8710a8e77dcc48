//! Buffers output in a temporary file, so that a slow reader such as a pager does not keep a volume
//! mounted or locked.

use std::fs::File;
use std::io::{self, Seek, Write};

use anyhow::{Context, Result};

use agentguard_guard::state::Location;
use agentguard_sys::fs::create_unnamed_file;

use crate::transfer::usable_space_at;

pub struct Spool {
    /// An unnamed file, which is deleted however the process exits.
    pub file: File,
    /// The number of bytes that may be written to the file.
    pub capacity: u64,
}

impl Spool {
    pub fn new() -> Result<Self> {
        let directory = Location::PersistentDir.create_dir()?;
        let file = create_unnamed_file(&directory).with_context(|| {
            format!(
                "cannot create a temporary file in {}",
                Location::PersistentDir
            )
        })?;
        Ok(Self {
            file,
            capacity: usable_space_at(&directory)?,
        })
    }

    /// Copies the buffered output to `output`.
    pub fn replay(mut self, output: &mut dyn Write) -> io::Result<()> {
        self.file.rewind()?;
        io::copy(
            &mut io::BufReader::with_capacity(256 << 10, self.file),
            output,
        )
        .map(drop)
    }
}
