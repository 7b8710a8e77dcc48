//! Drops the privileges of a single-purpose helper process.

use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{Gid, Uid, chdir, chroot, fchdir, setgroups, setresgid, setresuid};
use rustix::process::{DumpableBehavior, Resource, Rlimit, Signal};
use rustix::process::{set_dumpable_behavior, set_parent_process_death_signal, setrlimit};

const NOBODY: u32 = 65534;
const MAX_MEMORY: u64 = 256 << 20;

/// Sandboxes the calling process, which must be single-threaded.
///
/// The process gets an empty network namespace, is chrooted into the directory `empty`, and runs as
/// `nobody` without capabilities. It cannot fork, and a seccomp filter restricts its system calls.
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
            setrlimit(
                resource,
                Rlimit {
                    current: Some(limit),
                    maximum: Some(limit),
                },
            )?;
        }
        set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        anyhow::Ok(rustix::thread::set_no_new_privs(true)?)
    };
    steps().context("cannot drop privileges")?;
    crate::seccomp::confine()
}

/// Makes the calling process root in a new user namespace, chrooted into `root` and without network
/// access. The process must be single-threaded.
///
/// `await_maps` must return once the parent has written this process's `uid_map` and `gid_map`.
pub fn enter_as_mapped_root(
    root: impl AsFd,
    await_maps: impl FnOnce() -> std::io::Result<()>,
) -> Result<()> {
    let user = Uid::from_raw(0);
    let group = Gid::from_raw(0);
    let steps = || {
        // Create the network namespace first, so that the new user namespace does not own it.
        unshare(CloneFlags::CLONE_NEWNET)?;
        unshare(CloneFlags::CLONE_NEWUSER)?;
        await_maps()?;
        setgroups(&[])?;
        setresgid(group, group, group)?;
        setresuid(user, user, user)?;
        fchdir(root)?;
        chroot(".")?;
        nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(0o022));
        setrlimit(
            Resource::As,
            Rlimit {
                current: Some(4 * MAX_MEMORY),
                maximum: Some(4 * MAX_MEMORY),
            },
        )?;
        set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        set_parent_process_death_signal(Some(Signal::KILL))?;
        anyhow::Ok(rustix::thread::set_no_new_privs(true)?)
    };
    steps().context("cannot become the container's root")
}
