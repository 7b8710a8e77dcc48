//! Cluster-wide locks, the same that Proxmox's API takes: each is a directory in pmxcfs.
//!
//! A directory outlives a holder that is killed. So the holder also keeps an `flock` on a file under `/run`,
//! and says there that the directory is its own: whoever gets that file next clears up after it.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::fcntl::AT_FDCWD;
use nix::sys::stat::{UtimensatFlags, utimensat};
use nix::sys::time::TimeSpec;

use agentguard_sys::files::{self, Lock, bounded, private_dir};

use crate::node::paths::RUN;

const LOCKS: &str = "/etc/pve/priv/lock";
const PATIENCE: Duration = Duration::from_secs(20);
/// After this pmxcfs lets a lock expire, and it may be someone else's.
const LIFETIME: Duration = Duration::from_secs(120);

fn age(path: &Path) -> Option<Duration> {
    fs::metadata(path)
        .and_then(|file| file.modified())
        .ok()?
        .elapsed()
        .ok()
}

/// pmxcfs drops the lock if it is older than its lifetime.
fn ask_for_expiry(lock: &Path) {
    let zero = TimeSpec::new(0, 0);
    let _ = utimensat(AT_FDCWD, lock, &zero, &zero, UtimensatFlags::FollowSymlink);
}

fn claim(name: &str) -> PathBuf {
    format!("{RUN}/{name}.claim").into()
}

/// Takes the lock among this node's agentguard processes. None if another held it for all of `limit`.
fn turn(name: &str, limit: Duration) -> Result<Option<Lock>> {
    let turn = Lock::take(&private_dir(RUN)?.join(format!("{name}.lock")), limit)?;
    if turn.is_some()
        && let Some(age) = age(&claim(name))
    {
        fs::remove_file(claim(name))?;
        let is_still_ours = age < LIFETIME - PATIENCE;
        let _ = bounded(&Path::new(LOCKS).join(name), move |lock| {
            ask_for_expiry(lock);
            if is_still_ours {
                fs::remove_dir(lock)
            } else {
                Ok(())
            }
        });
    }
    Ok(turn)
}

pub fn clear_abandoned(name: &str) {
    if claim(name).exists() {
        let _ = turn(name, Duration::ZERO);
    }
}

/// Proxmox would wait two minutes for such a lock, and fail a clone or an edit meanwhile.
pub fn clear_all_abandoned() {
    for entry in fs::read_dir(RUN).into_iter().flatten().flatten() {
        if let Some(name) = entry.file_name().to_string_lossy().strip_suffix(".claim") {
            clear_abandoned(name);
        }
    }
}

pub struct ClusterLock {
    name: String,
    _turn: Lock,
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
        let _turn = turn(name, PATIENCE)?.with_context(busy)?;
        let attempt = || {
            let claim = claim(name);
            let made = bounded(&path, move |path| {
                let _ = fs::create_dir(LOCKS);
                let made = fs::create_dir(path);
                if made.is_ok() {
                    let _ = fs::write(claim, "");
                } else {
                    ask_for_expiry(path);
                }
                made
            });
            match made {
                Ok(()) => Ok(Some(())),
                // pmxcfs answers EACCES for a lock that another node took a moment ago.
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
        files::poll(PATIENCE, attempt)?.with_context(busy)?;
        Ok(Self {
            name: name.into(),
            _turn,
        })
    }
}

impl Drop for ClusterLock {
    fn drop(&mut self) {
        let claim = claim(&self.name);
        let _ = bounded(&Path::new(LOCKS).join(&self.name), move |lock| {
            let _ = fs::remove_file(claim);
            fs::remove_dir(lock)
        });
    }
}

/// The firewall's and our own locks that have outlived their lifetime.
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
    bounded(Path::new(LOCKS), list).unwrap_or_default()
}
