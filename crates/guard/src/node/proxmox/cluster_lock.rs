//! Cluster-wide locks that are compatible with those of Proxmox's API. Each lock is a directory in
//! pmxcfs.
//!
//! The directory remains if its holder is killed. The holder therefore also keeps an `flock` on a
//! file under `/run`, and creates a claim file there. The next process to get the `flock` removes
//! an abandoned directory.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};

use agentguard_sys::files::{self, io_with_timeout};

use crate::state::{Location, Lock, LockGuard};

const LOCKS: &str = "/etc/pve/priv/lock";
const LOCK_TIMEOUT: Duration = Duration::from_secs(20);
/// After this time, pmxcfs lets a lock expire, and another process may have taken it.
const LIFETIME: Duration = Duration::from_secs(120);

fn age(path: &Path) -> Option<Duration> {
    fs::metadata(path)
        .and_then(|file| file.modified())
        .ok()?
        .elapsed()
        .ok()
}

/// Asks pmxcfs to remove the lock if it is older than [`LIFETIME`].
fn request_expiry(lock: &Path) {
    let _ = files::reset_times(lock);
}

fn claim_path(name: &str) -> PathBuf {
    Location::RuntimeDir.path().join(format!("{name}.claim"))
}

/// Takes the node-local lock, and removes the cluster lock if a previous holder abandoned it.
/// Returns `None` if the local lock does not become free within `limit`.
fn take_local_lock(name: &str, limit: Duration) -> Result<Option<LockGuard>> {
    let local = Lock::Cluster(name.into()).take(limit)?;
    if local.is_some()
        && let Some(age) = age(&claim_path(name))
    {
        fs::remove_file(claim_path(name))?;
        let is_unexpired = age < LIFETIME - LOCK_TIMEOUT;
        let _ = io_with_timeout(&Path::new(LOCKS).join(name), move |lock| {
            request_expiry(lock);
            if is_unexpired {
                fs::remove_dir(lock)
            } else {
                Ok(())
            }
        });
    }
    Ok(local)
}

pub fn clear_abandoned(name: &str) {
    if claim_path(name).exists() {
        let _ = take_local_lock(name, Duration::ZERO);
    }
}

/// Removes all cluster locks that killed agentguard processes left behind. Proxmox would wait two
/// minutes for such a lock, and clones and edits would fail meanwhile.
pub fn clear_all_abandoned() {
    for entry in Location::RuntimeDir.entries() {
        if let Some(name) = entry.strip_suffix(".claim") {
            clear_abandoned(name);
        }
    }
}

/// A cluster-wide lock, which is released on drop.
pub struct ClusterLock {
    name: String,
    _local_lock: LockGuard,
}

impl ClusterLock {
    pub fn take(name: &str) -> Result<Self> {
        let path = Path::new(LOCKS).join(name);
        let busy = || {
            format!(
                "{} is held by another task; try again, it expires after two minutes",
                path.display()
            )
        };
        let local_lock = take_local_lock(name, LOCK_TIMEOUT)?.with_context(busy)?;
        let attempt = || {
            let claim = claim_path(name);
            let made = io_with_timeout(&path, move |path| {
                let _ = fs::create_dir(LOCKS);
                let made = fs::create_dir(path);
                if made.is_ok() {
                    let _ = fs::write(claim, "");
                } else {
                    request_expiry(path);
                }
                made
            });
            match made {
                Ok(()) => Ok(Some(())),
                // pmxcfs returns EACCES for a lock that another node has just taken.
                Err(error)
                    if [ErrorKind::AlreadyExists, ErrorKind::PermissionDenied]
                        .contains(&error.kind()) =>
                {
                    Ok(None)
                }
                Err(error) => {
                    Err(error).with_context(|| format!("cannot take the lock {}", path.display()))
                }
            }
        };
        files::poll(LOCK_TIMEOUT, attempt)?.with_context(busy)?;
        Ok(Self {
            name: name.into(),
            _local_lock: local_lock,
        })
    }
}

impl Drop for ClusterLock {
    fn drop(&mut self) {
        let claim = claim_path(&self.name);
        let _ = io_with_timeout(&Path::new(LOCKS).join(&self.name), move |lock| {
            let _ = fs::remove_file(claim);
            fs::remove_dir(lock)
        });
    }
}

/// Returns the paths of firewall and agentguard locks that are older than [`LIFETIME`].
pub fn stale() -> Vec<String> {
    let list = |locks: &Path| {
        let is_stale = |entry: &fs::DirEntry| {
            let name = entry.file_name().to_string_lossy().into_owned();
            (name.starts_with("firewall-") || name.starts_with("agentguard-"))
                && age(&entry.path()) > Some(LIFETIME)
        };
        Ok(fs::read_dir(locks)?
            .flatten()
            .filter(is_stale)
            .map(|entry| entry.path().display().to_string())
            .collect())
    };
    io_with_timeout(Path::new(LOCKS), list).unwrap_or_default()
}
