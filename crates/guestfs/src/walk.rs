//! Walks two trees side by side, and finds each entry that differs.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use agentguard_plan::model::text::escape_path;
use agentguard_sys::dir::Dir;
use agentguard_sys::fs::{FileType, Metadata, extended_attribute, seek_data};

use crate::changes::{ChangeKind, FileKind};
use crate::limits::{MAX_DEPTH, MAX_PATH};

const MAX_ENTRIES: usize = 2_000_000;
const MAX_IN_DIRECTORY: usize = 500_000;
const CHUNK: usize = 64 << 10;
const CAPABILITIES: &str = "security.capability";
const ACL: &str = "system.posix_acl_access";

/// Seconds and nanoseconds since the epoch.
pub type Timestamp = (i64, i64);

/// An entry in one of the two trees.
#[derive(Clone, Copy)]
pub struct TreeEntry<'a> {
    pub parent: &'a Dir,
    pub name: &'a OsStr,
    pub stat: Metadata,
}

/// An entry that differs between the two trees.
pub struct Difference<'a> {
    pub path: &'a Path,
    pub change: ChangeKind,
    pub old: Option<TreeEntry<'a>>,
    pub new: Option<TreeEntry<'a>>,
    pub repository: Option<&'a Path>,
    pub is_privileged: bool,
    pub details: Vec<String>,
}

impl TreeEntry<'_> {
    pub fn kind(&self) -> FileKind {
        match self.stat.file_type() {
            FileType::RegularFile => FileKind::File,
            FileType::Directory => FileKind::Directory,
            FileType::Symlink => FileKind::Link,
            _ => FileKind::Special,
        }
    }

    /// Returns the ctime. The kernel updates it on every change, and a guest can set neither it nor
    /// the clock.
    pub fn changed_at(&self) -> Timestamp {
        (self.stat.changed.seconds, self.stat.changed.nanoseconds)
    }

    /// Returns whether this is the same inode as `old`, unmodified. Always false if the file
    /// system's timestamps have only whole seconds.
    fn is_untouched(&self, old: &Self) -> bool {
        let key = |side: &Self| {
            (
                side.stat.inode,
                side.stat.size,
                side.stat.mode,
                side.stat.changed,
            )
        };
        key(self) == key(old) && self.stat.changed.nanoseconds != 0
    }

    fn attribute(&self, name: &str) -> io::Result<Vec<u8>> {
        if self.kind() != FileKind::File {
            return Ok(Vec::new());
        }
        let file = self.parent.file(self.name)?;
        Ok(extended_attribute(&file, name)?.unwrap_or_default())
    }

    /// Returns the attributes that give the program more privileges than its caller.
    fn privileges(&self) -> io::Result<Vec<String>> {
        if self.kind() != FileKind::File {
            return Ok(Vec::new());
        }
        let mode = self.stat.mode;
        let has_capabilities = mode.is_executable() && !self.attribute(CAPABILITIES)?.is_empty();
        let all = [
            (mode.is_setuid(), "setuid"),
            (mode.is_setgid(), "setgid"),
            (has_capabilities, "has capabilities"),
        ];
        Ok(all
            .into_iter()
            .filter(|(is_set, _)| *is_set)
            .map(|(_, word)| word.into())
            .collect())
    }
}

/// Compares two files that both have `size` bytes. Shared holes are skipped, so a sparse file costs
/// only as much as its data.
fn has_same_content(old: &File, new: &File, size: u64) -> io::Result<bool> {
    let next_data = |file: &File, at| match seek_data(file, at) {
        Ok(found) => found.unwrap_or(size),
        Err(_) => at,
    };
    let mut buffers = [0, 1].map(|_| vec![0; size.min(CHUNK as u64) as usize]);
    let mut at = 0;
    while at < size {
        let length = (size - at).min(CHUNK as u64) as usize;
        for (file, buffer) in [old, new].into_iter().zip(&mut buffers) {
            match file.read_exact_at(&mut buffer[..length], at) {
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(false),
                other => other?,
            }
        }
        if buffers[0][..length] != buffers[1][..length] {
            return Ok(false);
        }
        at += length as u64;
        // Seeking over holes is slow on ZFS, so try it only after a chunk of zeros.
        if at < size && buffers[0].iter().all(|byte| *byte == 0) {
            at = next_data(old, at).min(next_data(new, at));
        }
    }
    Ok(true)
}

