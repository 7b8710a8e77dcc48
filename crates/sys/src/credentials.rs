//! The user and group ids of a single thread.

use std::io;

use rustix::process::{Gid, Uid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

/// Permanently switches the calling thread, and any threads that it starts, to these ids, without
/// supplementary groups. The other threads of the process keep their privileges.
pub fn switch_thread_to(uid: u32, gid: u32) -> io::Result<()> {
    let user = Uid::from_raw(uid);
    let group = Gid::from_raw(gid);
    set_thread_groups(&[])?;
    set_thread_res_gid(group, group, group)?;
    Ok(set_thread_res_uid(user, user, user)?)
}
