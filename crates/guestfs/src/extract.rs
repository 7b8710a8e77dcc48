//! Extracts an arbitrary tar archive inside a guest. This runs in a worker, which cannot reach
//! anything outside the guest.

use std::ffi::OsString;
use std::fs;
use std::io::{self, Read};
use std::os::unix::fs::lchown;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tar::{Archive, EntryType};

use agentguard_plan::model::text::display_path;
use agentguard_sys::fs::Owner;
use agentguard_sys::restart::RetryOnInterrupt;

use crate::limits::{TransferLimits, TransferStats};

const INVALID: &str = "the input is not a complete, uncompressed tar archive";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Extract {
    /// The directory into which the archive is extracted. It is created if necessary.
    pub path: OsString,
    pub limits: TransferLimits,
}

fn create_directories(path: &Path, owner: Owner) -> io::Result<()> {
    let missing: Vec<_> = path
        .ancestors()
        .take_while(|directory| !directory.exists())
        .collect();
    for directory in missing.into_iter().rev() {
        fs::create_dir(directory)?;
        lchown(directory, Some(owner.uid), Some(owner.gid))?;
    }
    Ok(())
}

/// Extracts the archive from `input`. New entries belong to `owner`. Existing directories are
/// left unchanged.
pub fn extract(job: &Extract, owner: Owner, input: impl Read) -> Result<TransferStats> {
    let root = Path::new(&job.path);
    let mut stats = TransferStats::default();
    let mut archive = Archive::new(io::BufReader::with_capacity(
        256 << 10,
        RetryOnInterrupt(input),
    ));
    for entry in archive.entries()? {
        // Discard the library's error, because its message would quote the input.
        let mut entry = entry.ok().context(INVALID)?;
        let kind = entry.header().entry_type();
        if kind == EntryType::XGlobalHeader {
            continue;
        }
        stats.add(entry.size(), job.limits)?;
        let inner = entry.path()?.into_owned();
        let is_inside = !inner.components().any(|part| part == Component::ParentDir);
        ensure!(
            is_inside,
            "the archive's entry {} has `..` in its path",
            display_path(&inner)
        );
        let names = inner
            .components()
            .filter(|part| matches!(part, Component::Normal(_)));
        let path: PathBuf = root.components().chain(names).collect();
        if matches!(kind, EntryType::Fifo | EntryType::Char | EntryType::Block) {
            stats.note(&path, "was left out: it is a pipe or a device")?;
            continue;
        }
        if kind.is_dir() && path.is_dir() {
            continue;
        }
        let mut write = || {
            create_directories(
                if path == root {
                    root
                } else {
                    path.parent().unwrap_or(root)
                },
                owner,
            )?;
            if kind.is_hard_link() && path.symlink_metadata().is_ok() {
                fs::remove_file(&path)?;
            }
            entry.unpack_in(root)?;
            lchown(&path, Some(owner.uid), Some(owner.gid))
        };
        write().with_context(|| format!("cannot write {}", display_path(&path)))?;
    }
    ensure!(stats.entries > 0, INVALID);
    // Drain the archive's padding, or the sender would fail with a broken pipe.
    io::copy(&mut archive.into_inner().take(16 << 20), &mut io::sink())?;
    Ok(stats)
}
