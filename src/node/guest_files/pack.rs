//! Turns a file or a tree into a tar stream. It follows no link but the one that it was given.

use std::ffi::{OsStr, OsString};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::statfs::{PROC_SUPER_MAGIC, SYSFS_MAGIC, fstatfs};
use rustix::fs::{FileType, Stat};
use serde::{Deserialize, Serialize};
use tar::{Builder, EntryType, Header};

use super::limits::{Limits, MAX_DEPTH, MAX_ENTRIES, MAX_PATH, Tally};
use crate::model::text::plain_path;
use crate::sys::dir::{Dir, type_of};

/// The name of the top entry in the stream. Whoever unpacks it chooses the real one.
pub const TOP: &str = "top";
/// What in a git directory makes git run a program, or look elsewhere for that.
pub const RUN_BY_GIT: [&str; 5] = ["config", "config.worktree", "hooks", "commondir", "rebase-merge"];
const DISARMED: &str = ".from-guest";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pack {
    pub path: OsString,
    pub limits: Limits,
    /// Rename what git would obey on the node.
    pub disarms_git: bool,
}

/// Where a directory stands with respect to git.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Git {
    Outside,
    /// A `.git`, or below one.
    Inside,
    /// Among a repository's refs and their logs, where `config` is a branch.
    Refs,
}

struct Packer<'a, W: Write> {
    job: &'a Pack,
    /// None while it only measures.
    archive: Option<Builder<W>>,
    tally: Tally,
}

/// An entry's path in the stream, and the one by which the admin knows it.
struct Paths {
    packed: PathBuf,
    own: PathBuf,
}

fn header(stat: &Stat, kind: EntryType) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(stat.st_mode & 0o7777);
    header.set_uid(stat.st_uid.into());
    header.set_gid(stat.st_gid.into());
    header.set_mtime(stat.st_mtime.try_into().unwrap_or(0));
    header.set_size(0);
    header
}

