//! A seccomp filter for a process that only transfers data between its existing descriptors.

use anyhow::{Context, Result};
use nix::libc;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, apply_filter,
};

#[rustfmt::skip]
const ALLOWED: &[i64] = &[
    libc::SYS_read, libc::SYS_readv, libc::SYS_write, libc::SYS_writev, libc::SYS_close, libc::SYS_fcntl,
    libc::SYS_accept4, libc::SYS_recvfrom, libc::SYS_recvmsg, libc::SYS_shutdown,
    libc::SYS_getsockopt, libc::SYS_setsockopt, libc::SYS_getsockname, libc::SYS_getpeername,
    libc::SYS_ppoll, libc::SYS_epoll_ctl, libc::SYS_epoll_pwait, libc::SYS_futex, libc::SYS_sched_yield,
    libc::SYS_brk, libc::SYS_mmap, libc::SYS_mremap, libc::SYS_munmap, libc::SYS_madvise,
    libc::SYS_clock_gettime, libc::SYS_getrandom, libc::SYS_restart_syscall,
    libc::SYS_rt_sigprocmask, libc::SYS_rt_sigreturn, libc::SYS_sigaltstack, libc::SYS_exit, libc::SYS_exit_group,
    #[cfg(target_arch = "x86_64")] libc::SYS_poll,
    #[cfg(target_arch = "x86_64")] libc::SYS_epoll_wait,
];

/// Installs the filter. Afterwards, opening a file, creating a socket or executing a program fails
/// with EPERM.
pub fn confine() -> Result<()> {
    let build = || {
        let mut rules: std::collections::BTreeMap<_, _> =
            ALLOWED.iter().map(|call| (*call, Vec::new())).collect();
        let is_nonblocking =
            SeccompCondition::new(1, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, libc::FIONBIO)?;
        rules.insert(
            libc::SYS_ioctl,
            vec![SeccompRule::new(vec![is_nonblocking])?],
        );
        // Forbid `MSG_FASTOPEN`, with which a send would connect a socket to a new address.
        for (call, flags) in [(libc::SYS_sendto, 3), (libc::SYS_sendmsg, 2)] {
            let masked = SeccompCmpOp::MaskedEq(libc::MSG_FASTOPEN.try_into()?);
            let is_plain = SeccompCondition::new(flags, SeccompCmpArgLen::Dword, masked, 0)?;
            rules.insert(call, vec![SeccompRule::new(vec![is_plain])?]);
        }
        let refusal = SeccompAction::Errno(libc::EPERM.try_into()?);
        let filter = SeccompFilter::new(
            rules,
            refusal,
            SeccompAction::Allow,
            std::env::consts::ARCH.try_into()?,
        )?;
        anyhow::Ok(apply_filter(&BpfProgram::try_from(filter)?)?)
    };
    build().context("cannot install the system call filter")
}
