//! Sanitizes a tree that is copied from a guest to the node.
//!
//! Symlinks and git's control files can be evaluated only when the whole tree is known, so they are
//! finalized last.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use agentguard_plan::model::text::display_path;
use agentguard_sys::dir::Dir;

use crate::git::{self, GitContext, GitDirectory};
use crate::limits::TransferStats;
use crate::links::{LinkResolver, LinkVerdict, passes_only_directories};
use crate::originals::Originals;

/// The memory limit for the paths of all directories and symlinks.
const MAX_PATH_BYTES: usize = 64 << 20;

/// The state of a tree that is being received.
///
/// A "stored path" is relative to the directory on the node that contains the copy. All other paths
/// are paths in the guest.
pub struct TreeSanitizer<'a> {
    root: &'a Path,
    originals: &'a Originals,
    /// The prefix of temporary names.
    temp_prefix: String,
    /// The stored path of each directory.
    directories: HashMap<PathBuf, PathBuf>,
    link_targets: HashMap<PathBuf, OsString>,
    /// Each symlink's guest path and stored path, in the order received.
    links: Vec<(PathBuf, PathBuf)>,
    /// The directories that contain git's special entries, by stored path.
    git: BTreeMap<PathBuf, GitDirectory>,
    path_bytes: usize,
}

fn open(enclosing_dir: &Dir, stored: &Path) -> Result<Dir> {
    Ok(stored
        .iter()
        .try_fold(enclosing_dir.dir(".".as_ref())?, |parent, name| {
            parent.dir(name)
        })?)
}

impl<'a> TreeSanitizer<'a> {
    pub fn new(root: &'a Path, originals: &'a Originals, temp_prefix: &str) -> Self {
        Self {
            root,
            originals,
            temp_prefix: temp_prefix.into(),
            directories: HashMap::new(),
            link_targets: HashMap::new(),
            links: Vec::new(),
            git: BTreeMap::new(),
            path_bytes: 0,
        }
    }

    /// Returns an entry's path in the guest, given its path relative to the top of the tree.
    pub fn guest_path(&self, inner: &Path) -> PathBuf {
        self.root.iter().chain(inner).collect()
    }

    fn is_stale(&self, path: &Path) -> bool {
        !self.originals.stale.is_empty() && self.originals.stale.contains(&display_path(path))
    }

    /// Returns whether to skip the entry because the copy inherited it unchanged from its base
    /// container. Nothing is skipped if that also applies to the top of the tree, because the user
    /// asked for it by name.
    pub fn skips(&self, path: &Path, stats: &mut TransferStats) -> Result<bool> {
        if !self.is_stale(path) || self.is_stale(self.root) {
            return Ok(false);
        }
        if !path.parent().is_some_and(|parent| self.is_stale(parent)) {
            stats.note(
                path,
                "was left out: it comes from the base, and the command did not touch it",
            )?;
        }
        Ok(true)
    }

    /// Returns the mode that the entry had on the node, if the guest has left it unchanged.
    pub fn original_mode(&self, path: &Path, mode: u32, is_directory: bool) -> Option<u32> {
        let original = self
            .originals
            .modes
            .get(path)
            .filter(|original| *original & 0o777 == mode & 0o777)?;
        // A file may have replaced a setgid directory.
        Some(if is_directory {
            *original
        } else {
            original & 0o777
        })
    }

    fn stored_parent(&self, path: &Path) -> PathBuf {
        path.parent()
            .and_then(|parent| self.directories.get(parent))
            .cloned()
            .unwrap_or_default()
    }

    fn charge_path_bytes(&mut self, bytes: usize) -> Result<()> {
        self.path_bytes += bytes;
        ensure!(
            self.path_bytes <= MAX_PATH_BYTES,
            "the paths of the tree's directories and links exceed 64 MiB; copy a part of it"
        );
        Ok(())
    }

