//! Finds out whether a run's source has changed since its base, from which the copy was made.

use std::sync::mpsc::Receiver;
use std::time::Duration;

use anyhow::Result;

use agentguard_guard::gather;
use agentguard_guard::node::container::lock::CommandLock;
use agentguard_guestfs::changes::{ContainerChanges, FileChange, FileKind};
use agentguard_plan::command;
use agentguard_plan::judge::snapshots::BASE;
use agentguard_plan::model::finding::{Finding, Id};
use agentguard_plan::model::text::{count, join, sanitize};
use agentguard_pve::id::Vmid;
use agentguard_sys::run;

use super::job::RunJob;
use super::session::RunSession;
use crate::diff;

const LOCK_TIMEOUT: Duration = Duration::from_secs(30);
/// How long the comparison may hold the source's lock. The guest chooses how many files it has.
const COMPARE_LIMIT: Duration = Duration::from_secs(20);
const MAX_EXAMPLES: usize = 3;

/// Paths that Proxmox, agentguard or the first boot write, so that a copy gets its own versions.
#[rustfmt::skip]
const GENERATED: [&str; 19] = [
    "/etc/agentguard",
    "/etc/hostname", "/etc/hosts", "/etc/network/interfaces", "/etc/systemd/network/eth",
    "/etc/machine-id", "/var/lib/dbus/", "/etc/ssh/ssh_host_", "/var/lib/wtmpdb/",
    "/var/lib/lastlog/", "/etc/environment", "/etc/bash.bashrc", "/etc/bash/bashrc",
    "/etc/zsh/zshenv", "/etc/ssl/certs/", "/etc/pki/ca-trust/extracted/", "/etc/pki/tls/certs/",
    "/var/lib/ca-certificates/", "/etc/ca-certificates.conf",
];

fn is_users_change(change: &FileChange) -> bool {
    let name = change.path.rsplit('/').next().unwrap_or_default();
    change.kind != FileKind::Directory
        && !GENERATED.iter().any(|path| change.path.starts_with(path))
        && (change.repository.is_some() || !name.contains("agentguard"))
}

/// Describes the changes that a copy lacks, or returns `None` if there are none.
fn describe(changes: &ContainerChanges) -> Option<String> {
    let files = changes.files.iter().filter(|it| is_users_change(it));
    let packages = changes.packages.iter().map(|package| &package.name);
    let mut names: Vec<_> = packages.chain(files.map(|change| &change.path)).collect();
    // Dotfiles come last, because most of them are the state that an agent keeps for itself.
    names.sort_by_key(|name| name.contains("/."));
    let examples = join(names.iter().take(MAX_EXAMPLES));
    match names.len() {
        0 => None,
        1..=MAX_EXAMPLES => Some(examples),
        total => {
            let others = count((total - MAX_EXAMPLES) as u64, "other");
            Some(format!("{examples} and {others}"))
        }
    }
}

fn compare(vmid: Vmid) -> Result<Option<String>> {
    if gather::container(vmid)?.is_template() {
        return Ok(None);
    }
    // The lock keeps other commands from cloning or replacing the base while it is mounted.
    let _lock = CommandLock::within(vmid, LOCK_TIMEOUT)?;
    let changes = diff::open(vmid, BASE, "now")?.changes_within(COMPARE_LIMIT)?;
    Ok(describe(&changes))
}

/// A comparison that runs in the background while the copy boots.
pub struct BaseCheck(Receiver<Result<Option<String>>>);

impl BaseCheck {
    pub fn start(source: Vmid) -> Result<Self> {
        run::background(move || compare(source)).map(Self)
    }
}

impl RunSession<'_> {
    /// Waits for the comparison, and records its result. Returns a warning once, if the source
    /// differs. A failed comparison does not affect the run, and leaves the result unknown.
    pub fn await_base_check(&mut self, job: &mut RunJob, timeout: Duration) -> Option<Finding> {
        let result = self.base_check.as_ref()?.0.recv_timeout(timeout).ok()?;
        self.base_check = None;
        let changes = result
            .inspect_err(|error| {
                let note = format!("the source could not be compared with its base: {error:#}");
                job.report.notes.push(sanitize(&note));
            })
            .ok()?;
        job.report.source_differs = Some(changes.is_some());
        let vmid = self.options.source;
        let message = format!(
            "CT {vmid} has changed since its base, and a run starts from the base, without the changes to {}",
            changes?
        );
        let fix = command!["agentguard", "snapshot", vmid, "--base"];
        Some(Finding::warn(Id::OldBase, message).fix(fix))
    }
}

#[cfg(test)]
mod tests {
    use agentguard_guestfs::changes::{ChangeCategory, ChangeKind};

    use super::*;

    fn described(paths: &str) -> Option<String> {
        let change = |path: &str| FileChange {
            path: path.into(),
            change: ChangeKind::Changed,
            kind: FileKind::File,
            area: ChangeCategory::Other,
            repository: None,
            details: Vec::new(),
        };
        describe(&ContainerChanges {
            files: paths.split(' ').map(change).collect(),
            ..ContainerChanges::default()
        })
    }

    #[test]
    fn only_changes_that_a_copy_would_lack_are_described() {
        let generated = "/etc/hosts /etc/agentguard.md /etc/ssl/certs/ca-certificates.crt";
        assert_eq!(described(generated), None);
        assert_eq!(described(&format!("{generated} /a")).unwrap(), "/a");
        assert_eq!(
            described("/a /b /c /d /e").unwrap(),
            "/a, /b, /c and 2 others"
        );
    }
}
