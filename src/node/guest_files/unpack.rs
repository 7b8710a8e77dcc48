//! Turns the stream of [`super::pack`] into files. It follows no link inside the destination.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, fchown};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{AtFlags, FileType, Gid, Mode, OFlags, Stat, Uid};
use rustix::fs::{chownat, fchmod, mkdirat, openat, renameat, symlinkat, unlinkat};
use serde::{Deserialize, Serialize};
use tar::{Archive, Entry, EntryType};

use super::limits::{Limits, MAX_DEPTH, Tally};
use super::pack::{RUN_BY_GIT, TOP};
use crate::model::text::plain_path;
use crate::sys::dir::{Dir, type_of};
use crate::sys::random;
use crate::sys::restart::Restarting;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Unpack {
    pub path: OsString,
    /// If `path` is a directory, the copy goes into it under this name. With None, `path` is the copy.
    pub name: Option<OsString>,
    pub limits: Limits,
    /// What exists already gets the new owner too.
    pub takes_over: bool,
}

/// Whose the new files are, and how much of their modes they keep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// The node's root. Nothing is setuid or writable by others, and no link leads out of the copy.
    Node,
    /// This user and group of a guest. A file that is replaced keeps its owner.
    Guest(u32, u32),
    /// As in the stream.
    Same,
}

/// Only leading `..` count, because one after a name could step back out of another link.
fn stays_inside(target: &Path, depth: usize) -> bool {
    let parts: Vec<_> = target.components().filter(|part| *part != Component::CurDir).collect();
    let ups = parts.iter().take_while(|part| **part == Component::ParentDir).count();
    ups <= depth && parts.iter().skip(ups).all(|part| matches!(part, Component::Normal(_)))
}

/// Each new directory belongs to the owner of the one that it is in.
fn make_parents(path: &Path) -> io::Result<()> {
    let missing: Vec<_> = path.ancestors().skip(1).take_while(|parent| !parent.exists()).collect();
    for directory in missing.into_iter().rev() {
        let above = directory.parent().unwrap_or(directory).metadata()?;
        fs::create_dir(directory)?;
        chown(directory, Some(above.uid()), Some(above.gid()))?;
    }
    Ok(())
}

/// The path of the copy, with the admin's own links resolved.
fn destination(job: &Unpack, owner: Owner, is_directory: bool) -> Result<PathBuf> {
    let given = std::path::absolute(&job.path)?;
    // A file that is restored takes the place of a link that the guest has put there.
    if owner == Owner::Same && job.name.is_none() && !is_directory && given.is_symlink() {
        return Ok(given);
    }
    if given.is_dir() {
        let real = given.canonicalize()?;
        return Ok(job.name.as_ref().map_or(real.clone(), |name| real.join(name)));
    }
    if let Ok(existing) = given.metadata() {
        ensure!(
            existing.is_file(),
            "it is a device or a pipe; to read a file, use `agentguard exec CT cat PATH`"
        );
        return Ok(given.canonicalize()?);
    }
    let name = job.name.as_ref().filter(|_| !is_directory && job.path.as_bytes().ends_with(b"/"));
    let path = name.map_or(given.clone(), |name| given.join(name));
    make_parents(&path)?;
    Ok(path)
}

struct Unpacker<'a> {
    job: &'a Unpack,
    owner: Owner,
    /// The directory that holds the copy, and then each one down to the last entry.
    open: Vec<Dir>,
    top: PathBuf,
    /// A file is written under this name, and then takes the place of the old one.
    partial: String,
    tally: Tally,
}

