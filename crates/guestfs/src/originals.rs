//! Records the parts of a tree copied into a guest that would not be accepted from a guest: symlink
//! targets, git's configuration and unusual modes. They come from the administrator, so they may be
//! copied back if unchanged.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Result, bail, ensure};

use agentguard_plan::model::text::{display_path, shell_quote};
use agentguard_sys::dir::Dir;
use agentguard_sys::fs::FileType;

use crate::git;
use crate::git_formats::{pointer_target, settings};
use crate::limits::MAX_ENTRIES;
use crate::saved::{MAX_GIT_BYTES, SavedEntry};

/// The trusted originals of the trees copied into a guest. Each collection is keyed by the path in
/// the guest.
#[derive(Debug, Default)]
pub struct Originals {
    pub links: BTreeMap<PathBuf, OsString>,
    /// The entries that make git run a program or use another directory.
    pub git: BTreeMap<PathBuf, SavedEntry>,
    /// The included files and hook directories in the tree that a repository's configuration names,
    /// even if they do not exist. Those that exist are in `git` too.
    pub referenced: BTreeSet<PathBuf>,
    /// The modes that have bits outside 755.
    pub modes: BTreeMap<PathBuf, u32>,
    /// The entries that a copy inherited from its base container and that the command has not
    /// modified, formatted by [`display_path`].
    pub stale: BTreeSet<String>,
}

struct OriginalsScanner<'a> {
    originals: &'a mut Originals,
    node_root: &'a Path,
    guest_root: &'a Path,
    budget: u64,
}

/// Removes `.` and `..` from a path in the tree. Returns `None` if it is absolute or leaves the
/// tree.
fn normalize(path: &Path) -> Option<PathBuf> {
    let mut normal = PathBuf::new();
    for part in path.components() {
        match part {
            Component::Normal(name) => normal.push(name),
            Component::CurDir => {}
            Component::ParentDir if normal.pop() => {}
            _ => return None,
        }
    }
    Some(normal)
}

