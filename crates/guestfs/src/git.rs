//! Prevents git on the node from running commands that a guest has configured.
//!
//! The process that writes a tree to the node makes every decision from the entries it has
//! received, so a guest gains nothing by changing its files during the copy. Git ignores a
//! directory that has no `HEAD`. That file is therefore written under a temporary name, and renamed
//! once the rest of its directory has been sanitized.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use agentguard_sys::dir::{Dir, read_up_to};

use crate::git_formats::{has_setting, is_safe_index, is_sha256, pointer_target};
use crate::limits::TransferStats;
use crate::saved::{MAX_GIT_BYTES, SavedEntry};

/// The entries of a git directory that make git run a program, or look for its configuration
/// elsewhere.
const CONFIGURATION: [&str; 4] = ["config", "config.worktree", "hooks", "commondir"];
/// Entries that describe an operation in progress, and can also name programs. An older version
/// would be useless, so they are never restored.
const OPERATIONS: [&str; 3] = ["rebase-merge", "rebase-apply", "sequencer"];
/// Git cannot read a repository without these extensions, and they cannot make it run anything.
const FORMAT_EXTENSIONS: [(&str, &str); 2] =
    [("objectformat", "sha256"), ("refstorage", "reftable")];
const MAX_CONFIG: u64 = 1 << 20;
const MAX_INDEX: u64 = 256 << 20;

/// Returns whether an entry of this name in a git directory can make git run a program.
pub fn is_control_file(name: &OsStr) -> bool {
    CONFIGURATION
        .iter()
        .chain(&OPERATIONS)
        .any(|control| name.eq_ignore_ascii_case(control))
}

pub fn is_dot_git(name: &OsStr) -> bool {
    name.eq_ignore_ascii_case(".git")
}

fn is_index(name: &OsStr) -> bool {
    let name = name.as_bytes().to_ascii_lowercase();
    name == b"index" || name.starts_with(b"sharedindex.")
}

/// Returns whether the directory has a `HEAD` that git would accept, which is anything but a
/// directory.
pub fn has_head(directory: &Dir) -> bool {
    exists(directory, "HEAD".as_ref()) && directory.dir("HEAD".as_ref()).is_err()
}

/// Returns whether the outermost repository containing `path`, in the tree at `root`, uses SHA-256
/// object ids.
pub fn uses_sha256(root: &Dir, path: &Path) -> bool {
    let config = path
        .ancestors()
        .filter_map(|above| root.file_beneath(above.join(".git/config")).ok())
        .last();
    config
        .and_then(|file| read_up_to(file, MAX_CONFIG).ok())
        .is_some_and(|config| is_sha256(&config))
}

/// Builds a configuration that has only the guest's repository format. Returns `None` for git's
/// default format.
fn format_only(config: &[u8]) -> Option<SavedEntry> {
    let is_used =
        |(key, value): &&(&str, &str)| has_setting(config, &format!("extensions.{key}"), value);
    let lines = FORMAT_EXTENSIONS
        .iter()
        .filter(is_used)
        .map(|(key, value)| format!("\t{key} = {value}\n"));
    let extensions: String = lines.collect();
    if extensions.is_empty() {
        return None;
    }
    let content = format!("[core]\n\trepositoryformatversion = 1\n[extensions]\n{extensions}");
    Some(SavedEntry::File {
        mode: 0o644,
        content: content.into(),
    })
}

fn read_saved(directory: &Dir, name: &OsStr) -> Option<SavedEntry> {
    SavedEntry::read(directory, name, &mut { MAX_GIT_BYTES })
        .ok()
        .flatten()
}

fn exists(directory: &Dir, name: &OsStr) -> bool {
    !matches!(directory.stat(name), Ok(None))
}

/// A directory on the node that has received an entry with a special meaning for git.
pub struct GitDirectory {
    /// The directory's path in the guest.
    path: PathBuf,
    /// The prefix of the temporary names.
    prefix: OsString,
    is_repository: bool,
    heads: Vec<OsString>,
    /// The entries that were written under a temporary name.
    withheld: Vec<OsString>,
    /// New entries that are ordinary files, unless a `HEAD` also arrives.
    suspects: Vec<OsString>,
    indexes: Vec<OsString>,
}

