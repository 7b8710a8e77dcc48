//! Unpacks a stream written by [`crate::pack`]. Symlinks inside the destination are never followed.

use std::ffi::{OsStr, OsString};
use std::fs::{self, Permissions};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, fchown};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use tar::{Archive, Entry, EntryType};

use agentguard_plan::model::text::display_path;
use agentguard_sys::dir::Dir;
use agentguard_sys::fs::{FileType, Metadata, Owner};
use agentguard_sys::random;
use agentguard_sys::restart::RetryOnInterrupt;

use crate::limits::{MAX_DEPTH, TransferLimits, TransferStats};
use crate::originals::Originals;
use crate::pack::TOP;
use crate::sanitize::TreeSanitizer;

/// The parameters for unpacking a stream.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Unpack {
    pub path: OsString,
    /// The name to create inside `path` if that is a directory. If `None`, `path` is the
    /// destination itself.
    pub name: Option<OsString>,
    pub limits: TransferLimits,
    /// Whether existing entries also get the new owner, and a `.git` directory is replaced instead
    /// of merged.
    pub take_ownership: bool,
}

/// Determines who owns the new files, and which mode bits they keep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileOwnership {
    /// The node's root. Nothing is setuid or writable by others, and no symlink points outside the
    /// copy.
    Node,
    /// A user in a guest. A file that is replaced keeps its owner.
    Guest(Owner),
    /// The owners and modes recorded in the stream.
    Preserve,
}

/// Creates the missing parents of `path`. Each new directory gets the owner of its parent.
fn make_parents(path: &Path) -> io::Result<()> {
    let missing: Vec<_> = path
        .ancestors()
        .skip(1)
        .take_while(|parent| !parent.exists())
        .collect();
    for directory in missing.into_iter().rev() {
        let parent_metadata = directory.parent().unwrap_or(directory).metadata()?;
        fs::create_dir(directory)?;
        chown(
            directory,
            Some(parent_metadata.uid()),
            Some(parent_metadata.gid()),
        )?;
    }
    Ok(())
}

/// Returns the destination path, with the symlinks in the admin's path resolved.
fn destination(job: &Unpack, owner: FileOwnership, is_directory: bool) -> Result<PathBuf> {
    let given = std::path::absolute(&job.path)?;
    // A restored file replaces a symlink that the guest has put in its place.
    if owner == FileOwnership::Preserve && job.name.is_none() && !is_directory && given.is_symlink()
    {
        return Ok(given);
    }
    if given.is_dir() {
        let real = given.canonicalize()?;
        return Ok(job
            .name
            .as_ref()
            .map_or(real.clone(), |name| real.join(name)));
    }
    if let Ok(existing) = given.metadata() {
        ensure!(
            existing.is_file(),
            "it is a device or a pipe; to read a file, use `agentguard exec CT cat PATH`"
        );
        return Ok(given.canonicalize()?);
    }
    let name = job
        .name
        .as_ref()
        .filter(|_| !is_directory && job.path.as_bytes().ends_with(b"/"));
    let path = name.map_or(given.clone(), |name| given.join(name));
    make_parents(&path)?;
    Ok(path)
}

struct Unpacker<'a> {
    job: &'a Unpack,
    owner: FileOwnership,
    /// Set if the tree arrives on the node.
    sanitizer: Option<TreeSanitizer<'a>>,
    /// The open directories, from the one that contains the copy down to the last entry.
    open: Vec<Dir>,
    top: PathBuf,
    /// The temporary name under which a file is written before it replaces the old one.
    temp_name: String,
    stats: TransferStats,
}

