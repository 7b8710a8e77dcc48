//! Helpers for reading, atomically replacing and locking small files.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, BufReader, ErrorKind, Read, Seek, SeekFrom, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::fcntl::AT_FDCWD;
use nix::sys::stat::{UtimensatFlags, utimensat};
use nix::sys::time::TimeSpec;
use rustix::fs::{AtFlags, Mode, OFlags, ResolveFlags, StatxFlags, openat2, statx};

use crate::pool::JobPool;
use crate::run::with_timeout;

/// The maximum file size on pmxcfs. A larger write leaves a truncated file.
pub const MAX_SIZE: usize = 1 << 20;
const IO_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_PENDING_CALLS: usize = 15;

/// Runs a file operation with a timeout, because the path may be on pmxcfs, which can hang.
pub fn io_with_timeout<T: Send + 'static>(
    path: &Path,
    work: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    // Limit the pending calls: each one that hangs leaks a thread, and the service needs threads to
    // repair rules.
    static ON_PMXCFS: LazyLock<JobPool> = LazyLock::new(|| JobPool::new(MAX_PENDING_CALLS));
    let slot = if path.starts_with("/etc/pve") {
        let stalled = || io::Error::new(ErrorKind::TimedOut, "pmxcfs has stopped answering");
        Some(ON_PMXCFS.reserve().ok_or_else(stalled)?)
    } else {
        None
    };
    let path = path.to_owned();
    let counted_work = move || {
        let _slot = slot;
        work(&path)
    };
    with_timeout(IO_TIMEOUT, counted_work)
        .map_err(|error| io::Error::new(ErrorKind::TimedOut, error))?
}

fn none_if_not_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// Reads a file of at most [`MAX_SIZE`] bytes. Returns `None` if the file does not exist.
pub fn read(path: impl AsRef<Path>) -> Result<Option<Vec<u8>>> {
    let path = path.as_ref();
    let content = io_with_timeout(path, |path| {
        let file = File::open(path)?;
        // pmxcfs regenerates `.vmlist` and `.members` only when their size is queried, and the
        // kernel caches the size for a second. Another process may trigger that between two reads,
        // so size the buffer to get the whole file in one read.
        let fresh = statx(
            &file,
            "",
            AtFlags::EMPTY_PATH | AtFlags::STATX_FORCE_SYNC,
            StatxFlags::SIZE,
        );
        let size = fresh.map_or(0, |stat| stat.stx_size.min(MAX_SIZE as u64) as usize);
        let mut bytes = Vec::new();
        BufReader::with_capacity(size + 4096, file)
            .take(MAX_SIZE as u64 + 1)
            .read_to_end(&mut bytes)?;
        if bytes.len() > MAX_SIZE {
            Err(io::Error::other("the file is larger than 1 MiB"))
        } else {
            Ok(bytes)
        }
    });
    none_if_not_found(content).with_context(|| format!("cannot read {}", path.display()))
}

/// Reads a file as lossy UTF-8. Returns an empty string if the file does not exist.
pub fn read_text(path: impl AsRef<Path>) -> Result<String> {
    Ok(String::from_utf8_lossy(&read(path)?.unwrap_or_default()).into_owned())
}

/// Opens a regular file in an untrusted directory tree for reading. Symlinks are resolved as if
/// `root` were the root directory, so they cannot escape it.
pub fn open_in_root(root: impl AsFd, path: &str) -> Result<File> {
    // Open with O_PATH first, because opening a device or a FIFO has side effects.
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
    let handle = File::from(openat2(root, path, flags, Mode::empty(), resolve)?);
    ensure!(handle.metadata()?.is_file(), "{path} is not a regular file");
    Ok(File::open(format!("/proc/self/fd/{}", handle.as_raw_fd()))?)
}

