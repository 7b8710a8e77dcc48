//! The metadata of an inode.

use std::fs::File;
use std::io;

use rustix::fs::{Stat, fstat};
use rustix::process::{getegid, geteuid};

/// The type of an inode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileType {
    RegularFile,
    Directory,
    Symlink,
    Fifo,
    Socket,
    CharacterDevice,
    BlockDevice,
    Unknown,
}

/// The type and permission bits of an inode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileMode(u32);

impl FileMode {
    /// Returns the complete `st_mode`, including the type.
    pub fn raw(self) -> u32 {
        self.0
    }

    /// Returns the permission bits, including the setuid, setgid and sticky bits.
    pub fn permissions(self) -> u32 {
        self.0 & 0o7777
    }

    pub fn is_setuid(self) -> bool {
        self.0 & 0o4000 != 0
    }

    pub fn is_setgid(self) -> bool {
        self.0 & 0o2000 != 0
    }

    /// Returns whether the owner, the group or others may execute the file.
    pub fn is_executable(self) -> bool {
        self.0 & 0o111 != 0
    }
}

/// A timestamp of an inode, relative to the Unix epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FileTime {
    pub seconds: i64,
    pub nanoseconds: i64,
}

/// The user and the group that own an inode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
}

impl Owner {
    pub const ROOT: Self = Self { uid: 0, gid: 0 };

    /// Returns the effective user and group of this process.
    pub fn effective() -> Self {
        Self {
            uid: geteuid().as_raw(),
            gid: getegid().as_raw(),
        }
    }
}

/// The metadata of an inode. [`std::fs::Metadata`] cannot be read relative to a directory
/// descriptor.
#[derive(Clone, Copy, Debug)]
pub struct Metadata {
    pub inode: u64,
    pub mode: FileMode,
    pub owner: Owner,
    /// The size in bytes, including any holes.
    pub size: u64,
    /// The mtime, which the file's owner can set to any value.
    pub modified: FileTime,
    /// The ctime, which only the kernel sets.
    pub changed: FileTime,
}

impl Metadata {
    /// Reads the metadata of an open file.
    pub fn of(file: &File) -> io::Result<Self> {
        Ok(Self::from_stat(&fstat(file)?))
    }

    pub(crate) fn from_stat(stat: &Stat) -> Self {
        Self {
            inode: stat.st_ino,
            mode: FileMode(stat.st_mode),
            owner: Owner {
                uid: stat.st_uid,
                gid: stat.st_gid,
            },
            size: stat.st_size as u64,
            modified: FileTime {
                seconds: stat.st_mtime,
                nanoseconds: stat.st_mtime_nsec as i64,
            },
            changed: FileTime {
                seconds: stat.st_ctime,
                nanoseconds: stat.st_ctime_nsec as i64,
            },
        }
    }

    pub fn file_type(&self) -> FileType {
        use rustix::fs::FileType as Raw;
        match Raw::from_raw_mode(self.mode.0) {
            Raw::RegularFile => FileType::RegularFile,
            Raw::Directory => FileType::Directory,
            Raw::Symlink => FileType::Symlink,
            Raw::Fifo => FileType::Fifo,
            Raw::Socket => FileType::Socket,
            Raw::CharacterDevice => FileType::CharacterDevice,
            Raw::BlockDevice => FileType::BlockDevice,
            Raw::Unknown => FileType::Unknown,
        }
    }
}