impl Unpacker<'_> {
    /// Returns the owner and the permissions for a new entry that replaces `old`.
    fn attributes(&self, header: &tar::Header, old: Option<&Metadata>) -> Result<(Owner, u32)> {
        let mode = header.mode()?;
        Ok(match (self.owner, old) {
            (FileOwnership::Preserve, _) => {
                let owner = Owner {
                    uid: header.uid()?.try_into()?,
                    gid: header.gid()?.try_into()?,
                };
                (owner, mode & 0o7777)
            }
            // A private file stays private.
            (FileOwnership::Node, Some(old)) => {
                (old.owner, mode & 0o755 & (old.mode.permissions() | 0o711))
            }
            (FileOwnership::Node, None) => (Owner::effective(), mode & 0o755),
            (FileOwnership::Guest(_), Some(old)) if !self.job.take_ownership => {
                (old.owner, mode & 0o777)
            }
            (FileOwnership::Guest(owner), _) => (owner, mode & 0o777),
        })
    }

    /// Writes an entry to `path`. `inner` is its path below the top of the tree.
    fn write(&mut self, entry: &mut Entry<impl Read>, inner: &Path, path: &Path) -> Result<()> {
        let parent = self.open.last().context("the stream is out of order")?;
        let header = entry.header().clone();
        let mut name = path.file_name().unwrap_or(".".as_ref()).to_owned();
        let mut original_mode = None;
        if let Some(sanitizer) = &mut self.sanitizer {
            let source = sanitizer.guest_path(inner);
            name = sanitizer.admit(parent, &source, &name, header.entry_type().is_dir())?;
            original_mode =
                sanitizer.original_mode(&source, header.mode()?, header.entry_type().is_dir());
        }
        let name = name.as_os_str();
        // The old refs of a merged repository would hide the new ones.
        if self.job.take_ownership && name == ".git" && parent.dir(name).is_ok() {
            fs::remove_dir_all(path)?;
        }
        let old = parent.stat(name)?;
        let was_directory = old.as_ref().map(Metadata::file_type) == Some(FileType::Directory);
        let (owner, mode) = self.attributes(&header, old.as_ref())?;
        let mode = original_mode.unwrap_or(mode);
        if header.entry_type() == EntryType::Directory {
            ensure!(
                old.is_none() || was_directory,
                "it exists, and is not a directory"
            );
            if !was_directory {
                parent.create_dir(name)?;
            }
            let dir = parent.dir(name)?;
            let sets_attributes = !was_directory || self.owner == FileOwnership::Preserve;
            if sets_attributes || self.job.take_ownership {
                fchown(&dir, Some(owner.uid), Some(owner.gid))?;
            }
            // The top directory may be one such as /srv, whose mode the guest relies on.
            if sets_attributes || (self.job.take_ownership && inner.file_name().is_some()) {
                dir.set_permissions(mode)?;
            }
            self.open.push(dir);
            return Ok(());
        }
        ensure!(!was_directory, "it exists, and is a directory");
        match header.entry_type() {
            EntryType::Regular => {
                let mut file = parent.create_file(&self.temp_name)?;
                ensure!(
                    io::copy(entry, &mut file)? == entry.size(),
                    "the stream is truncated"
                );
                fchown(&file, Some(owner.uid), Some(owner.gid))?;
                file.set_permissions(Permissions::from_mode(mode))?;
                if let Some(time) = UNIX_EPOCH.checked_add(Duration::from_secs(header.mtime()?)) {
                    file.set_modified(time)?;
                }
            }
            EntryType::Symlink => {
                let target = entry.link_name_bytes().context("a link has no target")?;
                let target = OsStr::from_bytes(&target);
                if let Some(sanitizer) = &mut self.sanitizer {
                    return sanitizer.defer_link(&sanitizer.guest_path(inner), name, target.into());
                }
                parent.create_symlink(&self.temp_name, target.as_ref())?;
                parent.set_entry_owner(&self.temp_name, owner)?;
            }
            _ => bail!("it is neither a file, a directory nor a link"),
        }
        Ok(parent.rename(&self.temp_name, name)?)
    }

    fn entry(&mut self, entry: &mut Entry<impl Read>) -> Result<()> {
        self.stats.add(entry.size(), self.job.limits)?;
        let path = entry.path()?.into_owned();
        let inner = path.strip_prefix(TOP)?;
        let depth = inner.iter().count();
        let is_plain = inner
            .components()
            .all(|part| matches!(part, Component::Normal(_)));
        ensure!(
            is_plain && depth <= MAX_DEPTH && (depth == 0) == self.open.is_empty(),
            "the stream has a bad path"
        );
        if depth == 0 {
            let failed = || format!("cannot write {}", display_path(self.job.path.as_ref()));
            self.top = destination(self.job, self.owner, entry.header().entry_type().is_dir())
                .with_context(failed)?;
            self.open
                .push(Dir::open(self.top.parent().unwrap_or(&self.top)).with_context(failed)?);
        }
        if let Some(sanitizer) = &self.sanitizer
            && sanitizer.skips(&sanitizer.guest_path(inner), &mut self.stats)?
        {
            return Ok(());
        }
        ensure!(depth < self.open.len(), "the stream is out of order");
        self.open.truncate(depth + 1);
        let target: PathBuf = self.top.iter().chain(inner).collect();
        let written = self.write(entry, inner, &target);
        if written.is_err()
            && let Some(parent) = self.open.last()
        {
            let _ = parent.remove_file(&self.temp_name);
        }
        written.with_context(|| format!("cannot write {}", display_path(&target)))
    }
}

impl<'a> Unpacker<'a> {
    fn new(job: &'a Unpack, owner: FileOwnership) -> Result<Self> {
        // Another copy may be writing into the same directory.
        let temp_name = format!("agentguard-partial-{:x}", random::number()?);

        Ok(Self {
            job,
            owner,
            sanitizer: None,
            open: Vec::new(),
            top: PathBuf::new(),
            temp_name,
            stats: TransferStats::default(),
        })
    }

    fn run(mut self, input: impl Read) -> Result<TransferStats> {
        let mut archive = Archive::new(io::BufReader::with_capacity(
            256 << 10,
            RetryOnInterrupt(input),
        ));
        for entry in archive.entries()? {
            self.entry(&mut entry?)?;
        }
        // Drain the stream's last block, or the sender would fail with a broken pipe.
        io::copy(&mut archive.into_inner().take(1 << 20), &mut io::sink())?;
        if let Some((sanitizer, enclosing_dir)) = self.sanitizer.zip(self.open.first()) {
            sanitizer.finish(enclosing_dir, &mut self.stats)?;
        }
        Ok(self.stats)
    }
}

/// Unpacks a tree in a guest. It is merged into an existing directory, replacing files of the same
/// name.
pub fn unpack(job: &Unpack, owner: FileOwnership, input: impl Read) -> Result<TransferStats> {
    Unpacker::new(job, owner)?.run(input)
}

/// Like [`unpack`], but writes the guest's tree at `source` to the node.
pub fn unpack_on_node(
    job: &Unpack,
    source: &Path,
    originals: &Originals,
    input: impl Read,
) -> Result<TransferStats> {
    let mut unpacker = Unpacker::new(job, FileOwnership::Node)?;
    unpacker.sanitizer = Some(TreeSanitizer::new(source, originals, &unpacker.temp_name));
    unpacker.run(input)
}
