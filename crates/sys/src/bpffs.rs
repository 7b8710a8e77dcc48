//! Detects the BPF file system, in which programs are pinned.

use std::path::Path;

use nix::sys::statfs::{BPF_FS_MAGIC, statfs};

/// Returns true if the path exists and is on a BPF file system.
pub fn is_mounted_at(path: impl AsRef<Path>) -> bool {
    statfs(path.as_ref()).is_ok_and(|found| found.filesystem_type() == BPF_FS_MAGIC)
}
