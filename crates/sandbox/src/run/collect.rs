//! Collects the results of a run from its frozen or stopped copy: the changes, the transcript and
//! the outputs.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use agentguard_guard::gather;
use agentguard_guard::node::filter::denial_log;
use agentguard_guard::node::proxy;
use agentguard_guard::state::Lock;
use agentguard_guestfs::changes::{ChangeKind, ContainerChanges};
use agentguard_guestfs::client;
use agentguard_guestfs::compare::Compare;
use agentguard_guestfs::transfer::{Transfer, TransferEndpoint, fetch_recent, transfer};
use agentguard_guestfs::view::View;
use agentguard_plan::judge::facts::Container;
use agentguard_plan::judge::snapshots::{BASE, taken_at};
use agentguard_plan::model::text::{display_path, sanitize};
use agentguard_sys::files;

use super::changes;
use super::job::RunJob;
use super::options::Mapping;
use super::prepare::require_unused;
use super::report::Copied;
use super::session::RunSession;
use super::store::{self, TRANSCRIPT};
use crate::agents;
use crate::diff::states::{self, FileState};

const OUTPUT_LOCK_TIMEOUT: Duration = Duration::from_secs(1800);
const BASE_CHECK_TIMEOUT: Duration = Duration::from_secs(10);
/// The maximum size of each agent's transcript, in bytes.
const MAX_TRANSCRIPT: u64 = 32 << 20;
const MAX_REPOSITORIES: usize = 20;

/// Fails immediately if reading `tree` would need a FUSE server in the guest, which is frozen.
fn require_no_fuse(copy: &Container, tree: &Path) -> Result<()> {
    let Some(init) = states::init_of(copy.vmid)? else {
        return Ok(());
    };
    let Some(mount) = states::fuse_mount_at(init, tree)? else {
        return Ok(());
    };
    bail!(
        "{} is a FUSE mount, which cannot be read once the copy's processes have stopped; \
         unmount it before the command ends",
        display_path(&mount)
    )
}