/// What [`GitDirectory::finish`] needs to know about the rest of the copy.
pub struct GitContext<'a> {
    pub originals: &'a BTreeMap<PathBuf, SavedEntry>,
    /// Returns whether a relative target, resolved from a directory in the guest, is a directory in
    /// this copy.
    pub resolves_to_directory: &'a dyn Fn(&Path, &Path) -> bool,
}

impl GitDirectory {
    /// Creates the state for one directory. `is_repository` is true if it is already known to be a
    /// git directory.
    pub fn new(path: PathBuf, prefix: &str, is_repository: bool) -> Self {
        let [heads, withheld, suspects, indexes] = Default::default();
        Self {
            path,
            prefix: prefix.into(),
            is_repository,
            heads,
            withheld,
            suspects,
            indexes,
        }
    }

    /// Returns whether an entry of this name has a special meaning for git.
    pub fn is_special_entry(name: &OsStr, is_directory: bool) -> bool {
        is_control_file(name)
            || (!is_directory
                && (name.eq_ignore_ascii_case("HEAD") || is_dot_git(name) || is_index(name)))
    }

    pub fn is_repository(&self) -> bool {
        self.is_repository || self.heads.iter().any(|name| name == "HEAD")
    }

    fn temporary(&self, name: &OsStr) -> OsString {
        [&self.prefix, name].join(OsStr::new("."))
    }

    /// Returns the name under which to write an entry. `is_protected` is true if git reads the
    /// entry regardless of its location.
    pub fn admit(&mut self, directory: &Dir, name: &OsStr, is_protected: bool) -> OsString {
        if is_protected || is_dot_git(name) || (self.is_repository && is_control_file(name)) {
            self.withheld.push(name.into());
        } else if is_control_file(name) {
            if !exists(directory, name) {
                self.suspects.push(name.into());
            }
            return name.into();
        } else if is_index(name) {
            self.indexes.push(name.into());
        } else if has_head(directory) {
            return name.into();
        } else {
            self.heads.push(name.into());
        }
        self.temporary(name)
    }

    /// Renames the guest's version of an entry to a name that git ignores, and returns that name.
    fn set_aside(&self, directory: &Dir, name: &OsStr) -> Result<String> {
        let temporary = self.temporary(name);
        let mut aside = format!("{}.from-guest", name.display());
        for number in 2.. {
            if !exists(directory, aside.as_ref()) {
                directory.rename(&temporary, &aside)?;
                break;
            }
            // An earlier copy to the same destination has already saved this version.
            if number == 2
                && read_saved(directory, aside.as_ref())
                    .is_some_and(|it| Some(it) == read_saved(directory, &temporary))
            {
                directory.remove_all(&temporary)?;
                break;
            }
            aside = format!("{}.from-guest-{number}", name.display());
        }
        Ok(aside)
    }

    /// Accepts a withheld entry if it is safe. Otherwise sets it aside, and restores the original
    /// if there is one.
    fn finalize_entry(
        &self,
        directory: &Dir,
        name: &OsStr,
        context: &GitContext,
        stats: &mut TransferStats,
    ) -> Result<()> {
        let path = self.path.join(name);
        let temporary = self.temporary(name);
        let original = context.originals.get(&path);
        let is_compared = original.is_some() || directory.dir(&temporary).is_err();
        let received = if is_compared {
            read_saved(directory, &temporary)
        } else {
            None
        };
        let is_safe = match &received {
            Some(received) if Some(received) == original => true,
            Some(SavedEntry::File { content, .. }) if is_dot_git(name) => pointer_target(content)
                .is_some_and(|target| (context.resolves_to_directory)(&self.path, target)),
            _ => false,
        };
        let is_free = !exists(directory, name);
        if is_safe && is_free {
            return Ok(directory.rename(&temporary, name)?);
        }
        let minimal = match &received {
            Some(SavedEntry::File { content, .. }) if name == "config" => format_only(content),
            _ => None,
        };
        let is_operation = OPERATIONS.iter().any(|operation| name == *operation);
        let replacement = original
            .or(minimal.as_ref())
            .filter(|_| is_free && !is_operation);
        replacement
            .map(|saved| saved.write(directory, name))
            .transpose()?;
        if exists(directory, &temporary) {
            let aside = self.set_aside(directory, name)?;
            let restored = if replacement.and(original).is_some() {
                "; the original was restored"
            } else {
                ""
            };
            stats.note(
                &path,
                &format!(
                    "was renamed to {aside}, because git could use it to run commands{restored}"
                ),
            )?;
        }
        Ok(())
    }

