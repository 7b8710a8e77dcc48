//! Packs a file or a tree into a tar stream. Symlinks are not followed, except in the given path
//! itself.

use std::ffi::{OsStr, OsString};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use tar::{Builder, EntryType, Header};

use agentguard_plan::model::text::display_path;
use agentguard_sys::dir::Dir;
use agentguard_sys::fs::{FileType, Metadata};

use crate::limits::{MAX_DEPTH, MAX_ENTRIES, MAX_PATH, TransferLimits, TransferStats};
use crate::walk::{Timestamp, TreeEntry};

/// The name of the top entry in the stream. The receiver chooses the real name.
pub const TOP: &str = "top";
/// The longest link target that fits into a tar header.
const MAX_SHORT_LINK: usize = 100;

/// The parameters for packing a tree.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pack {
    pub path: OsString,
    pub limits: TransferLimits,
    /// The name of the top entry, if the stream is for another program. Such a stream has no setuid
    /// or setgid bits.
    pub export_as: Option<OsString>,
    /// If set, only the files that have changed since then are included.
    pub since: Option<Timestamp>,
}

impl Pack {
    pub fn new(path: &Path, limits: TransferLimits) -> Self {
        Self {
            path: path.into(),
            limits,
            export_as: None,
            since: None,
        }
    }
}

struct Packer<'a, W: Write> {
    job: &'a Pack,
    /// The output archive, or `None` when only measuring.
    archive: Option<Builder<W>>,
    stats: TransferStats,
}

/// An entry's path in the stream, and its source path for use in messages.
struct EntryPaths {
    packed: PathBuf,
    source: PathBuf,
}

/// Appends a link with exactly this target. `Builder::append_link` would normalize it.
fn append_link(
    archive: &mut Builder<impl Write>,
    mut header: Header,
    path: &Path,
    target: &[u8],
) -> io::Result<()> {
    if target.len() > MAX_SHORT_LINK {
        let mut long = Header::new_gnu();
        long.set_entry_type(EntryType::GNULongLink);
        long.set_mode(0o644);
        long.set_size(target.len() as u64 + 1);
        archive.append_data(&mut long, "@LongLink", target.chain(&[0][..]))?;
    }
    header.set_link_name_literal(&target[..target.len().min(MAX_SHORT_LINK)])?;
    archive.append_data(&mut header, path, io::empty())
}