impl<W: Write> Packer<'_, W> {
    fn note(&mut self, paths: &Paths, what: &str) {
        self.tally.note(paths.own.as_os_str().as_bytes(), what);
    }

    fn file(&mut self, parent: &Dir, name: &OsStr, stat: &Stat, paths: &Paths) -> Result<()> {
        let size = stat.st_size.try_into()?;
        self.tally.add(size, self.job.limits)?;
        let Some(archive) = &mut self.archive else { return Ok(()) };
        let file = parent.file(name)?;
        let mut header = header(stat, EntryType::Regular);
        header.set_size(size);
        // The stream must have as many bytes as its header says, even if the file shrinks.
        archive.append_data(&mut header, &paths.packed, (&file).chain(io::repeat(0)).take(size))?;
        if file.metadata()?.size() != size {
            self.note(paths, "changed while it was copied");
        }
        Ok(())
    }

    fn directory(&mut self, dir: &Dir, stat: &Stat, paths: &Paths, git: Git) -> Result<()> {
        self.tally.add(0, self.job.limits)?;
        if let Some(archive) = &mut self.archive {
            archive.append_data(&mut header(stat, EntryType::Directory), &paths.packed, io::empty())?;
        }
        if [PROC_SUPER_MAGIC, SYSFS_MAGIC].contains(&fstatfs(dir)?.filesystem_type()) {
            self.note(paths, "was left empty: it holds no real files");
            return Ok(());
        }
        ensure!(paths.packed.iter().count() <= MAX_DEPTH, "it is more than {MAX_DEPTH} directories deep");
        let names = dir.names(MAX_ENTRIES as usize)?;
        self.tally.require_room(names.len())?;
        // Git takes any directory with a HEAD for a repository.
        let is_repository = git == Git::Inside || names.iter().any(|name| name == "HEAD");
        let is_dot_git = paths.own.file_name().is_some_and(|name| name == ".git");
        for name in &names {
            let mut inner = Paths { packed: paths.packed.join(name), own: paths.own.join(name) };
            let is_armed = RUN_BY_GIT.iter().any(|armed| name.eq_ignore_ascii_case(armed));
            // A branch may have such a name.
            let is_branch = git == Git::Refs && !names.iter().any(|name| name == "HEAD");
            // As a file, it names the repository, which may be one of the admin's.
            let is_pointer = name.eq_ignore_ascii_case(".git") && dir.dir(name).is_err();
            if self.job.disarms_git && (is_pointer || (is_repository && is_armed && !is_branch)) {
                inner.packed.as_mut_os_string().push(DISARMED);
                self.note(&inner, &format!("has {DISARMED} added to its name, since git would obey it"));
            }
            let git = match git {
                _ if name.eq_ignore_ascii_case(".git") => Git::Inside,
                _ if is_dot_git && (name == "refs" || name == "logs") => Git::Refs,
                same => same,
            };
            self.entry(dir, name, &inner, git)?;
        }
        Ok(())
    }

    fn entry(&mut self, parent: &Dir, name: &OsStr, paths: &Paths, git: Git) -> Result<()> {
        let failed = || format!("cannot read {}", plain_path(paths.own.as_os_str().as_bytes()));
        let Some(stat) = parent.stat(name).with_context(failed)? else { return Ok(()) };
        ensure!(paths.packed.as_os_str().len() < MAX_PATH, "it has a path of more than {MAX_PATH} bytes");
        match type_of(&stat) {
            FileType::Directory => match parent.dir(name) {
                Ok(dir) => self.directory(&dir, &stat, paths, git),
                // It belongs to the node's root.
                Err(_) if name == "lost+found" => Ok(()),
                Err(error) => Err(error).with_context(failed),
            },
            FileType::RegularFile => self
                .file(parent, name, &stat, paths)
                .map_err(|error| if error.is::<io::Error>() { error.context(failed()) } else { error }),
            FileType::Symlink => {
                self.tally.add(0, self.job.limits)?;
                let Some(archive) = &mut self.archive else { return Ok(()) };
                let target = parent.link_target(name).with_context(failed)?;
                Ok(archive.append_link(&mut header(&stat, EntryType::Symlink), &paths.packed, target)?)
            }
            _ => {
                self.note(paths, "was left out: it is a pipe, a socket or a device");
                self.tally.add(0, self.job.limits)
            }
        }
    }

    fn top(&mut self) -> Result<()> {
        let given = Path::new(&self.job.path);
        let failed = || format!("cannot read {}", plain_path(self.job.path.as_bytes()));
        let real = given.canonicalize().with_context(failed)?;
        let parent = Dir::open(real.parent().unwrap_or(&real)).with_context(failed)?;
        let name = real.file_name().unwrap_or(".".as_ref());
        let kind = parent.stat(name)?.as_ref().map(type_of);
        if !matches!(kind, Some(FileType::Directory | FileType::RegularFile)) {
            bail!("{}: it is neither a file nor a directory", failed());
        }
        let git = if given.iter().any(|part| part == ".git") { Git::Inside } else { Git::Outside };
        self.entry(&parent, name, &Paths { packed: TOP.into(), own: given.into() }, git)
    }
}

/// Fails if it is past a limit.
pub fn measure(job: &Pack) -> Result<Tally> {
    let mut packer = Packer::<io::Sink> { job, archive: None, tally: Tally::default() };
    packer.top()?;
    Ok(packer.tally)
}

/// Writes nothing if it is past a limit.
pub fn pack(job: &Pack, output: impl Write) -> Result<Tally> {
    measure(job)?;
    let archive = Builder::new(io::BufWriter::with_capacity(256 << 10, output));
    let mut packer = Packer { job, archive: Some(archive), tally: Tally::default() };
    packer.top()?;
    if let Some(archive) = packer.archive {
        archive.into_inner()?.flush()?;
    }
    Ok(packer.tally)
}
