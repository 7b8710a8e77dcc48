//! Holds a small part of a tree in memory, so that it can be compared and written again.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::Permissions;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;

use anyhow::{Context, Result};

use agentguard_sys::dir::{Dir, read_up_to};
use agentguard_sys::fs::FileType;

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
        let size = stat.size;
        *budget = budget
            .checked_sub(size.saturating_add(256))
            .context("git's hooks and configuration exceed 64 MiB")?;
        let mode = stat.mode.permissions() & 0o777;
        Ok(match stat.file_type() {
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
                let mut file = parent.create_file(name)?;
                file.write_all(content)?;
                file.set_permissions(Permissions::from_mode(*mode))?;
            }
            Self::Link(target) => parent.create_symlink(name, target.as_ref())?,
            Self::Directory { mode, entries } => {
                parent.create_dir(name)?;
                let directory = parent.dir(name)?;
                entries
                    .iter()
                    .try_for_each(|(name, entry)| entry.write(&directory, name))?;
                directory.set_permissions(*mode)?;
            }
        }
        Ok(())
    }
}
