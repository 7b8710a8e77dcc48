//! Derives a run's changes from listings of its copy, where no snapshot holds the earlier state.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use agentguard_guestfs::changes::classify::{ChangedFile, categorize};
use agentguard_guestfs::changes::{
    ChangeCategory, ChangeKind, ContainerChanges, FileChange, FileKind, InodeStamp,
};

/// The directories that a guest may keep in memory, or empties when it boots.
const VOLATILE: [&str; 5] = ["/tmp", "/run", "/var/run", "/var/lock", "/dev"];

type TreeListing = BTreeMap<String, InodeStamp>;

pub fn is_volatile(path: &Path) -> bool {
    VOLATILE.iter().any(|directory| path.starts_with(directory))
}

fn add(
    changes: &mut ContainerChanges,
    path: &str,
    stamp: &InodeStamp,
    verb: ChangeKind,
    is_input: bool,
) {
    let is_privileged =
        verb != ChangeKind::Removed && stamp.kind == FileKind::File && stamp.mode & 0o6000 != 0;
    let kind = stamp.kind;
    let area = categorize(&ChangedFile {
        path,
        kind,
        is_privileged,
        starts_other_tools: false,
        is_packaged: false,
        is_in_repository: false,
        is_input,
    });
    changes.files_of_packages += u64::from(area == ChangeCategory::Package);
    changes.logs_and_caches += u64::from(area == ChangeCategory::Noise);
    if area.is_listed() {
        let repository = path
            .split_once("/.git/")
            .map(|(repository, _)| repository.into());
        changes.files.push(FileChange {
            path: path.into(),
            change: verb,
            kind,
            area,
            repository,
            details: Vec::new(),
        });
    }
}

/// Replaces the changes at and below `root` with the differences between two listings of that tree.
pub fn replace_tree(
    changes: &mut ContainerChanges,
    root: &str,
    before: &TreeListing,
    after: &TreeListing,
) {
    changes
        .files
        .retain(|change| !Path::new(&change.path).starts_with(root));
    let paths: BTreeSet<_> = before.keys().chain(after.keys()).map(Path::new).collect();
    for path in paths.into_iter().filter_map(Path::to_str) {
        match (before.get(path), after.get(path)) {
            (Some(old), Some(new)) if old == new => {}
            // A directory's time changes with its entries, which are listed themselves.
            (Some(old), Some(new)) if new.kind == FileKind::Directory && old.mode == new.mode => {}
            (Some(_), Some(new)) => add(changes, path, new, ChangeKind::Changed, true),
            (None, Some(new)) => add(changes, path, new, ChangeKind::Added, true),
            (Some(old), None) => add(changes, path, old, ChangeKind::Removed, true),
            (None, None) => {}
        }
    }
}

/// Lists every recently written file as changed, because it is unknown whether it existed before.
pub fn from_recent(recent: &TreeListing) -> ContainerChanges {
    let mut changes = ContainerChanges::default();
    for (path, stamp) in recent
        .iter()
        .filter(|(_, stamp)| stamp.kind != FileKind::Directory)
    {
        add(&mut changes, path, stamp, ChangeKind::Changed, false);
    }
    changes
}

/// Returns the entries of the base that neither `--copy` nor the command has touched.
///
/// A directory is included only if all of its entries are. A partial git directory is useless, so
/// it is included either completely or not at all.
pub fn stale(in_base: &TreeListing, now: &TreeListing) -> BTreeSet<String> {
    let (untouched, touched): (Vec<_>, Vec<_>) = now
        .iter()
        .partition(|(path, stamp)| in_base.get(*path) == Some(stamp));
    let needed: BTreeSet<_> = touched
        .into_iter()
        .flat_map(|(path, _)| Path::new(path).ancestors())
        .collect();
    let is_needed = |path: &str| {
        let git_directory = path.find("/.git/").map(|at| &path[..at + "/.git".len()]);
        needed.contains(Path::new(git_directory.unwrap_or(path)))
    };
    untouched
        .into_iter()
        .map(|(path, _)| path)
        .filter(|path| !is_needed(path))
        .cloned()
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A trailing slash marks a directory, and a leading `*` a later change.
    fn listing(paths: &str) -> TreeListing {
        let entry = |word: &str| {
            let kind = if word.ends_with('/') {
                FileKind::Directory
            } else {
                FileKind::File
            };
            let stamp = InodeStamp {
                kind,
                mode: 0o644,
                inode: 1,
                changed_at: (word.starts_with('*').into(), 0),
            };
            (
                word.trim_start_matches('*')
                    .trim_end_matches('/')
                    .to_owned(),
                stamp,
            )
        };
        paths.split(' ').map(entry).collect()
    }

    #[test]
    fn a_tree_in_tmp_reports_what_was_added_changed_and_removed() {
        let mut changes = ContainerChanges::default();
        let before = listing("/tmp/a/ /tmp/a/gone /tmp/a/same /tmp/a/edit");
        replace_tree(
            &mut changes,
            "/tmp/a",
            &before,
            &listing("*/tmp/a/ /tmp/a/same */tmp/a/edit */tmp/a/new"),
        );
        let found: Vec<_> = changes
            .files
            .iter()
            .map(|change| (change.path.as_str(), change.change))
            .collect();
        let expected = [
            ("/tmp/a/edit", ChangeKind::Changed),
            ("/tmp/a/gone", ChangeKind::Removed),
            ("/tmp/a/new", ChangeKind::Added),
        ];
        assert_eq!(found, expected);
    }

    #[test]
    fn only_untouched_entries_of_the_base_are_stale() {
        let base = listing(
            "/a/ /a/old/ /a/old/x /a/lib/ /a/lib/x /a/lib/y /a/.git/ /a/.git/HEAD /a/.git/index",
        );
        let now = listing(
            "*/a/ /a/old/ /a/old/x /a/lib/ /a/lib/x */a/lib/y /a/.git/ /a/.git/HEAD */a/.git/index",
        );
        assert_eq!(
            stale(&base, &now),
            ["/a/lib/x", "/a/old", "/a/old/x"].map(String::from).into()
        );
    }
}
