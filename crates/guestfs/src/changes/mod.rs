//! How two states of a container's files differ. Every text in here is safe to show.

pub mod classify;
pub mod render;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verb {
    Added,
    Removed,
    Changed,
    /// It could not be compared, so it may have changed.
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

/// What a change concerns, the most important first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Area {
    /// It runs by itself, or lets someone in.
    Startup,
    Repository,
    Other,
    /// A file of a package that is listed as changed.
    Package,
    /// Logs, caches and temporary files.
    Noise,
}

impl Area {
    /// The others are only counted, unless the admin asks for all.
    pub fn is_listed(self) -> bool {
        self <= Self::Other
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change {
    pub path: String,
    pub change: Verb,
    pub kind: FileKind,
    pub area: Area,
    /// The working tree that it lies in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub repository: Option<String>,
    /// Such as `setuid` or `mode 644 to 755`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub details: Vec<String>,
}

/// The parts of an inode that differ after any change to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub kind: FileKind,
    pub mode: u32,
    pub inode: u64,
    /// Seconds and nanoseconds since the epoch.
    pub changed_at: (i64, i64),
}

/// A commit in a guest's git repository, according to its reflog.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Commit {
    pub repository: String,
    pub id: String,
    pub subject: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PackageChange {
    /// `dpkg`, `apk`, `npm` or `pip`.
    pub manager: String,
    pub name: String,
    /// Its versions. None where it is not installed.
    pub from: Option<String>,
    pub to: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Changes {
    pub packages: Vec<PackageChange>,
    /// A directory comes before what is in it.
    pub files: Vec<Change>,
    /// How many changes are in these two areas, listed or not.
    pub files_of_packages: u64,
    pub logs_and_caches: u64,
}