impl OriginalsScanner<'_> {
    /// Refuses a repository that needs files outside the tree, because git would not work in the
    /// guest.
    fn require_inside(&self, directory: &Path, targets: &[&Path]) -> Result<()> {
        let Some(target) = targets
            .iter()
            .find(|target| normalize(&directory.join(target)).is_none())
        else {
            return Ok(());
        };
        let directory = self.node_root.join(directory);
        let repositories: Vec<_> = directory
            .ancestors()
            .filter(|it| it.starts_with(self.node_root) && it.join(".git").exists())
            .collect();
        let name = |repository: Option<&&Path>| repository.map_or(directory.clone(), PathBuf::from);
        bail!(
            "the git repository {} is a worktree, a submodule or a shared clone, and needs the node's path {}; \
             copy a clone of the committed work instead: git clone --no-local {} DIR",
            display_path(&name(repositories.first())),
            display_path(target),
            shell_quote(&name(repositories.last()).to_string_lossy())
        )
    }

    fn check_references(&self, parent: &Dir, name: &OsStr, path: &Path) -> Result<()> {
        let directory = path.parent().unwrap_or(path);
        let is_alternates = path.ends_with("objects/info/alternates");
        if name != ".git" && !is_alternates {
            return Ok(());
        }
        match SavedEntry::read(parent, name, &mut { self.budget })? {
            Some(SavedEntry::Link(target)) => self.require_inside(directory, &[target.as_ref()]),
            Some(SavedEntry::File { content, .. }) if is_alternates => {
                let lines = content
                    .split(|byte| *byte == b'\n')
                    .filter(|line| !line.starts_with(b"#"));
                let targets: Vec<_> = lines
                    .map(|line| Path::new(OsStr::from_bytes(line)))
                    .collect();
                self.require_inside(directory.parent().unwrap_or(directory), &targets)
            }
            Some(SavedEntry::File { content, .. }) => {
                self.require_inside(directory, pointer_target(&content).as_slice())
            }
            _ => Ok(()),
        }
    }

    /// Protects an entry that git reads as configuration or hooks, and its target if it is a
    /// symlink.
    fn protect(&mut self, path: &Path) -> Result<()> {
        // A restored `HEAD` could turn the guest's files beside it into a repository.
        let can_be_held = |path: &PathBuf| {
            path.file_name()
                .is_some_and(|name| !name.eq_ignore_ascii_case("HEAD"))
        };
        let Some(path) = normalize(path).filter(can_be_held) else {
            return Ok(());
        };
        if !self
            .originals
            .referenced
            .insert(self.guest_root.join(&path))
        {
            return Ok(());
        }
        let on_node = self.node_root.join(&path);
        if let Some(real) = on_node.canonicalize().ok().filter(|real| *real != on_node)
            && let Ok(inner) = real.strip_prefix(self.node_root.canonicalize()?)
        {
            self.protect(inner)?;
        }
        let Ok(parent) = Dir::open(on_node.parent().unwrap_or(&on_node)) else {
            return Ok(());
        };
        let saved = SavedEntry::read(
            &parent,
            path.file_name().unwrap_or_default(),
            &mut self.budget,
        )?;
        self.originals
            .git
            .extend(saved.map(|saved| (self.guest_root.join(&path), saved)));
        Ok(())
    }

    /// Protects what a control file refers to. A guest could otherwise make even `git status` run
    /// its code.
    fn follow_references(&mut self, path: &Path, saved: &SavedEntry) -> Result<()> {
        let directory = path.parent().unwrap_or(path);
        let settings = match saved {
            SavedEntry::Link(target) => return self.protect(&directory.join(target)),
            SavedEntry::File { content, .. } => settings(content),
            SavedEntry::Directory { .. } => return Ok(()),
        };
        let worktree = settings
            .iter()
            .find(|(key, _)| key == "core.worktree")
            .map(|(_, value)| value.as_str());
        let worktree = directory.join(worktree.unwrap_or(if directory.ends_with(".git") {
            ".."
        } else {
            "."
        }));
        for (key, value) in &settings {
            match key.as_str() {
                "include.path" | "includeif.path" => self.protect(&directory.join(value))?,
                "core.hookspath" | "core.fsmonitor" => self.protect(&worktree.join(value))?,
                _ => {}
            }
        }
        Ok(())
    }

    /// Scans an entry recursively. `path` is relative to the root of the tree.
    fn entry(
        &mut self,
        parent: &Dir,
        name: &OsStr,
        path: &Path,
        is_in_git_directory: bool,
    ) -> Result<()> {
        let Some(stat) = parent.stat(name)? else {
            return Ok(());
        };
        let kind = stat.file_type();
        let in_guest = self.guest_root.join(path);
        let is_pointer = git::is_dot_git(name) && kind != FileType::Directory;
        if is_pointer || (is_in_git_directory && git::is_control_file(name)) {
            let saved = SavedEntry::read(parent, name, &mut self.budget)?;
            if let Some(saved) = saved.as_ref().filter(|_| !is_pointer) {
                self.follow_references(path, saved)?;
            }
            self.originals
                .git
                .extend(saved.map(|saved| (in_guest.clone(), saved)));
        }
        // Setuid and setgid are never restored on a file, because its content may have changed.
        let mode = stat.mode.permissions()
            & if kind == FileType::Directory {
                0o3777
            } else {
                0o777
            };
        if kind == FileType::Symlink {
            self.originals
                .links
                .insert(in_guest, parent.link_target(name)?);
        } else if mode & !0o755 != 0 {
            self.originals.modes.insert(in_guest, mode);
        }
        if kind != FileType::Directory {
            return self.check_references(parent, name, path);
        }
        let directory = parent.dir(name)?;
        let names = directory.names(MAX_ENTRIES as usize)?;
        let is_git_directory = git::is_dot_git(name) || git::has_head(&directory);
        names
            .iter()
            .try_for_each(|name| self.entry(&directory, name, &path.join(name), is_git_directory))
    }
}

impl Originals {
    /// Adds the tree at `node_root`, which will become `guest_root`. The caller has checked its
    /// size and depth.
    pub fn add(&mut self, node_root: &Path, guest_root: &Path) -> Result<()> {
        let real = node_root.canonicalize()?;
        ensure!(
            real.file_name().is_some(),
            "it is the node's root directory"
        );
        let parent = Dir::open(real.parent().unwrap_or(&real))?;
        let mut scanner = OriginalsScanner {
            originals: self,
            node_root,
            guest_root,
            budget: MAX_GIT_BYTES,
        };
        scanner.entry(
            &parent,
            real.file_name().unwrap_or_default(),
            Path::new(""),
            false,
        )
    }
}