/// Describes how two entries differ, or returns `None` if they are the same. Timestamps are
/// ignored.
fn details(old: &TreeEntry, new: &TreeEntry) -> io::Result<Option<Vec<String>>> {
    if old.stat.file_type() != new.stat.file_type() {
        let was = match old.kind() {
            FileKind::File => "was a file",
            FileKind::Directory => "was a directory",
            FileKind::Link => "was a link",
            FileKind::Special => "was a special file",
        };
        return Ok(Some(vec![was.into()]));
    }
    let mut details = Vec::new();
    let [old_mode, new_mode] = [old, new].map(|side| side.stat.mode.permissions());
    if old_mode != new_mode {
        details.push(format!("mode {old_mode:o} to {new_mode:o}"));
    }
    let [old_owner, new_owner] =
        [old, new].map(|side| format!("{}:{}", side.stat.owner.uid, side.stat.owner.gid));
    if old_owner != new_owner {
        details.push(format!("owner {old_owner} to {new_owner}"));
    }
    for (attribute, word) in [(ACL, "other ACL"), (CAPABILITIES, "other capabilities")] {
        if old.attribute(attribute)? != new.attribute(attribute)? {
            details.push(word.into());
        }
    }
    let is_same = match new.kind() {
        FileKind::File if old.stat.size != new.stat.size => false,
        FileKind::File => has_same_content(
            &old.parent.file(old.name)?,
            &new.parent.file(new.name)?,
            new.stat.size,
        )?,
        FileKind::Link => old.parent.link_target(old.name)? == new.parent.link_target(new.name)?,
        FileKind::Directory | FileKind::Special => true,
    };
    if !is_same && !details.is_empty() {
        details.insert(0, "content".into());
    }
    Ok((!is_same || !details.is_empty()).then_some(details))
}

struct Walker<'a> {
    /// If set, only entries changed since this time are compared.
    since: Option<Timestamp>,
    report: &'a mut dyn FnMut(Difference) -> Result<()>,
    visited: usize,
}

/// The state that an entry inherits from its parent directories.
#[derive(Clone, Copy)]
struct InheritedState<'a> {
    repository: Option<&'a Path>,
    /// Whether the parent directory has gained or lost an entry since [`Walker::since`].
    is_touched: bool,
    /// Whether an ancestor was created or moved since then. A move does not update the ctimes of
    /// the entries below it.
    is_moved: bool,
    depth: usize,
}

fn open(side: Option<TreeEntry>) -> io::Result<(Option<Dir>, Vec<OsString>)> {
    let Some(side) = side.filter(|side| side.kind() == FileKind::Directory) else {
        return Ok((None, Vec::new()));
    };
    let dir = side.parent.dir(side.name)?;
    let names = dir.names(MAX_IN_DIRECTORY)?;
    if names.len() > MAX_IN_DIRECTORY {
        return Err(io::Error::other(format!(
            "the directory has more than {MAX_IN_DIRECTORY} entries"
        )));
    }
    Ok((Some(dir), names))
}

