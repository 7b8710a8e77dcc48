//! Directory access through file descriptors, without following symbolic links out of the
//! directory.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use nix::sys::statfs::{PROC_SUPER_MAGIC, SYSFS_MAGIC, fstatfs};
use rustix::fs::{
    AtFlags, CWD, Gid, Mode, OFlags, ResolveFlags, Uid, chownat, fchmod, mkdirat, openat, openat2,
    readlinkat, renameat, statat, symlinkat, unlinkat,
};
use rustix::io::Errno;

use crate::fs::{Metadata, Owner};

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

    /// Opens a subdirectory.
    pub fn dir(&self, name: &OsStr) -> io::Result<Self> {
        Ok(Self(openat(
            self,
            name,
            DIRECTORY | OFlags::NOFOLLOW,
            Mode::empty(),
        )?))
    }

    /// Opens a regular file for reading.
    pub fn file(&self, name: &OsStr) -> io::Result<File> {
        require_regular_file(openat(self, name, FILE | OFlags::NOFOLLOW, Mode::empty())?)
    }

    /// Returns the metadata of an entry, or `None` if it does not exist.
    pub fn stat(&self, name: &OsStr) -> io::Result<Option<Metadata>> {
        match statat(self, name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => Ok(None),
            found => Ok(Some(Metadata::from_stat(&found?))),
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

    /// Returns whether this directory is on procfs or sysfs, whose files the kernel generates.
    pub fn is_on_proc_or_sysfs(&self) -> io::Result<bool> {
        Ok([PROC_SUPER_MAGIC, SYSFS_MAGIC].contains(&fstatfs(self)?.filesystem_type()))
    }

    /// Creates a subdirectory with mode 700, so that it is private until the caller sets its
    /// permissions.
    pub fn create_dir(&self, name: impl AsRef<OsStr>) -> io::Result<()> {
        Ok(mkdirat(self, name.as_ref(), Mode::RWXU)?)
    }

    /// Creates a file with mode 400 and opens it for writing. Fails if the name exists, even as a
    /// dangling symbolic link.
    pub fn create_file(&self, name: impl AsRef<OsStr>) -> io::Result<File> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        Ok(openat(self, name.as_ref(), flags, Mode::RUSR)?.into())
    }

    /// Creates the symbolic link `name`, which points to `target`.
    pub fn create_symlink(&self, name: impl AsRef<OsStr>, target: &Path) -> io::Result<()> {
        Ok(symlinkat(target, self, name.as_ref())?)
    }

    /// Renames an entry within this directory, atomically replacing any entry called `to`.
    pub fn rename(&self, from: impl AsRef<OsStr>, to: impl AsRef<OsStr>) -> io::Result<()> {
        Ok(renameat(self, from.as_ref(), self, to.as_ref())?)
    }

    /// Removes an entry that is not a directory.
    pub fn remove_file(&self, name: impl AsRef<OsStr>) -> io::Result<()> {
        Ok(unlinkat(self, name.as_ref(), AtFlags::empty())?)
    }

    /// Removes an entry of any type, with everything below it. Removing a directory requires
    /// `/proc`.
    pub fn remove_all(&self, name: &OsStr) -> io::Result<()> {
        match self.remove_file(name) {
            Err(error) if error.kind() == io::ErrorKind::IsADirectory => {
                let own_path = format!("/proc/self/fd/{}", self.0.as_raw_fd());
                std::fs::remove_dir_all(Path::new(&own_path).join(name))
            }
            result => result,
        }
    }

    /// Changes the owner of an entry. For a symbolic link, this changes the link itself.
    pub fn set_entry_owner(&self, name: impl AsRef<OsStr>, owner: Owner) -> io::Result<()> {
        let (uid, gid) = (Uid::from_raw(owner.uid), Gid::from_raw(owner.gid));
        Ok(chownat(
            self,
            name.as_ref(),
            Some(uid),
            Some(gid),
            AtFlags::SYMLINK_NOFOLLOW,
        )?)
    }

    /// Sets the permission bits of this directory.
    pub fn set_permissions(&self, permissions: u32) -> io::Result<()> {
        Ok(fchmod(self, Mode::from_raw_mode(permissions))?)
    }
}
