//! The capacity of a file system.

use std::io;
use std::path::Path;

use rustix::fs::statvfs;

/// The size and the free space of a file system.
#[derive(Clone, Copy, Debug)]
pub struct DiskSpace {
    /// The size of a block in bytes.
    pub block_size: u64,
    pub total_blocks: u64,
    /// The free blocks, excluding those that are reserved for root.
    pub available_blocks: u64,
}

impl DiskSpace {
    /// Queries the file system that contains `path`, following symbolic links.
    pub fn at(path: &Path) -> io::Result<Self> {
        let space = statvfs(path)?;
        Ok(Self {
            block_size: space.f_frsize,
            total_blocks: space.f_blocks,
            available_blocks: space.f_bavail,
        })
    }
}