impl RunSession<'_> {
    /// Opens the copy's files as they were before the command ran.
    fn state_before(&self, copy: &Container) -> Result<View> {
        if copy.config.snapshots.contains_key(BASE) {
            return states::volumes(copy, &FileState::Snapshot(BASE.into()));
        }
        let origin = self.origin.as_ref().context("the copy was not prepared")?;
        let source = gather::container(origin.vmid)?;
        let is_unchanged = match &origin.snapshot {
            Some(name) => {
                source.config.snapshots.get(name).and_then(taken_at) == taken_at(&origin.state)
            }
            None => {
                source.config.current.get("rootfs") == origin.state.get("rootfs")
                    && source.is_template()
            }
        };
        ensure!(
            is_unchanged,
            "the base of CT {} was renewed meanwhile",
            origin.vmid
        );
        states::volumes(
            &source,
            &origin
                .snapshot
                .clone()
                .map_or(FileState::Now, FileState::Snapshot),
        )
    }

    fn changes_on_volumes(&self, job: &mut RunJob, copy: &Container) -> Result<ContainerChanges> {
        let now = states::volumes(copy, &FileState::Now)?;
        let inputs = job.record.inputs.clone();
        let compare = Compare {
            path: "/".into(),
            all: false,
            since: Some(self.since),
            inputs,
        };
        let error = match self
            .state_before(copy)
            .and_then(|old| client::changes(&old.tree, &now.tree, compare))
        {
            Ok(changes) => return Ok(changes),
            Err(error) => error,
        };
        job.report.notes.push(sanitize(&format!(
            "every file that was written is listed as changed, and removed files are not listed, \
             because the earlier state cannot be compared: {error:#}"
        )));
        Ok(changes::from_recent(&client::listing(
            &now.tree,
            Path::new("/"),
            Some(self.since),
        )?))
    }

    fn fetch_transcripts(&self, job: &mut RunJob, view: &View) -> Result<()> {
        let directory = store::path(job.record.number, TRANSCRIPT);
        let known = agents::paths_of_all(|agent| agent.transcripts)?;
        let user = self.options.command.user.as_deref();
        for (name, path) in client::transcripts(&view.tree, known, user)? {
            if fetch_recent(
                &view.tree,
                &path,
                &directory.join(name),
                self.since,
                MAX_TRANSCRIPT,
            )?
            .bytes
                > 0
            {
                job.report.transcript = Some(display_path(&directory));
            }
        }
        Ok(())
    }

    /// Finds the files that `--out` must omit. A path stays queued until its listing succeeds, so
    /// that an error cannot cause those files to be copied out.
    fn find_stale(&mut self, view: &View) -> Result<()> {
        while let Some((path, in_base)) = self.in_base.last() {
            self.originals.stale.extend(changes::stale(
                in_base,
                &client::listing(&view.tree, path, None)?,
            ));
            self.in_base.pop();
        }
        Ok(())
    }

    /// Adds the copy's changed files, commits, transcript and proxy traffic to the report.
    pub fn inspect(&mut self, job: &mut RunJob, copy: &Container) -> Result<()> {
        let _ = denial_log::flush(copy.vmid);
        // Add the proxy's traffic, which is sent from the node and never crosses the copy's NIC.
        // Its totals omit connections that are still open, whose requests have been logged.
        job.read_log();
        let logged = job.usage.request_bytes();
        if let Some(bytes) = &mut job.report.bytes {
            let totals = proxy::totals(copy.vmid).unwrap_or_default();
            bytes.sent = bytes.sent.saturating_add(totals.sent.max(logged.sent));
            bytes.received = bytes
                .received
                .saturating_add(totals.received.max(logged.received));
        }
        if let Some(warning) = self.await_base_check(job, BASE_CHECK_TIMEOUT) {
            job.report.notes.push(warning.message);
        }
        let changes = self.changes_on_volumes(job, copy);
        let view = states::files(copy, &FileState::Now, Path::new("/"))?;
        if let Err(error) = self.fetch_transcripts(job, &view) {
            job.report.notes.push(sanitize(&format!(
                "the agent's transcript was not saved: {error:#}"
            )));
        }
        let mut changes = changes?;
        changes.files.retain(|change| {
            change.change != ChangeKind::Removed || !self.removed_logins.contains(&change.path)
        });
        for (path, before) in &self.unsnapshotted {
            let after = client::listing(&view.tree, path, None)?;
            changes::replace_tree(&mut changes, &display_path(path), before, &after);
        }
        let repositories: BTreeSet<_> = changes
            .files
            .iter()
            .filter_map(|change| change.repository.clone())
            .collect();
        job.report.changes = Some(changes);
        if !repositories.is_empty() {
            let repositories = repositories.into_iter().take(MAX_REPOSITORIES).collect();
            job.report.commits = client::commits(&view.tree, repositories, self.since.0)?;
        }
        Ok(())
    }

    /// Copies one `--out` path from the copy to the node.
    pub fn deliver(
        &mut self,
        job: &mut RunJob,
        copy: &Container,
        Mapping { node, guest }: &Mapping,
    ) -> Result<()> {
        // Another run may have the same output path.
        let lock = Lock::Outputs.take(OUTPUT_LOCK_TIMEOUT)?;
        let _lock = lock.context("another run is still copying out")?;
        require_unused(node)?;
        let view = states::files(copy, &FileState::Now, guest)?;
        require_no_fuse(copy, guest)?;
        self.find_stale(&view)?;
        let stats = transfer(Transfer {
            from: TransferEndpoint {
                tree: Some(&view.tree),
                path: guest,
            },
            to: TransferEndpoint {
                tree: None,
                path: node,
            },
            name: None,
            user: None,
            take_ownership: false,
            max_bytes: self.options.max_bytes,
            originals: &self.originals,
        })?;
        // The copy is destroyed next, so the result must survive a crash of the node.
        files::sync_file_system(node).context("cannot write the result to the disk")?;
        job.report.copied_out.push(Copied::new(guest, node, stats));
        Ok(())
    }
}