    /// Returns the name under which to write an entry that would be called `name`.
    pub fn admit(
        &mut self,
        parent: &Dir,
        path: &Path,
        name: &OsStr,
        is_directory: bool,
    ) -> Result<OsString> {
        let stored_parent = self.stored_parent(path);
        let mut stored_name = name.to_owned();
        let is_protected =
            self.originals.git.contains_key(path) || self.originals.referenced.contains(path);
        if is_protected || GitDirectory::is_special_entry(name, is_directory) {
            self.charge_path_bytes(path.as_os_str().len())?;
            let new = || {
                let is_repository =
                    stored_parent.file_name().is_some_and(git::is_dot_git) || git::has_head(parent);
                GitDirectory::new(
                    path.parent().unwrap_or(path).into(),
                    &self.temp_prefix,
                    is_repository,
                )
            };
            let directory = self.git.entry(stored_parent.clone()).or_insert_with(new);
            stored_name = directory.admit(parent, name, is_protected);
        }
        if is_directory {
            self.charge_path_bytes(path.as_os_str().len())?;
            self.directories
                .insert(path.into(), stored_parent.join(&stored_name));
        }
        Ok(stored_name)
    }

    pub fn defer_link(&mut self, path: &Path, stored_name: &OsStr, target: OsString) -> Result<()> {
        self.charge_path_bytes(path.as_os_str().len() + target.len())?;
        self.links
            .push((path.into(), self.stored_parent(path).join(stored_name)));
        self.link_targets.insert(path.into(), target);
        Ok(())
    }

    /// Returns whether git would follow a link at this path, to write a file or to find its
    /// configuration.
    fn is_followed_by_git(&self, path: &Path, stored: &Path) -> bool {
        let is_git_directory = |above: &Path| {
            above.file_name().is_some_and(git::is_dot_git)
                || self.git.get(above).is_some_and(GitDirectory::is_repository)
        };
        let next_referenced = self.originals.referenced.range(path.to_owned()..).next();
        stored.ancestors().skip(1).any(is_git_directory)
            || next_referenced.is_some_and(|it| it.starts_with(path))
    }

    fn create_links(&self, enclosing_dir: &Dir, stats: &mut TransferStats) -> Result<()> {
        let is_directory = |path: &Path| self.directories.contains_key(path);
        let resolver = LinkResolver::new(self.root, &self.link_targets, &is_directory);
        for (path, stored) in &self.links {
            let Some(received) = self.link_targets.get(path) else {
                continue;
            };
            let is_original = self.originals.links.get(path) == Some(received);
            let received = Path::new(received);
            if !is_original && self.is_followed_by_git(path, stored) {
                let target = display_path(received);
                stats.note(
                    path,
                    &format!("was left out: it links to {target}, and git would follow it"),
                )?;
                continue;
            }
            let target = match if is_original {
                LinkVerdict::Keep
            } else {
                resolver.judge(path, received)?
            } {
                LinkVerdict::Keep => received.to_owned(),
                LinkVerdict::Rewrite(target) => {
                    let (old, new) = (display_path(received), display_path(&target));
                    stats.note(path, &format!("now links to {new} instead of {old}"))?;
                    target
                }
                LinkVerdict::Outside => {
                    let target = display_path(received);
                    stats.note(
                        path,
                        &format!("was left out: it links to {target}, which is not in the copy"),
                    )?;
                    continue;
                }
            };
            let create = || {
                let parent = open(enclosing_dir, stored.parent().unwrap_or(stored))?;
                parent.create_symlink(&self.temp_prefix, &target)?;
                anyhow::Ok(
                    parent.rename(&self.temp_prefix, stored.file_name().unwrap_or_default())?,
                )
            };
            create().with_context(|| format!("cannot write the link {}", display_path(path)))?;
        }
        Ok(())
    }

    /// Creates the symlinks and sanitizes the git directories. `enclosing_dir` is the directory
    /// that contains the tree.
    pub fn finish(self, enclosing_dir: &Dir, stats: &mut TransferStats) -> Result<()> {
        self.create_links(enclosing_dir, stats)?;
        let is_directory = |path: &Path| self.directories.contains_key(path);
        let resolves_to_directory =
            |from: &Path, to: &Path| passes_only_directories(from, to, &is_directory);
        let context = GitContext {
            originals: &self.originals.git,
            resolves_to_directory: &resolves_to_directory,
        };
        // Subdirectories come first, because finishing a directory may rename them.
        for (stored, directory) in self.git.into_iter().rev() {
            let finished = open(enclosing_dir, &stored)
                .and_then(|opened| directory.finish(&opened, &context, stats));
            finished.with_context(|| {
                format!("cannot write the git directory {}", display_path(&stored))
            })?;
        }
        Ok(())
    }
}