impl<W: Write> Packer<'_, W> {
    fn header(&self, stat: &Metadata, kind: EntryType) -> Header {
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(
            stat.mode.permissions()
                & if self.job.export_as.is_some() {
                    0o1777
                } else {
                    0o7777
                },
        );
        header.set_uid(stat.owner.uid.into());
        header.set_gid(stat.owner.gid.into());
        header.set_mtime(stat.modified.seconds.try_into().unwrap_or(0));
        header.set_size(0);
        header
    }

    fn file(
        &mut self,
        parent: &Dir,
        name: &OsStr,
        stat: &Metadata,
        paths: &EntryPaths,
    ) -> Result<()> {
        let size = stat.size;
        self.stats.add(size, self.job.limits)?;
        let mut header = self.header(stat, EntryType::Regular);
        let Some(archive) = &mut self.archive else {
            return Ok(());
        };
        let file = parent.file(name)?;
        header.set_size(size);
        // The stream must have as many bytes as its header says, even if the file shrinks.
        archive.append_data(
            &mut header,
            &paths.packed,
            (&file).chain(io::repeat(0)).take(size),
        )?;
        let version = |stat: &Metadata| (stat.inode, stat.size, stat.changed);
        if version(&Metadata::of(&file)?) != version(stat) {
            self.stats.note(
                &paths.source,
                "changed while it was copied, so the copy may be inconsistent",
            )?;
        }
        Ok(())
    }

    fn directory(&mut self, dir: &Dir, stat: &Metadata, paths: &EntryPaths) -> Result<()> {
        self.stats.add(0, self.job.limits)?;
        let mut header = self.header(stat, EntryType::Directory);
        if let Some(archive) = &mut self.archive {
            archive.append_data(&mut header, &paths.packed, io::empty())?;
        }
        if dir.is_on_proc_or_sysfs()? {
            return self
                .stats
                .note(&paths.source, "was left empty: it holds no real files");
        }
        ensure!(
            paths.packed.iter().count() <= MAX_DEPTH,
            "the tree is more than {MAX_DEPTH} directories deep"
        );
        let names = dir.names(MAX_ENTRIES as usize)?;
        self.stats.check_entry_limit(names.len())?;
        for name in &names {
            self.entry(
                dir,
                name,
                &EntryPaths {
                    packed: paths.packed.join(name),
                    source: paths.source.join(name),
                },
            )?;
        }
        Ok(())
    }

    fn entry(&mut self, parent: &Dir, name: &OsStr, paths: &EntryPaths) -> Result<()> {
        let failed = || format!("cannot read {}", display_path(&paths.source));
        let Some(stat) = parent.stat(name).with_context(failed)? else {
            return Ok(());
        };
        ensure!(
            paths.packed.as_os_str().len() < MAX_PATH,
            "the tree has a path of more than {MAX_PATH} bytes"
        );
        match stat.file_type() {
            FileType::Directory => match parent.dir(name) {
                Ok(dir) => self.directory(&dir, &stat, paths),
                // lost+found belongs to the node's root, so the guest cannot open it.
                Err(_) if name == "lost+found" => Ok(()),
                Err(error) => Err(error).with_context(failed),
            },
            _ if self
                .job
                .since
                .is_some_and(|since| TreeEntry { parent, name, stat }.changed_at() < since) =>
            {
                Ok(())
            }
            FileType::RegularFile => self.file(parent, name, &stat, paths).map_err(|error| {
                if error.is::<io::Error>() {
                    error.context(failed())
                } else {
                    error
                }
            }),
            FileType::Symlink => {
                self.stats.add(0, self.job.limits)?;
                let header = self.header(&stat, EntryType::Symlink);
                let Some(archive) = &mut self.archive else {
                    return Ok(());
                };
                let target = parent.link_target(name).with_context(failed)?;
                Ok(append_link(
                    archive,
                    header,
                    &paths.packed,
                    target.as_bytes(),
                )?)
            }
            _ => {
                self.stats.note(
                    &paths.source,
                    "was left out: it is a pipe, a socket or a device",
                )?;
                self.stats.add(0, self.job.limits)
            }
        }
    }

    fn top(&mut self) -> Result<()> {
        let given = Path::new(&self.job.path);
        let failed = || format!("cannot read {}", display_path(given));
        let real = given.canonicalize().with_context(failed)?;
        let parent = Dir::open(real.parent().unwrap_or(&real)).with_context(failed)?;
        let name = real.file_name().unwrap_or(".".as_ref());
        let kind = parent.stat(name)?.as_ref().map(Metadata::file_type);
        if !matches!(kind, Some(FileType::Directory | FileType::RegularFile)) {
            bail!("{}: it is neither a file nor a directory", failed());
        }
        let packed = self.job.export_as.clone().unwrap_or(TOP.into()).into();
        self.entry(
            &parent,
            name,
            &EntryPaths {
                packed,
                source: given.into(),
            },
        )
    }
}

/// Measures the tree without packing it. Fails if it exceeds a limit.
pub fn measure(job: &Pack) -> Result<TransferStats> {
    let mut packer = Packer::<io::Sink> {
        job,
        archive: None,
        stats: TransferStats::default(),
    };
    packer.top()?;
    Ok(packer.stats)
}

/// Writes the tree to `output` as a tar stream. Writes nothing if it exceeds a limit.
pub fn pack(job: &Pack, output: impl Write) -> Result<TransferStats> {
    measure(job)?;
    let archive = Builder::new(io::BufWriter::with_capacity(256 << 10, output));
    let mut packer = Packer {
        job,
        archive: Some(archive),
        stats: TransferStats::default(),
    };
    packer.top()?;
    if let Some(archive) = packer.archive {
        archive.into_inner()?.flush()?;
    }
    Ok(packer.stats)
}