impl Unpacker<'_> {
    /// The user, the group and the mode of a new entry, which replaces `old`.
    fn attributes(&self, header: &tar::Header, old: Option<&Stat>) -> Result<(u32, u32, u32)> {
        let mode = header.mode()?;
        Ok(match (self.owner, old) {
            (Owner::Same, _) => (header.uid()?.try_into()?, header.gid()?.try_into()?, mode & 0o7777),
            // A file that was private stays so.
            (Owner::Node, Some(old)) => (old.st_uid, old.st_gid, mode & 0o755 & (old.st_mode | 0o711)),
            (Owner::Node, None) => {
                (nix::unistd::geteuid().into(), nix::unistd::getegid().into(), mode & 0o755)
            }
            (Owner::Guest(..), Some(old)) if !self.job.takes_over => (old.st_uid, old.st_gid, mode & 0o777),
            (Owner::Guest(user, group), _) => (user, group, mode & 0o777),
        })
    }

    fn write(&mut self, entry: &mut Entry<impl Read>, name: &OsStr, shown: &Path) -> Result<()> {
        let parent = self.open.last().context("the stream is out of order")?;
        let header = entry.header().clone();
        let old = parent.stat(name)?;
        let was_directory = old.as_ref().map(type_of) == Some(FileType::Directory);
        let (user, group, mode) = self.attributes(&header, old.as_ref())?;
        if header.entry_type() == EntryType::Directory {
            ensure!(old.is_none() || was_directory, "it exists, and is not a directory");
            if !was_directory {
                mkdirat(parent, name, Mode::RWXU)?;
            }
            let dir = parent.dir(name)?;
            let is_ours = !was_directory || self.owner == Owner::Same;
            if is_ours || self.job.takes_over {
                fchown(&dir, Some(user), Some(group))?;
            }
            if is_ours {
                fchmod(&dir, Mode::from_raw_mode(mode))?;
            }
            self.open.push(dir);
            return Ok(());
        }
        ensure!(!was_directory, "it exists, and is a directory");
        match header.entry_type() {
            EntryType::Regular => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let mut file = File::from(openat(parent, &self.partial, flags, Mode::RUSR)?);
                ensure!(io::copy(entry, &mut file)? == entry.size(), "the copy was cut short");
                fchown(&file, Some(user), Some(group))?;
                file.set_permissions(Permissions::from_mode(mode))?;
                if let Some(time) = UNIX_EPOCH.checked_add(Duration::from_secs(header.mtime()?)) {
                    file.set_modified(time)?;
                }
            }
            EntryType::Symlink => {
                let target = entry.link_name()?.context("a link has no target")?;
                let depth = self.open.len().checked_sub(2);
                if self.owner == Owner::Node && !depth.is_some_and(|depth| stays_inside(&target, depth)) {
                    self.tally.note(
                        shown.as_os_str().as_bytes(),
                        "was left out: it is a link that leads out of the copy",
                    );
                    return Ok(());
                }
                symlinkat(&*target, parent, &self.partial)?;
                let (user, group) = (Uid::from_raw(user), Gid::from_raw(group));
                chownat(parent, &self.partial, Some(user), Some(group), AtFlags::SYMLINK_NOFOLLOW)?;
            }
            _ => bail!("it is neither a file, a directory nor a link"),
        }
        Ok(renameat(parent, &self.partial, parent, name)?)
    }

    /// The sender has renamed what git would obey. But the halves of a repository could come in two copies.
    fn require_harmless_to_git(&self, name: &OsStr, shown: &Path) -> Result<()> {
        let (Owner::Node, Some(parent)) = (self.owner, self.open.last()) else { return Ok(()) };
        let has = |name: &str| matches!(parent.stat(name.as_ref()), Ok(Some(_)));

        let adds_orders = RUN_BY_GIT.iter().any(|armed| name.eq_ignore_ascii_case(armed)) && has("HEAD");
        let adds_head = name == "HEAD" && !has("HEAD") && RUN_BY_GIT.into_iter().any(has);
        ensure!(
            !adds_orders && !adds_head,
            "with {}, git would obey what is there already; copy into a new directory",
            plain_path(shown.as_os_str().as_bytes())
        );
        Ok(())
    }

    fn entry(&mut self, entry: &mut Entry<impl Read>) -> Result<()> {
        self.tally.add(entry.size(), self.job.limits)?;
        let path = entry.path()?.into_owned();
        let inner = path.strip_prefix(TOP)?;
        let depth = inner.iter().count();
        let is_plain = inner.components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(
            is_plain && depth <= MAX_DEPTH && (depth == 0) == self.open.is_empty(),
            "the stream has a bad path"
        );
        if depth == 0 {
            let failed = || format!("cannot write {}", plain_path(self.job.path.as_bytes()));
            self.top = destination(self.job, self.owner, entry.header().entry_type().is_dir())
                .with_context(failed)?;
            self.open.push(Dir::open(self.top.parent().unwrap_or(&self.top)).with_context(failed)?);
        }
        ensure!(depth < self.open.len(), "the stream is out of order");
        self.open.truncate(depth + 1);
        let shown: PathBuf = self.top.iter().chain(inner).collect();
        self.require_harmless_to_git(shown.file_name().unwrap_or_default(), &shown)?;
        let written = self.write(entry, shown.file_name().unwrap_or(".".as_ref()), &shown);
        if written.is_err()
            && let Some(parent) = self.open.last()
        {
            let _ = unlinkat(parent, &self.partial, AtFlags::empty());
        }
        written.with_context(|| format!("cannot write {}", plain_path(shown.as_os_str().as_bytes())))
    }
}

/// It adds to a directory that exists, and replaces the files in it that the stream has too.
pub fn unpack(job: &Unpack, owner: Owner, input: impl Read) -> Result<Tally> {
    // Another copy may be writing into the same directory.
    let partial = format!("agentguard-partial-{:x}", random::number()?);
    let mut unpacker =
        Unpacker { job, owner, open: Vec::new(), top: PathBuf::new(), partial, tally: Tally::default() };
    let mut archive = Archive::new(io::BufReader::with_capacity(256 << 10, Restarting(input)));
    for entry in archive.entries()? {
        unpacker.entry(&mut entry?)?;
    }
    // Or the sender would fail on the stream's last block.
    io::copy(&mut archive.into_inner().take(1 << 20), &mut io::sink())?;
    Ok(unpacker.tally)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_chain_of_links_leads_out() {
        for (target, depth) in [("a/b", 0), ("./a", 0), (".", 0), ("../a", 1), ("../..", 2)] {
            assert!(stays_inside(target.as_ref(), depth), "{target}");
        }
        for (target, depth) in [("/etc", 9), ("..", 0), ("../../a", 1), ("a/..", 9), ("up/../x", 9)] {
            assert!(!stays_inside(target.as_ref(), depth), "{target}");
        }
    }
}
