//! Leaves the calling process with its open descriptors and nothing else.

use std::path::Path;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{Gid, Uid, chdir, chroot, setgroups, setresgid, setresuid};
use rustix::process::{DumpableBehavior, Resource, Rlimit, set_dumpable_behavior, setrlimit};

const NOBODY: u32 = 65534;
const MAX_MEMORY: u64 = 256 << 20;

/// No network, no files, no user, no capability, and no new process. It must have one thread.
/// The directory `empty` becomes its root.
pub fn enter(empty: &Path) -> Result<()> {
    let user = Uid::from_raw(NOBODY);
    let group = Gid::from_raw(NOBODY);
    let steps = || {
        unshare(CloneFlags::CLONE_NEWNET)?;
        chroot(empty)?;
        chdir("/")?;
        setgroups(&[])?;
        setresgid(group, group, group)?;
        setresuid(user, user, user)?;
        for (resource, limit) in [(Resource::Nproc, 0), (Resource::As, MAX_MEMORY)] {
            setrlimit(resource, Rlimit { current: Some(limit), maximum: Some(limit) })?;
        }
        set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        anyhow::Ok(rustix::thread::set_no_new_privs(true)?)
    };
    steps().context("cannot give up its privileges")
}
