//! All of agentguard's locks, and the order in which they are taken.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};
use std::time::Duration;

use anyhow::Result;

use agentguard_plan::model::finding::Severity;
use agentguard_pve::id::Vmid;
use agentguard_sys::files::{FileLock, private_dir};

use super::Location;
use crate::node::log::syslog;

/// An `flock` on this node. The kernel releases it when its holder exits.
///
/// The variants are in lock order: a thread may wait for a lock only if it holds none that is
/// listed after it. An attempt without waiting cannot deadlock, and is allowed in any order. A
/// violation is logged, which fails the test scenario in which it occurs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Lock {
    /// Held by the service for as long as it runs.
    Service,
    /// Held by the process that executes `agentguard run`, which shows that the run is still
    /// active.
    Run(u64),
    /// Held by a command across all of its `pct` calls on a container. Hooks never take it.
    Command(Vmid),
    /// Held while a copy is created or removed, and inherited by the `pct` processes that do so.
    Copy(Vmid),
    /// Held while a run is added to the history, or while the history is pruned.
    RunHistory,
    /// Held while the MAC and IP addresses of a copy are chosen.
    Addresses,
    /// Held while a run's output is copied to the node, because two runs may name the same path.
    Outputs,
    /// Held while a datacenter firewall trial is started, confirmed or reverted.
    Trial,
    /// Held while `verify` probes a container, so that the counts of two probes do not mix.
    Verify(Vmid),
    /// Held while the briefing in a container is rewritten.
    Briefing(Vmid),
    /// Held while a container's Notes are read and written back through `pct`.
    Notes,
    /// Held from reading a container's facts until its plan is applied. The hooks take it while
    /// Proxmox holds the container's config lock, so its holder must never call `pct`.
    Container(Vmid),
    /// The node's side of the cluster lock with this name, held while a file in pmxcfs is edited.
    Cluster(String),
    /// Keeps the kernel rules and their records consistent. Its holder runs nothing that can hang,
    /// except `nft`.
    Ruleset,
    /// Held while a container's log is appended to or rotated.
    Journal,
    /// Held while the mail queue is changed.
    Mail,
}

/// The locks that this process holds, each with the thread that took it.
static HELD: Mutex<Vec<(ThreadId, Lock)>> = Mutex::new(Vec::new());

fn held() -> MutexGuard<'static, Vec<(ThreadId, Lock)>> {
    HELD.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Lock {
    /// Returns the position in the lock order.
    fn rank(&self) -> u8 {
        match self {
            Self::Service => 0,
            Self::Run(_) => 1,
            Self::Command(_) => 2,
            Self::Copy(_) => 3,
            Self::RunHistory => 4,
            Self::Addresses => 5,
            Self::Outputs => 6,
            Self::Trial => 7,
            Self::Verify(_) | Self::Briefing(_) => 8,
            Self::Notes => 9,
            Self::Container(_) => 10,
            Self::Cluster(_) => 11,
            Self::Ruleset => 12,
            Self::Journal => 13,
            Self::Mail => 14,
        }
    }

    /// Returns the path of the lock file. The locks of runs and copies are not under `/run`, where
    /// deleting the directory would make a running command look dead.
    pub fn path(&self) -> PathBuf {
        let (directory, name) = match self {
            Self::Service => (Location::RuntimeDir, "watch.lock".into()),
            Self::Run(number) => (Location::RunsDir, format!("{number}/lock")),
            Self::Command(vmid) => (Location::RuntimeDir, format!("{vmid}.command")),
            Self::Copy(vmid) => (Location::CopiesDir, format!("{vmid}.lock")),
            Self::RunHistory => (Location::RunsDir, "lock".into()),
            Self::Addresses => (Location::RuntimeDir, "addresses.lock".into()),
            Self::Outputs => (Location::RuntimeDir, "outputs.lock".into()),
            Self::Trial => (Location::RuntimeDir, "trial.lock".into()),
            Self::Verify(vmid) => (Location::RuntimeDir, format!("{vmid}.verify.lock")),
            Self::Briefing(vmid) => (Location::RuntimeDir, format!("{vmid}.briefing.lock")),
            Self::Notes => (Location::RuntimeDir, "notes.lock".into()),
            Self::Container(vmid) => (Location::RuntimeDir, format!("{vmid}.lock")),
            Self::Cluster(name) => (Location::RuntimeDir, format!("{name}.lock")),
            Self::Ruleset => (Location::RuntimeDir, "tables.lock".into()),
            Self::Journal => (Location::RuntimeDir, "journal.lock".into()),
            Self::Mail => (Location::MailDir, ".lock".into()),
        };
        directory.path().join(name)
    }

    /// Takes the lock. Returns `None` if another holder still has it after `timeout`.
    pub fn take(self, timeout: Duration) -> Result<Option<LockGuard>> {
        if !timeout.is_zero()
            && let Some(later) = self.held_out_of_order()
        {
            let message = format!("lock order violation: {self:?} is taken after {later:?}");
            syslog::write(Severity::Warn, [message]);
        }
        let path = self.path();
        // Taking a run's lock must not recreate the directory of a run that has been pruned.
        if !matches!(self, Self::Run(_)) {
            path.parent().map(private_dir).transpose()?;
        }
        self.take_at(&path, timeout)
    }

    fn take_at(self, path: &Path, timeout: Duration) -> Result<Option<LockGuard>> {
        let Some(file) = FileLock::take(path, timeout)? else {
            return Ok(None);
        };
        let entry = (thread::current().id(), self);
        held().push(entry.clone());
        Ok(Some(LockGuard { file, entry }))
    }

    /// Returns a lock that this thread holds although it comes after this one in the lock order.
    fn held_out_of_order(&self) -> Option<Self> {
        let current = thread::current().id();
        let held = held();
        let mut held_by_thread = held.iter().filter(|(thread, _)| *thread == current);
        let (_, later) = held_by_thread.find(|(_, lock)| lock.rank() > self.rank())?;
        Some(later.clone())
    }

    /// Returns whether any process holds the lock, without creating its file.
    pub fn is_held(&self) -> bool {
        File::open(self.path()).is_ok_and(|file| file.try_lock_shared().is_err())
    }
}

/// A held [`Lock`], which is released on drop.
#[must_use]
pub struct LockGuard {
    file: FileLock,
    entry: (ThreadId, Lock),
}

impl LockGuard {
    /// Returns the locked file. A child process that inherits it keeps the lock held.
    pub fn file(&self) -> &File {
        &self.file.0
    }
}

impl Drop for LockGuard {
    fn drop(&mut self) {
        let mut held = held();
        if let Some(index) = held.iter().position(|entry| *entry == self.entry) {
            held.swap_remove(index);
        }
    }
}

#[cfg(test)]
mod tests {
    use agentguard_plan::testing::samples::vmid;

    use super::*;

    #[test]
    fn only_a_later_lock_of_the_same_thread_is_out_of_order() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("lock");
        let container = Lock::Container(vmid());
        let guard = Lock::Ruleset.take_at(&path, Duration::ZERO).unwrap();
        assert!(guard.is_some());

        assert_eq!(container.held_out_of_order(), Some(Lock::Ruleset));
        assert_eq!(Lock::Journal.held_out_of_order(), None);
        let elsewhere = thread::scope(|scope| scope.spawn(|| container.held_out_of_order()).join());
        assert_eq!(elsewhere.unwrap(), None);
        let second = Lock::Ruleset.take_at(&path, Duration::ZERO).unwrap();
        assert!(second.is_none());

        drop(guard);
        assert_eq!(container.held_out_of_order(), None);
    }
}