impl Walker<'_> {
    fn report_unreadable(
        &mut self,
        path: &Path,
        sides: [Option<TreeEntry>; 2],
        reason: &dyn std::fmt::Display,
    ) -> Result<()> {
        let [old, new] = sides;
        let details = vec![reason.to_string()];
        (self.report)(Difference {
            path,
            change: ChangeKind::Unread,
            old,
            new,
            repository: None,
            is_privileged: false,
            details,
        })
    }

    fn is_recent(&self, side: Option<TreeEntry>) -> bool {
        self.since
            .is_none_or(|since| side.is_some_and(|side| side.changed_at() >= since))
    }

    fn compare(
        &mut self,
        path: &Path,
        sides: [Option<TreeEntry>; 2],
        inherited: InheritedState,
    ) -> Result<()> {
        let [old, new] = sides;
        let difference = || {
            let (change, mut found) = match (&old, &new) {
                (Some(old), Some(new)) if new.is_untouched(old) => return Ok(None),
                (Some(old), Some(new)) => match details(old, new)? {
                    Some(details) => (ChangeKind::Changed, details),
                    None => return Ok(None),
                },
                (None, Some(_)) => (ChangeKind::Added, Vec::new()),
                (Some(_), None) => (ChangeKind::Removed, Vec::new()),
                (None, None) => return Ok(None),
            };
            let privileges = new
                .map(|new| new.privileges())
                .transpose()?
                .unwrap_or_default();
            let is_privileged = !privileges.is_empty();
            found.extend(privileges);
            if let Some(link) = new.filter(|new| new.kind() == FileKind::Link) {
                found.push(format!(
                    "link to {}",
                    escape_path(link.parent.link_target(link.name)?.as_bytes())
                ));
            }
            let repository = inherited.repository;
            io::Result::Ok(Some(Difference {
                path,
                change,
                old,
                new,
                repository,
                is_privileged,
                details: found,
            }))
        };
        match difference() {
            Ok(None) => Ok(()),
            Ok(Some(difference)) => (self.report)(difference),
            // The running guest has just removed the entry.
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            Err(error) => self.report_unreadable(path, sides, &error),
        }
    }

    fn entry(
        &mut self,
        path: &Path,
        parents: [Option<&Dir>; 2],
        name: &OsStr,
        inherited: InheritedState,
    ) -> Result<()> {
        self.visited += 1;
        ensure!(
            self.visited <= MAX_ENTRIES,
            "the tree has more than {MAX_ENTRIES} files; compare a part of it with --path"
        );
        let side = |parent| {
            io::Result::Ok(Dir::stat(parent, name)?.map(|stat| TreeEntry { parent, name, stat }))
        };
        let sides = match parents.map(|parent| parent.map_or(Ok(None), side)) {
            [Ok(old), Ok(new)] => [old, new],
            [Err(error), _] | [_, Err(error)] => {
                return self.report_unreadable(path, [None, None], &error);
            }
        };
        let [old, new] = sides;
        let is_touched = if new.is_some() {
            self.is_recent(new)
        } else {
            inherited.is_touched
        };
        if is_touched || inherited.is_moved {
            self.compare(path, sides, inherited)?;
        }
        if !sides
            .iter()
            .flatten()
            .any(|side| side.kind() == FileKind::Directory)
        {
            return Ok(());
        }
        let is_other_directory = old.map(|old| old.stat.inode) != new.map(|new| new.stat.inode);
        let is_moved =
            inherited.is_moved || (is_other_directory && is_touched && inherited.is_touched);
        self.directory(
            path,
            sides,
            InheritedState {
                is_touched,
                is_moved,
                depth: inherited.depth + 1,
                ..inherited
            },
        )
    }

    fn directory(
        &mut self,
        path: &Path,
        sides: [Option<TreeEntry>; 2],
        inherited: InheritedState,
    ) -> Result<()> {
        if inherited.depth > MAX_DEPTH || path.as_os_str().len() > MAX_PATH {
            return self.report_unreadable(path, sides, &"it is too deep in the tree");
        }
        let ((old, mut names), (new, more)) = match sides.map(open) {
            [Ok(old), Ok(new)] => (old, new),
            // This happens for lost+found, which belongs to the node's root. The guest cannot write
            // there either.
            [Err(error), Err(_)] if error.kind() == io::ErrorKind::PermissionDenied => {
                return Ok(());
            }
            [Err(error), _] | [_, Err(error)] => {
                return self.report_unreadable(path, sides, &error);
            }
        };
        if names != more {
            names.extend(more);
            names.sort();
            names.dedup();
        }
        let is_repository = inherited.depth > 1 && names.iter().any(|name| name == ".git");
        let inherited = InheritedState {
            repository: if is_repository {
                Some(path)
            } else {
                inherited.repository
            },
            ..inherited
        };
        let mut inner = path.to_owned();
        for name in &names {
            inner.push(name);
            self.entry(&inner, [old.as_ref(), new.as_ref()], name, inherited)?;
            inner.pop();
        }
        Ok(())
    }
}

/// Reports the differences at and below `path`.
pub fn walk(
    roots: [&Dir; 2],
    path: &Path,
    since: Option<Timestamp>,
    report: &mut dyn FnMut(Difference) -> Result<()>,
) -> Result<()> {
    let path: PathBuf = path.components().collect();
    let itself = (&*path, OsStr::new("."));
    let (parent, name) = path.parent().zip(path.file_name()).unwrap_or(itself);
    // If the path is an unchanged symlink to a directory, such as /bin, compare the files in that
    // directory.
    let [old, new] = roots.map(|root| {
        root.dir_beneath(&path)
            .and_then(|_| root.dir_beneath(parent)?.link_target(name))
            .ok()
    });
    let (parent, name) = if old.is_some() && old == new {
        itself
    } else {
        (parent, name)
    };
    let [old, new] = roots.map(|root| root.dir_beneath(parent).ok());
    if ![&old, &new]
        .into_iter()
        .flatten()
        .any(|parent| matches!(parent.stat(name), Ok(Some(_))))
    {
        bail!(
            "{} exists in neither state",
            escape_path(path.as_os_str().as_bytes())
        );
    }
    let inherited = InheritedState {
        repository: None,
        is_touched: true,
        is_moved: false,
        depth: path.iter().count() - 1,
    };
    Walker {
        since,
        report,
        visited: 0,
    }
    .entry(&path, [old.as_ref(), new.as_ref()], name, inherited)
}
