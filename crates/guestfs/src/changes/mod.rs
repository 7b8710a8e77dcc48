//! The differences between two states of a container's files. All strings are already escaped for
//! display.

pub mod classify;
pub mod render;

use serde::{Deserialize, Serialize};

/// How a file has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ChangeKind {
    Added,
    Removed,
    Changed,
    /// The file could not be compared, so it may have changed.
    Unread,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FileKind {
    File,
    Directory,
    Link,
    /// A pipe, a socket or a device.
    Special,
}

/// The category of a changed file, in order of decreasing importance.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ChangeCategory {
    /// A file that is executed automatically or grants access.
    Startup,
    Repository,
    Other,
    /// A file that belongs to a package that is listed as changed.
    Package,
    /// Logs, caches and temporary files.
    Noise,
}

impl ChangeCategory {
    /// Returns whether changes in this category are listed by default. The others are only counted,
    /// unless the admin asks for all changes.
    pub fn is_listed(self) -> bool {
        self <= Self::Other
    }
}

/// A change to one file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileChange {
    pub path: String,
    pub change: ChangeKind,
    pub kind: FileKind,
    pub area: ChangeCategory,
    /// The git working tree that contains the file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub repository: Option<String>,
    /// Descriptions of the change, such as `setuid` or `mode 644 to 755`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub details: Vec<String>,
}

/// The inode metadata used to detect a change. Any modification of the inode changes at least one
/// field.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct InodeStamp {
    pub kind: FileKind,
    pub mode: u32,
    pub inode: u64,
    /// The ctime, in seconds and nanoseconds since the epoch.
    pub changed_at: (i64, i64),
}

/// A commit in a guest's git repository, according to its reflog.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Commit {
    pub repository: String,
    pub id: String,
    pub subject: String,
}

/// A package that was installed, removed or changed to another version.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PackageChange {
    /// `dpkg`, `apk`, `npm` or `pip`.
    pub manager: String,
    pub name: String,
    /// The versions before and after the change. `None` means not installed.
    pub from: Option<String>,
    pub to: Option<String>,
}

/// All package and file changes between two states of a container.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ContainerChanges {
    pub packages: Vec<PackageChange>,
    /// The changed files. A directory precedes its contents.
    pub files: Vec<FileChange>,
    /// The number of changes in [`ChangeCategory::Package`] and [`ChangeCategory::Noise`], whether
    /// or not they are listed.
    pub files_of_packages: u64,
    pub logs_and_caches: u64,
}

impl ContainerChanges {
    /// Keeps at most `count` packages and `count` files, whose names take at most `bytes` in each
    /// list. The most important files are kept. Returns the number of removed entries.
    pub fn truncate(&mut self, count: usize, bytes: usize) -> usize {
        fn limit<T>(list: &mut Vec<T>, count: usize, bytes: usize, size: fn(&T) -> usize) -> usize {
            let mut total = 0;
            let fitting = list.iter().take(count).take_while(|entry| {
                total += size(entry);
                total <= bytes
            });
            let kept = fitting.count();
            list.drain(kept..).count()
        }
        self.files.sort_by_key(|file| file.area);
        let package_size = |it: &PackageChange| {
            it.name.len() + it.from.iter().chain(&it.to).map(String::len).sum::<usize>()
        };
        let file_size = |it: &FileChange| {
            it.path.len()
                + it.details
                    .iter()
                    .chain(&it.repository)
                    .map(String::len)
                    .sum::<usize>()
        };
        limit(&mut self.packages, count, bytes, package_size)
            + limit(&mut self.files, count, bytes, file_size)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_ordinary_files_cannot_displace_a_startup_file() {
        let file = |path: &str, area| FileChange {
            path: path.into(),
            change: ChangeKind::Added,
            kind: FileKind::File,
            area,
            repository: None,
            details: Vec::new(),
        };
        let mut changes = ContainerChanges {
            files: vec![file("/a", ChangeCategory::Other); 9],
            ..ContainerChanges::default()
        };
        changes
            .files
            .push(file("/etc/crontab", ChangeCategory::Startup));
        assert_eq!(changes.truncate(5, 100), 5);
        assert_eq!(changes.truncate(5, 14), 3);
        assert_eq!(changes.files[0].path, "/etc/crontab");
    }
}
