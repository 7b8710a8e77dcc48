//! Statistics of mounted file systems. These calls block for as long as the file system hangs, so
//! run them through [`io_with_timeout`](crate::files::io_with_timeout).

use std::io;
use std::path::Path;

use nix::sys::statvfs::{FsFlags, statvfs};

/// The size and usage of a file system, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct DiskSpace {
    pub total: u64,
    pub used: u64,
    /// The free space, without the part that is reserved for root.
    pub available: u64,
}

/// Measures the file system that contains `path`.
pub fn disk_space(path: &Path) -> io::Result<DiskSpace> {
    let stats = statvfs(path)?;
    let bytes = |blocks: u64| blocks.saturating_mul(stats.fragment_size());
    Ok(DiskSpace {
        total: bytes(stats.blocks()),
        used: bytes(stats.blocks().saturating_sub(stats.blocks_free())),
        available: bytes(stats.blocks_available()),
    })
}

/// Returns whether the file system that contains `path` is mounted read-only.
pub fn is_read_only(path: &Path) -> io::Result<bool> {
    Ok(statvfs(path)?.flags().contains(FsFlags::ST_RDONLY))
}
