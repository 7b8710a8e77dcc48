//! Holds a small part of a tree in memory, so that it can be compared and written again.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::{File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;

use anyhow::{Context, Result};
use rustix::fs::{FileType, Mode, OFlags, fchmod, mkdirat, openat, symlinkat};

use agentguard_sys::dir::{Dir, read_up_to, type_of};

use crate::limits::MAX_ENTRIES;

/// The memory limit for git's configuration and hooks, across all repositories.
pub const MAX_GIT_BYTES: u64 = 64 << 20;

/// A small file, link or directory tree in memory.
#[derive(Debug, PartialEq, Eq)]
pub enum SavedEntry {
    File {
        mode: u32,
        content: Vec<u8>,
    },
    Link(OsString),
    Directory {
        mode: u32,
        entries: BTreeMap<OsString, SavedEntry>,
    },
}

impl SavedEntry {
    /// Reads an entry recursively, and subtracts its size from `budget`. Returns `None` if it is
    /// missing or is a special file.
    pub fn read(parent: &Dir, name: &OsStr, budget: &mut u64) -> Result<Option<Self>> {
        let Some(stat) = parent.stat(name)? else {
            return Ok(None);
        };
        let size = u64::try_from(stat.st_size)?;
        *budget = budget
            .checked_sub(size + 256)
            .context("git's hooks and configuration exceed 64 MiB")?;
        let mode = stat.st_mode & 0o777;
        Ok(match type_of(&stat) {
            FileType::RegularFile => Some(Self::File {
                mode,
                content: read_up_to(parent.file(name)?, size)?,
            }),
            FileType::Symlink => Some(Self::Link(parent.link_target(name)?)),
            FileType::Directory => {
                let directory = parent.dir(name)?;
                let mut entries = BTreeMap::new();
                for name in directory.names(MAX_ENTRIES as usize)? {
                    entries
                        .extend(Self::read(&directory, &name, budget)?.map(|entry| (name, entry)));
                }
                Some(Self::Directory { mode, entries })
            }
            _ => None,
        })
    }

    /// Writes the entry as `name` in `parent`. Fails if that name exists.
    pub fn write(&self, parent: &Dir, name: &OsStr) -> Result<()> {
        match self {
            Self::File { mode, content } => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let mut file = File::from(openat(parent, name, flags, Mode::RUSR)?);
                file.write_all(content)?;
                file.set_permissions(Permissions::from_mode(*mode))?;
            }
            Self::Link(target) => symlinkat(target, parent, name)?,
            Self::Directory { mode, entries } => {
                mkdirat(parent, name, Mode::RWXU)?;
                let directory = parent.dir(name)?;
                entries
                    .iter()
                    .try_for_each(|(name, entry)| entry.write(&directory, name))?;
                fchmod(&directory, Mode::from_raw_mode(*mode))?;
            }
        }
        Ok(())
    }
}
