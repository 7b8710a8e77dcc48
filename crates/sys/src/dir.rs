//! Directory access through file descriptors, without following symbolic links out of the
//! directory.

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
/// Includes `O_NONBLOCK`, so that opening a FIFO does not wait for a writer.
const FILE: OFlags = OFlags::RDONLY
    .union(OFlags::NONBLOCK)
    .union(OFlags::NOCTTY)
    .union(OFlags::CLOEXEC);

/// An open directory. The methods that take a single name never follow a symbolic link.
pub struct Dir(OwnedFd);

impl AsFd for Dir {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub fn type_of(stat: &Stat) -> FileType {
    FileType::from_raw_mode(stat.st_mode)
}

fn require_regular_file(file: OwnedFd) -> io::Result<File> {
    let file = File::from(file);
    if file.metadata()?.is_file() {
        Ok(file)
    } else {
        Err(io::Error::other("it is not a regular file"))
    }
}

/// Reads the whole file, or fails if it is larger than `limit` bytes.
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
    /// Opens a directory, following symbolic links in `path`.
    pub fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        Ok(Self(openat(CWD, path.as_ref(), DIRECTORY, Mode::empty())?))
    }

    fn beneath(&self, path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
        let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
        // Retry, because `openat2` fails with EAGAIN on `..` if a rename or mount happens
        // concurrently anywhere on the system.
        let mut attempts =
            std::iter::repeat_with(|| openat2(self, path, flags, Mode::empty(), resolve)).take(100);
        Ok(attempts
            .find(|attempt| !matches!(attempt, Err(Errno::AGAIN)))
            .unwrap_or(Err(Errno::AGAIN))?)
    }

    /// Opens a directory below this one. Symbolic links are resolved as if this directory were the
    /// root, so they cannot escape it.
    pub fn dir_beneath(&self, path: impl AsRef<Path>) -> io::Result<Self> {
        self.beneath(path.as_ref(), DIRECTORY).map(Self)
    }

    /// Like [`Self::dir_beneath`], for a regular file.
    pub fn file_beneath(&self, path: impl AsRef<Path>) -> io::Result<File> {
        require_regular_file(self.beneath(path.as_ref(), FILE)?)
    }

    /// Returns whether `path` exists, resolving it like [`Self::dir_beneath`] but without opening
    /// it for I/O.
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
        require_regular_file(openat(self, name, FILE | OFlags::NOFOLLOW, Mode::empty())?)
    }

    /// Returns the metadata of an entry, or `None` if it does not exist.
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

    /// Returns the sorted names of the entries. Stops after `limit + 1` names, so a result longer
    /// than `limit` means that the limit was exceeded.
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
