//! Renders a container's changes as text, with the most important first.

use std::collections::BTreeMap;

use agentguard_plan::model::text::{count, join};

use super::{ChangeCategory, ChangeKind, ContainerChanges, FileChange, FileKind, PackageChange};

fn package_line(package: &PackageChange) -> String {
    let PackageChange {
        manager,
        name,
        from,
        to,
    } = package;
    match (from, to) {
        (Some(from), Some(to)) => format!("  changed  {name} {from} to {to} ({manager})"),
        (Some(from), None) => format!("  removed  {name} {from} ({manager})"),
        (None, to) => format!(
            "  added    {name} {} ({manager})",
            to.as_deref().unwrap_or_default()
        ),
    }
}

fn file_line(change: &FileChange, below: u64) -> String {
    let verb = match change.change {
        ChangeKind::Added => "added",
        ChangeKind::Removed => "removed",
        ChangeKind::Changed => "changed",
        ChangeKind::Unread => "UNREAD",
    };
    let slash = if change.kind == FileKind::Directory && change.path != "/" {
        "/"
    } else {
        ""
    };
    let mut details = change.details.clone();
    if below > 0 {
        details.push(format!("with {}", count(below, "item")));
    }
    let details = if details.is_empty() {
        String::new()
    } else {
        format!("  ({})", join(details))
    };
    format!("  {verb:7}  {}{slash}{details}", change.path)
}

/// Returns whether the line for `directory` already implies `change`.
fn is_covered(directory: &FileChange, change: &FileChange) -> bool {
    let is_below = change
        .path
        .strip_prefix(&directory.path)
        .is_some_and(|rest| rest.starts_with('/'));
    is_below
        && directory.change == change.change
        && matches!(change.change, ChangeKind::Added | ChangeKind::Removed)
}

/// Returns one line per change. If `collapse` is set, an added or removed directory is shown as a
/// single line.
pub fn file_lines(files: &[&FileChange], collapse: bool) -> Vec<String> {
    let mut folded: Vec<(&FileChange, u64)> = Vec::new();
    for change in files {
        match folded.last_mut() {
            Some((directory, below)) if collapse && is_covered(directory, change) => *below += 1,
            _ => folded.push((change, 0)),
        }
    }
    folded
        .into_iter()
        .map(|(change, below)| file_line(change, below))
        .collect()
}

/// Returns each heading with its lines. Unless `all` is set, an added or removed directory is shown
/// as a single line.
pub fn groups(changes: &ContainerChanges, all: bool) -> Vec<(String, Vec<String>)> {
    let mut by_category = BTreeMap::<_, Vec<_>>::new();
    for change in &changes.files {
        let repository = change
            .repository
            .as_deref()
            .filter(|_| change.area == ChangeCategory::Repository);
        by_category
            .entry((change.area, repository))
            .or_default()
            .push(change);
    }
    let mut groups = Vec::new();
    if !changes.packages.is_empty() {
        groups.push((
            "Packages".into(),
            changes.packages.iter().map(package_line).collect(),
        ));
    }
    for ((category, repository), files) in by_category {
        let heading = match category {
            ChangeCategory::Startup => "Startup and access".into(),
            ChangeCategory::Repository => format!("Git repository {}", repository.unwrap_or("/")),
            ChangeCategory::Other => "Other files".into(),
            ChangeCategory::Package => "Files of packages".into(),
            ChangeCategory::Noise => "Logs, caches and temporary files".into(),
        };
        groups.push((
            heading,
            file_lines(&files, !all && category != ChangeCategory::Startup),
        ));
    }
    groups
}

/// Summarises the changes that are counted but not listed. Returns `None` if there are none.
pub fn unlisted(changes: &ContainerChanges) -> Option<String> {
    let parts = [
        (changes.files_of_packages, "in packages' files"),
        (changes.logs_and_caches, "in logs and caches"),
    ];
    let parts = parts.into_iter().filter(|(number, _)| *number > 0);
    let text = join(parts.map(|(number, place)| format!("{} {place}", count(number, "change"))));
    (!text.is_empty()).then_some(text)
}
