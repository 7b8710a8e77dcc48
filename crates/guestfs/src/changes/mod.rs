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
