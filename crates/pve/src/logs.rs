//! Parses Proxmox's logs to find out who uses the web UI, and which task last ran on a container.

use std::net::IpAddr;

use time::OffsetDateTime;
use time::macros::format_description;

use crate::id::Vmid;

/// Returns the addresses in pveproxy's `access.log` from which a user was logged in at or after
/// `since`.
pub fn web_users(log: &str, since: i64) -> Vec<IpAddr> {
    let format = format_description!(
        "[day]/[month]/[year]:[hour]:[minute]:[second] [offset_hour][offset_minute]"
    );
    let user = |line: &str| {
        let (address, rest) = line.split_once(" - ")?;
        let (user, rest) = rest.split_once(" [")?;
        // `-` is an unauthenticated request, and `user@realm!name` is an API token.
        if !user.contains('@') || user.contains('!') {
            return None;
        }
        let time = OffsetDateTime::parse(rest.split_once(']')?.0, format).ok()?;
        if time.unix_timestamp() < since {
            return None;
        }
        address.parse::<IpAddr>().ok()
    };
    let mut users: Vec<_> = log
        .lines()
        .filter_map(user)
        .map(|address| address.to_canonical())
        .collect();
    users.sort();
    users.dedup();
    users
}

/// Returns the UPID of the container's last task before the current start, if that task was a
/// rollback.
///
/// `tasks` holds lines of Proxmox's task lists, in any order:
/// `UPID:node:pid:pstart:starttime:type:id:user:`, followed by the status once the task has ended.
pub fn last_was_rollback(tasks: &str, vmid: Vmid) -> Option<String> {
    let id = vmid.to_string();
    let task = |line: &str| {
        let (upid, rest) = line.split_once(' ').unwrap_or((line, ""));
        let ["UPID", _, _, ticks, time, kind, guest, ..] = upid.split(':').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let running = rest.trim().len() <= 1;
        // HA requests and console sessions do not change the container.
        if guest != id
            || (running && kind == "vzstart")
            || ["hastart", "hastop", "vncproxy"].contains(&kind)
        {
            return None;
        }
        let order = (
            u64::from_str_radix(time, 16).ok()?,
            u64::from_str_radix(ticks, 16).ok()?,
        );
        let is_rollback = kind == "vzrollback" && (running || rest.ends_with(" OK"));
        Some((order, is_rollback.then(|| upid.to_owned())))
    };
    let (_, rollback) = tasks.lines().filter_map(task).max()?;
    rollback
}

/// Returns whether a task in `tasks` may be working on the container. A backup of several guests
/// has no VMID, so it counts for every container.
pub fn has_running_task(tasks: &str, vmid: Vmid) -> bool {
    tasks.lines().any(|line| {
        let (upid, rest) = line.split_once(' ').unwrap_or((line, ""));
        let ["UPID", _, _, _, _, kind, guest, ..] = upid.split(':').collect::<Vec<_>>()[..] else {
            return false;
        };
        rest.trim().len() <= 1
            && (guest == vmid.to_string() || (kind == "vzdump" && guest.is_empty()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_recent_people_count_as_web_users() {
        let log = "::ffff:192.168.1.5 - root@pam [01/01/2026:01:00:00 +0100] \"GET / HTTP/1.1\" 200 1\n\
                   ::ffff:192.168.1.6 - - [01/01/2026:01:00:00 +0100] \"GET / HTTP/1.1\" 401 1\n\
                   ::ffff:192.168.1.7 - bot@pve!ci [01/01/2026:01:00:00 +0100] \"GET / HTTP/1.1\" 200 1\n\
                   ::ffff:192.168.1.8 - root@pam [01/01/2026:00:59:59 +0100] \"GET / HTTP/1.1\" 200 1\n";
        assert_eq!(
            web_users(log, 1_767_225_600),
            ["192.168.1.5".parse::<IpAddr>().unwrap()]
        );
    }

    #[test]
    fn a_rollback_counts_until_anything_else_is_done() {
        let vmid = "101".parse().unwrap();
        let rollback = "UPID:pve1:00000010:00000010:69000010:vzrollback:101:root@pam:";
        let start = "UPID:pve1:00000011:00000020:69000010:vzstart:101:root@pam:";
        let last = |tasks: String| last_was_rollback(&tasks, vmid);
        assert_eq!(
            last(format!("{start} 0\n{rollback} 1 69000011 OK\n")).as_deref(),
            Some(rollback)
        );
        assert_eq!(
            last(format!("{rollback} 69000011 OK\n{start} 69000012 OK\n")),
            None
        );
        let request = start.replace("vzstart", "hastart");
        assert_eq!(
            last(format!("{rollback} 69000011 OK\n{request} 69000012 OK\n")).as_deref(),
            Some(rollback)
        );
        assert_eq!(
            last(format!("{rollback} 69000011 unable to roll back\n")),
            None
        );
    }
}
