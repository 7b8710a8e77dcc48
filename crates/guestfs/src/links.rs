//! Resolves the symbolic links of a copied tree as the guest would, without touching any file.

use std::cell::Cell;
use std::collections::HashMap;
use std::ffi::OsString;
use std::path::{Component, Path, PathBuf};

use anyhow::{Result, ensure};

use crate::git;

/// The maximum number of symlinks that Linux follows in one path.
const MAX_HOPS: usize = 40;
/// The limit on the work of resolving symlinks, measured in bytes of paths looked up.
const MAX_WORK: u64 = 4 << 30;

/// What to do with a symlink that is copied to the node.
#[derive(Debug, PartialEq, Eq)]
pub enum LinkVerdict {
    /// The target has the same meaning on the node, and stays inside the tree.
    Keep,
    /// The link resolves inside the tree only in the guest. This relative target points to the same
    /// entry.
    Rewrite(PathBuf),
    /// The link points outside the tree, or is part of a loop.
    Outside,
}

/// Resolves the symlinks of one tree. All paths are absolute paths in the guest.
pub struct LinkResolver<'a> {
    root: &'a Path,
    links: &'a HashMap<PathBuf, OsString>,
    is_directory: &'a dyn Fn(&Path) -> bool,
    work: Cell<u64>,
}

fn relative(from_directory: &Path, to: &Path) -> PathBuf {
    let shared = from_directory
        .iter()
        .zip(to)
        .take_while(|(left, right)| left == right)
        .count();
    let up = from_directory.iter().skip(shared).map(|_| "..".as_ref());
    let path: PathBuf = up.chain(to.iter().skip(shared)).collect();
    if path.as_os_str().is_empty() {
        ".".into()
    } else {
        path
    }
}

impl<'a> LinkResolver<'a> {
    pub fn new(
        root: &'a Path,
        links: &'a HashMap<PathBuf, OsString>,
        is_directory: &'a dyn Fn(&Path) -> bool,
    ) -> Self {
        Self {
            root,
            links,
            is_directory,
            work: Cell::new(0),
        }
    }

    /// Resolves `target` from `directory`, and also returns whether it is certain to resolve the
    /// same way on the node. Returns `None` if it leaves the tree or loops.
    fn resolve(&self, directory: &Path, target: &'a Path) -> Result<Option<(PathBuf, bool)>> {
        let mut current = directory.to_owned();
        // The flag distinguishes the components of `target` from those of the symlinks it passes
        // through.
        let mut remaining: Vec<_> = target.components().rev().map(|part| (part, true)).collect();
        let mut is_portable = true;
        // A later transfer can replace a symlink, and this transfer replaces git's control files. A
        // `..` that follows either kind of entry could then resolve anywhere.
        let mut has_passed_replaceable = false;
        let mut hops = 0;
        while let Some((part, is_from_target)) = remaining.pop() {
            self.work
                .set(self.work.get() + current.as_os_str().len() as u64 + 16);
            ensure!(
                self.work.get() <= MAX_WORK,
                "the tree's symlinks take too long to resolve; copy a part of it"
            );
            match part {
                Component::RootDir | Component::Prefix(_) => {
                    is_portable = false;
                    current = "/".into();
                }
                Component::CurDir => {}
                Component::ParentDir => {
                    is_portable &= current != self.root
                        && (self.is_directory)(&current)
                        && !(is_from_target && has_passed_replaceable);
                    current.pop();
                }
                Component::Normal(name) => {
                    current.push(name);
                    has_passed_replaceable |= git::is_control_file(name);
                    let Some(next) = self.links.get(&current) else {
                        continue;
                    };
                    self.work.set(self.work.get() + 8 * next.len() as u64);
                    hops += 1;
                    if hops > MAX_HOPS {
                        return Ok(None);
                    }
                    has_passed_replaceable = true;
                    current.pop();
                    remaining.extend(Path::new(next).components().rev().map(|part| (part, false)));
                }
            }
        }
        Ok(current
            .starts_with(self.root)
            .then_some((current, is_portable)))
    }

    /// Decides what to do with the symlink at `link` that points to `target`.
    pub fn judge(&self, link: &Path, target: &'a Path) -> Result<LinkVerdict> {
        let directory = link.parent().unwrap_or(link);
        Ok(match self.resolve(directory, target)? {
            None => LinkVerdict::Outside,
            Some((_, true)) => LinkVerdict::Keep,
            Some((path, false)) => LinkVerdict::Rewrite(relative(directory, &path)),
        })
    }
}

/// Returns whether a relative target, resolved from `directory`, passes only through real
/// directories of the tree.
pub fn passes_only_directories(
    directory: &Path,
    target: &Path,
    is_directory: &dyn Fn(&Path) -> bool,
) -> bool {
    let mut current = directory.to_owned();
    let step = |part| {
        match part {
            Component::CurDir => {}
            Component::ParentDir if current.pop() => {}
            Component::Normal(name) if !git::is_control_file(name) => current.push(name),
            _ => return false,
        }
        is_directory(&current)
    };
    !target.as_os_str().is_empty() && target.components().all(step)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_directory(path: &Path) -> bool {
        ["/srv/app", "/srv/app/a", "/srv/app/a/b"]
            .iter()
            .any(|directory| path == Path::new(directory))
    }

    #[test]
    fn a_link_survives_if_it_resolves_inside_the_tree() {
        let others = [
            ("deep", "a/b"),
            ("a/up", ".."),
            ("etc", "/etc"),
            ("own", "/srv/app/a"),
            ("loop", "loop"),
        ];
        let links = others
            .map(|(path, target)| (Path::new("/srv/app").join(path), target.into()))
            .into();
        let resolver = LinkResolver::new("/srv/app".as_ref(), &links, &is_directory);
        let rewrite = |target: &str| LinkVerdict::Rewrite(target.into());
        for (target, expected) in [
            ("b", LinkVerdict::Keep),
            ("./b//missing/", LinkVerdict::Keep),
            ("b/../../x", LinkVerdict::Keep),
            ("../deep/x", LinkVerdict::Keep),
            ("up/x", LinkVerdict::Keep),
            ("/srv/app/x", rewrite("../x")),
            ("/srv/app/a", rewrite(".")),
            ("../../app/a/b", rewrite("b")),
            ("../deep/../x", rewrite("x")),
            ("missing/../x", rewrite("x")),
            ("../own/x", rewrite("x")),
            ("/etc/passwd", LinkVerdict::Outside),
            ("../..", LinkVerdict::Outside),
            ("up/..", LinkVerdict::Outside),
            ("../etc/passwd", LinkVerdict::Outside),
            ("/srv/application", LinkVerdict::Outside),
            ("../loop", LinkVerdict::Outside),
        ] {
            assert_eq!(
                resolver
                    .judge("/srv/app/a/link".as_ref(), target.as_ref())
                    .unwrap(),
                expected,
                "{target}"
            );
        }
    }

    #[test]
    fn a_git_pointer_passes_only_directories_of_the_tree() {
        let passes = |target: &str| {
            passes_only_directories("/srv/app/a".as_ref(), target.as_ref(), &is_directory)
        };
        assert!(passes("../a/b"));
        assert!(
            !passes("../../app/a") && !passes("/srv/app/a") && !passes("../deep") && !passes("")
        );
    }
}
