//! Reading and replacing small files, and locking with them.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, BufReader, ErrorKind, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rustix::fs::{AtFlags, StatxFlags, statx};

use crate::run::within;

/// The most that pmxcfs stores in a file. A larger write leaves a truncated one.
pub const MAX_SIZE: usize = 1 << 20;
const PATIENCE: Duration = Duration::from_secs(10);
const MAX_HANGING: usize = 16;

/// Does something to a path that may lie on a pmxcfs that hangs.
pub fn bounded<T: Send + 'static>(
    path: &Path,
    work: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    // Each call that hangs leaves a thread behind, and the service needs its threads for repairs.
    static ON_PMXCFS: LazyLock<Arc<()>> = LazyLock::new(Arc::default);
    let pending = path.starts_with("/etc/pve").then(|| ON_PMXCFS.clone());
    let path = path.to_owned();
    if pending
        .as_ref()
        .is_some_and(|pending| Arc::strong_count(pending) > MAX_HANGING)
    {
        return Err(io::Error::new(
            ErrorKind::TimedOut,
            "pmxcfs has stopped answering",
        ));
    }
    let counted_work = move || {
        let _pending = pending;
        work(&path)
    };
    within(PATIENCE, counted_work).map_err(|error| io::Error::new(ErrorKind::TimedOut, error))?
}

fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// None if there is no such file.
pub fn read(path: impl AsRef<Path>) -> Result<Option<Vec<u8>>> {
    let path = path.as_ref();
    let content = bounded(path, |path| {
        let file = File::open(path)?;
        // pmxcfs makes `.vmlist` and `.members` anew only when asked for their size, which the kernel caches for a
        // second. Anyone may ask between two reads, so the first has room for all of it.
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
            Err(io::Error::other("it is larger than 1 MiB"))
        } else {
            Ok(bytes)
        }
    });
    unless_missing(content).with_context(|| format!("cannot read {}", path.display()))
}

/// Empty if there is no such file.
pub fn read_text(path: impl AsRef<Path>) -> Result<String> {
    Ok(String::from_utf8_lossy(&read(path)?.unwrap_or_default()).into_owned())
}

/// The last `length` bytes of a log, which may begin in the middle of a line. Empty if it cannot be read.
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

/// Readers see the old content or the new, never a part.
pub fn replace(path: impl AsRef<Path>, content: &[u8]) -> Result<()> {
    let path = path.as_ref();
    let content = content.to_owned();
    if content.len() > MAX_SIZE {
        bail!(
            "cannot write {}: it would be larger than 1 MiB",
            path.display()
        );
    }
    let written = bounded(path, move |path| {
        // Writers hold a lock, so one name will do, and the next write clears what a killed one left.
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

pub fn remove(path: impl AsRef<Path>) -> Result<()> {
    let path = path.as_ref();
    unless_missing(bounded(path, |path| fs::remove_file(path)))
        .map(drop)
        .with_context(|| format!("cannot remove {}", path.display()))
}

/// Creates a directory that only root may enter.
pub fn private_dir(path: impl Into<PathBuf>) -> Result<PathBuf> {
    let path = path.into();
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&path)
        .with_context(|| format!("cannot create {}", path.display()))?;
    Ok(path)
}

/// Calls `attempt` until it gives something or `limit` has passed.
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

/// An `flock`, which the kernel releases however its holder ends.
#[must_use]
pub struct Lock(pub File);

impl Lock {
    /// None if someone else held it all that time.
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
            // A lock on a file that was removed meanwhile would keep nobody out.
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