/// Returns the last `length` bytes of a log, which may begin in the middle of a line. Returns an
/// empty string on error.
pub fn tail(path: &str, length: u64) -> String {
    let read = || {
        let mut file = File::open(path)?;
        let mut bytes = Vec::new();
        file.seek(SeekFrom::Start(
            file.metadata()?.len().saturating_sub(length),
        ))?;
        file.take(length).read_to_end(&mut bytes).map(|_| bytes)
    };
    String::from_utf8_lossy(&read().unwrap_or_default()).into_owned()
}

/// Replaces a file atomically: readers see either the old content or the new.
pub fn replace(path: impl AsRef<Path>, content: &[u8]) -> Result<()> {
    let path = path.as_ref();
    let content = content.to_owned();
    if content.len() > MAX_SIZE {
        bail!(
            "cannot write {}: it would be larger than 1 MiB",
            path.display()
        );
    }
    let written = io_with_timeout(path, move |path| {
        // A fixed temporary name is safe because writers hold a lock, and the next write replaces
        // any file left by a killed one.
        let mut temporary = path.as_os_str().to_owned();
        temporary.push(".tmp.agentguard");
        let write = || {
            let mut file = File::create(&temporary)?;
            file.write_all(&content)?;
            file.sync_data()?;
            fs::rename(&temporary, path)
        };
        write().inspect_err(|_| drop(fs::remove_file(&temporary)))
    });
    written.with_context(|| format!("cannot write {}", path.display()))
}

/// Removes a file. A missing file is not an error.
pub fn remove(path: impl AsRef<Path>) -> Result<()> {
    let path = path.as_ref();
    none_if_not_found(io_with_timeout(path, |path| fs::remove_file(path)))
        .map(drop)
        .with_context(|| format!("cannot remove {}", path.display()))
}

/// Sets the access and modification times of `path` to the Unix epoch, without opening it.
pub fn reset_times(path: &Path) -> io::Result<()> {
    let epoch = TimeSpec::new(0, 0);
    Ok(utimensat(
        AT_FDCWD,
        path,
        &epoch,
        &epoch,
        UtimensatFlags::FollowSymlink,
    )?)
}

/// Creates a directory and its missing parents with mode 0700.
pub fn private_dir(path: impl Into<PathBuf>) -> Result<PathBuf> {
    let path = path.into();
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&path)
        .with_context(|| format!("cannot create {}", path.display()))?;
    Ok(path)
}

/// Calls `attempt` repeatedly until it returns `Some` or `limit` has elapsed.
pub fn poll<T>(
    limit: Duration,
    mut attempt: impl FnMut() -> Result<Option<T>>,
) -> Result<Option<T>> {
    let started = Instant::now();
    let mut pause = Duration::from_millis(1);
    loop {
        let found = attempt()?;
        if found.is_some() || started.elapsed() >= limit {
            return Ok(found);
        }
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(10));
    }
}

/// An exclusive `flock`. The kernel releases it when the holder exits, even if the holder is
/// killed.
#[must_use]
pub struct FileLock(pub File);

impl FileLock {
    /// Takes the lock, creating the file if necessary. Returns `None` if the lock is still held
    /// after `limit`.
    pub fn take(path: &Path, limit: Duration) -> Result<Option<Self>> {
        let failed = || format!("cannot lock {}", path.display());
        let open = || {
            File::options()
                .read(true)
                .append(true)
                .create(true)
                .open(path)
                .with_context(failed)
        };
        let mut file = open()?;
        let attempt = || {
            // Reopen the file if it was removed in the meantime, because a lock on an unlinked file
            // excludes nobody.
            if file.metadata()?.nlink() == 0 {
                path.parent().map(private_dir).transpose()?;
                file = open()?;
            }
            match file.try_lock() {
                Ok(()) => Ok(Some(())),
                Err(TryLockError::WouldBlock) => Ok(None),
                Err(TryLockError::Error(error)) => Err(error).with_context(failed),
            }
        };
        Ok(poll(limit, attempt)?.map(|()| Self(file)))
    }
}

/// Writes all pending data of the file system that contains `path` to its disk.
pub fn sync_file_system(path: &std::path::Path) -> std::io::Result<()> {
    Ok(rustix::fs::syncfs(std::fs::File::open(path)?)?)
}