    /// Withholds the control files of a directory that has turned out to be a git directory.
    fn withhold_suspects(&mut self, directory: &Dir) -> Result<()> {
        for name in std::mem::take(&mut self.suspects) {
            if exists(directory, &name) {
                directory.rename(&name, self.temporary(&name))?;
            }
            self.withheld.push(name);
        }
        ensure!(
            !CONFIGURATION
                .iter()
                .chain(&OPERATIONS)
                .any(|control| exists(directory, control.as_ref())),
            "the directory already contains files that git could use to run commands; copy into a new directory"
        );
        // Include missing control files, so that originals that the guest deleted are restored.
        let missing = CONFIGURATION
            .iter()
            .filter(|name| !self.withheld.iter().any(|held| held == **name));
        self.withheld
            .extend(missing.map(OsString::from).collect::<Vec<_>>());
        Ok(())
    }

    fn finalize_index(
        &self,
        directory: &Dir,
        name: &OsStr,
        stats: &mut TransferStats,
    ) -> Result<()> {
        let temporary = self.temporary(name);
        let read = |directory: &Dir, name: &OsStr, limit| {
            directory
                .file(name)
                .and_then(|file| read_up_to(file, limit))
        };
        let is_safe = || {
            // A worktree's git directory is two levels below the one that has the configuration.
            let up = |directory: Dir| directory.dir("..".as_ref());
            let is_worktree = exists(directory, "commondir".as_ref());
            let common = if is_worktree {
                directory.dir("..".as_ref()).and_then(up)
            } else {
                directory.dir(".".as_ref())
            };
            let config = common.and_then(|common| {
                read(&common, "config".as_ref(), MAX_CONFIG)
                    .or_else(|_| read(&common, &self.temporary("config".as_ref()), MAX_CONFIG))
            });
            let is_sha256 = config.is_ok_and(|config| is_sha256(&config));
            read(directory, &temporary, MAX_INDEX)
                .is_ok_and(|index| is_safe_index(&index, is_sha256))
        };
        // A symlink can only be here if it is unchanged from the original.
        if !self.is_repository || directory.link_target(&temporary).is_ok() || is_safe() {
            return Ok(directory.rename(&temporary, name)?);
        }
        let aside = self.set_aside(directory, name)?;
        let note = format!(
            "was renamed to {aside}, because it is not a valid index; `git reset` builds a new one"
        );
        stats.note(&self.path.join(name), &note)
    }

    /// Sanitizes the directory, and then renames its `HEAD` into place.
    pub fn finish(
        mut self,
        directory: &Dir,
        context: &GitContext,
        stats: &mut TransferStats,
    ) -> Result<()> {
        // On a case-insensitive file system, `head` is the same name.
        if !self.heads.is_empty() && exists(directory, &self.temporary("HEAD".as_ref())) {
            self.is_repository = true;
            self.withhold_suspects(directory)?;
        }
        for name in &self.withheld {
            self.finalize_entry(directory, name, context, stats)?;
        }
        let has_arrived = |name: &&OsString| exists(directory, &self.temporary(name));
        for name in self.indexes.iter().filter(has_arrived) {
            self.finalize_index(directory, name, stats)?;
        }
        for name in self.heads.iter().filter(has_arrived) {
            directory.rename(self.temporary(name), name)?;
        }
        Ok(())
    }
}
