//! Reports config lines that are in one of agentguard's snapshots but not in the container's
//! current config.
//!
//! Snapshots come last in the config file, so a line that a script appends ends up in a snapshot,
//! and has no effect until a rollback.

use agentguard_pve::container::{Config, ConfigEntry};
use agentguard_pve::id::Vmid;
use agentguard_pve::property::Volume;

use super::snapshots::SnapshotRole;
use super::{fixes, isolation};
use crate::model::facts::config_file;
use crate::model::finding::{Finding, Id, Severity};
use crate::model::fix::Fix;
use crate::policy::Waiver;

/// Limits the findings, because they go to the task log.
const MAX_SHOWN: usize = 10;

/// Returns whether the line can be deleted from a snapshot without removing any of its volumes or
/// NICs.
pub fn can_delete(entry: &ConfigEntry) -> bool {
    if entry.index("mp").is_some() {
        return matches!(Volume::parse(&entry.value), Ok(Volume::HostPath(_)));
    }
    entry.key.starts_with("lxc.") || entry.key == "features" || entry.index("dev").is_some()
}

fn finding(vmid: Vmid, name: &str, entry: &ConfigEntry, is_refused: bool) -> Finding {
    let mut message = format!(
        "`{}` is in the snapshot {name}, not in the container's config",
        entry.text()
    );
    let mut severity = Severity::Note;
    if is_refused {
        message += "; a rollback to that snapshot would be refused";
        severity = Severity::Warn;
    }
    let fix = Fix::from(fixes::delete_line(vmid, entry, Some(name))).and(Fix::run(
        "or move it to the container's config",
        fixes::move_line(vmid, entry, name),
    ));
    Finding::new(severity, Id::SnapshotLine, message)
        .key(&entry.key)
        .at(config_file(vmid), Some(entry.line))
        .because(
            "a line that is appended to the config file lands in its last snapshot, and has no effect there",
        )
        .fix(fix)
}

/// Reports snapshot lines that appear to have been appended, or that would cause a rollback to be
/// refused.
pub fn judge(vmid: Vmid, config: &Config, waivers: &[Waiver]) -> Vec<Finding> {
    let next = config.next_start();
    let is_in_use = |entry: &ConfigEntry| {
        next.entries()
            .any(|current| current.key == entry.key && current.value == entry.value)
    };
    let last_line = config
        .snapshots
        .values()
        .flat_map(|snapshot| snapshot.entries())
        .map(|e| e.line)
        .max();
    let mut findings = Vec::new();
    for (name, snapshot) in &config.snapshots {
        let is_last = snapshot
            .entries()
            .any(|entry| Some(entry.line) == last_line);
        // Proxmox sorts snapshots by name, so start snapshots come before the base.
        if SnapshotRole::of(name) == SnapshotRole::Other
            || (SnapshotRole::of(name) == SnapshotRole::Start && !is_last)
        {
            continue;
        }
        // Proxmox writes the ordinary keys in alphabetical order.
        let end = snapshot
            .keys
            .get("unprivileged")
            .map_or(usize::MAX, |entry| entry.line);
        for entry in snapshot
            .entries()
            .filter(|entry| can_delete(entry) && !is_in_use(entry))
        {
            let is_refused = isolation::is_refused(entry, waivers);
            if is_refused || (is_last && entry.line > end) {
                findings.push(finding(vmid, name, entry, is_refused));
            }
        }
    }
    findings.truncate(MAX_SHOWN);
    findings
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::samples::vmid;

    fn judged(config: &str) -> Vec<Severity> {
        let waivers = [Waiver::parse("dev1: /dev/net/tun").unwrap()];
        let findings = judge(vmid(), &Config::parse(config.as_bytes()), &waivers);
        findings.iter().map(|finding| finding.severity).collect()
    }

    #[test]
    fn an_appended_line_is_reported_and_warns_if_it_blocks_the_rollback() {
        let base = "[agentguard-base]\nfeatures: nesting=1\nunprivileged: 1\n";
        assert_eq!(judged(base), []);
        assert_eq!(
            judged(&format!("{base}lxc.cap.drop:\ndev0: /dev/kvm\n")),
            [Severity::Warn; 2]
        );
        assert_eq!(
            judged(&format!("{base}lxc.tty.max: 1\ndev1: /dev/net/tun\n")),
            [Severity::Note; 2]
        );
        assert_eq!(
            judged(&format!("{base}lxc.cap.drop:\n[later]\nunprivileged: 1\n")),
            [Severity::Warn]
        );
    }

    #[test]
    fn a_line_that_the_container_has_too_or_in_the_admins_snapshot_is_not() {
        assert_eq!(
            judged("lxc.cap.drop:\n[agentguard-base]\nlxc.cap.drop:\n"),
            []
        );
        assert_eq!(judged("[mine]\nlxc.cap.drop:\n"), []);
    }
}
