//! A directory that is used through its descriptor. No name in it is ever followed as a link.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use rustix::fs::{
    AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, Stat, openat, openat2, readlinkat, statat,
};
use rustix::io::Errno;

const DIRECTORY: OFlags = OFlags::RDONLY
    .union(OFlags::DIRECTORY)
    .union(OFlags::CLOEXEC);
/// Opening a pipe must not wait for its writer.
const FILE: OFlags = OFlags::RDONLY
    .union(OFlags::NONBLOCK)
    .union(OFlags::NOCTTY)
    .union(OFlags::CLOEXEC);

pub struct Dir(OwnedFd);

impl AsFd for Dir {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub fn type_of(stat: &Stat) -> FileType {
    FileType::from_raw_mode(stat.st_mode)
}

fn regular(file: OwnedFd) -> io::Result<File> {
    let file = File::from(file);
    if file.metadata()?.is_file() {
        Ok(file)
    } else {
        Err(io::Error::other("it is not a regular file"))
    }
}

/// All of it, or an error if that is more than `limit`.
pub fn read_up_to(file: File, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(limit + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit {
        Err(io::ErrorKind::FileTooLarge.into())
    } else {
        Ok(bytes)
    }
}

impl Dir {
    /// Links in this path are followed.
    pub fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        Ok(Self(openat(CWD, path.as_ref(), DIRECTORY, Mode::empty())?))
    }

    fn beneath(&self, path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
        let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
        // The kernel gives up on a `..` whenever anything on the machine is renamed or mounted meanwhile.
        let mut attempts =
            std::iter::repeat_with(|| openat2(self, path, flags, Mode::empty(), resolve)).take(100);
        Ok(attempts
            .find(|attempt| !matches!(attempt, Err(Errno::AGAIN)))
            .unwrap_or(Err(Errno::AGAIN))?)
    }

    /// Links are followed as if this directory were the root, so none leads out of it.
    pub fn dir_beneath(&self, path: impl AsRef<Path>) -> io::Result<Self> {
        self.beneath(path.as_ref(), DIRECTORY).map(Self)
    }

    /// Like [`Self::dir_beneath`], for a regular file.
    pub fn file_beneath(&self, path: impl AsRef<Path>) -> io::Result<File> {
        regular(self.beneath(path.as_ref(), FILE)?)
    }

    /// Like [`Self::dir_beneath`], but it opens nothing.
    pub fn has_beneath(&self, path: impl AsRef<Path>) -> bool {
        self.beneath(path.as_ref(), OFlags::PATH | OFlags::CLOEXEC)
            .is_ok()
    }

    pub fn dir(&self, name: &OsStr) -> io::Result<Self> {
        Ok(Self(openat(
            self,
            name,
            DIRECTORY | OFlags::NOFOLLOW,
            Mode::empty(),
        )?))
    }

    pub fn file(&self, name: &OsStr) -> io::Result<File> {
        regular(openat(self, name, FILE | OFlags::NOFOLLOW, Mode::empty())?)
    }

    /// None if there is no such entry.
    pub fn stat(&self, name: &OsStr) -> io::Result<Option<Stat>> {
        match statat(self, name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => Ok(None),
            found => Ok(Some(found?)),
        }
    }

    pub fn link_target(&self, name: &OsStr) -> io::Result<OsString> {
        Ok(OsString::from_vec(
            readlinkat(self, name, Vec::new())?.into_bytes(),
        ))
    }

    /// Sorted. It stops reading at one more than `limit`, which the caller can tell by the length.
    pub fn names(&self, limit: usize) -> io::Result<Vec<OsString>> {
        let mut names = Vec::new();
        for entry in rustix::fs::Dir::read_from(self)? {
            let entry = entry?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            if name != "." && name != ".." {
                names.push(name.to_owned());
            }
            if names.len() > limit {
                break;
            }
        }
        names.sort_unstable();
        Ok(names)
    }
}
