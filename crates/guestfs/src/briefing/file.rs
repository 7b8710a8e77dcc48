//! Reads and writes the briefing's file. This runs in a worker.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, fchown};

use anyhow::{Context, Result};

use agentguard_sys::dir::{Dir, read_up_to};

use super::{IfMissing, PATH, text};
use crate::walk::TreeEntry;

const PARTIAL: &str = "/etc/.agentguard.md.partial";
const MAX_SIZE: u64 = 4 << 20;

/// Replaces the file atomically, so that a full disk or a crash cannot lose the user's lines.
fn replace(content: &[u8], old: Option<&fs::Metadata>) -> io::Result<()> {
    let _ = fs::remove_file(PARTIAL);
    let mut file = File::create_new(PARTIAL)?;
    if let Some(old) = old {
        fchown(&file, Some(old.uid()), Some(old.gid()))?;
        file.set_permissions(old.permissions())?;
    }
    file.write_all(content)?;
    file.sync_all()?;
    fs::rename(PARTIAL, PATH)
}

/// Puts `briefing` into the file. A symbolic link or other special file is left alone.
pub(crate) fn write(briefing: &str, if_missing: IfMissing) -> Result<()> {
    let write = || {
        let metadata = match fs::symlink_metadata(PATH) {
            Ok(metadata) if metadata.is_file() => metadata,
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            Err(_) if if_missing == IfMissing::Create => return replace(briefing.as_bytes(), None),
            _ => return Ok(()),
        };
        let old = read_up_to(Dir::open("/")?.file_beneath(PATH)?, MAX_SIZE)?;
        let new = text::merge(&old, briefing);
        if new == old {
            return Ok(());
        }
        replace(&new, Some(&metadata))
    };
    write()
        .inspect_err(|_| drop(fs::remove_file(PARTIAL)))
        .with_context(|| format!("cannot write {PATH} in the container"))
}

/// Returns whether `new` differs from `old` only as an update by agentguard would make it differ.
/// Without `old`, returns whether `new` contains only a briefing.
pub(crate) fn is_update(old: Option<TreeEntry>, new: TreeEntry) -> bool {
    let read = |entry: TreeEntry| read_up_to(entry.parent.file(entry.name)?, MAX_SIZE);
    match (old.map_or(Ok(Vec::new()), read), read(new)) {
        (Ok(old), Ok(new)) => text::is_update(&old, &new),
        _ => false,
    }
}
