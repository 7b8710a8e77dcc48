//! Disposes of a run's copy: destroys it, or stops it and hands it over to the administrator.

use std::path::Path;

use anyhow::{Context, Result};

use agentguard_admin::change::steps::Steps;
use agentguard_admin::set::{SectionChange, set};
use agentguard_guard::node::container::lxc;
use agentguard_guard::node::log::journal;
use agentguard_guard::node::proxmox::pct::option;
use agentguard_guard::node::proxmox::policy_store;
use agentguard_guestfs::client;
use agentguard_guestfs::originals::Originals;
use agentguard_guestfs::transfer::{Transfer, TransferEndpoint, transfer};
use agentguard_guestfs::view::View;
use agentguard_plan::judge::facts::Container;
use agentguard_plan::judge::identity::Identity;
use agentguard_plan::model::event::EventKind;
use agentguard_plan::model::text::{display_path, sanitize};
use agentguard_plan::policy::KeyChange;
use agentguard_sys::clock;

use super::changes::is_volatile;
use super::job::RunJob;
use super::record::{KeepReason, Phase};
use crate::copies::remove::{
    clean_up_after, container_with_id, has_stale_lock, remove_old_templates,
};
use crate::diff::states::init_of;

/// The directory in a kept copy to which files from memory or `/tmp` are saved.
const SALVAGE: &str = "/var/lib/agentguard-run";

impl RunJob {
    /// Copies the inputs and outputs that would not survive a stop or a boot to the copy's own
    /// disk.
    pub fn salvage(&mut self, copy: &Container) -> Result<()> {
        let outputs = self.record.undelivered().map(|output| &output.guest);
        let mut paths: Vec<_> = self
            .record
            .inputs
            .iter()
            .chain(outputs)
            .map(Path::new)
            .collect();
        paths.retain(|path| is_volatile(path));
        paths.sort();
        paths.dedup_by(|later, earlier| later.starts_with(earlier));
        if paths.is_empty() {
            return Ok(());
        }
        let Some(init) = init_of(copy.vmid)? else {
            return Ok(());
        };
        let view = View::inside(init, &copy.config.current)?;
        for path in paths {
            if client::listing(&view.tree, path, None)?.is_empty() {
                continue;
            }
            let saved = Path::new(SALVAGE).join(path.strip_prefix("/")?);
            transfer(Transfer {
                from: TransferEndpoint {
                    tree: Some(&view.tree),
                    path,
                },
                to: TransferEndpoint {
                    tree: Some(&view.tree),
                    path: &saved,
                },
                name: None,
                user: None,
                take_ownership: false,
                max_bytes: u64::MAX,
                originals: &Originals::default(),
            })?;
            self.report
                .salvaged
                .insert(display_path(path), display_path(&saved));
        }
        Ok(())
    }

    pub fn stop(&self) -> Result<()> {
        // `pct` refuses while a backup has locked the container, and without quorum.
        self.pct("stop", &[])
            .or_else(|error| lxc::kill(self.copy()?.vmid).context(error))
    }

    /// Restores the source's `snapshots` setting on the copy. The rest of the copy's policy is
    /// kept, because it may have been tightened.
    fn restore_snapshots(&self, steps: &mut Steps) -> Result<()> {
        let mode_of = |container: &Container| {
            Identity::of(container, &policy_store::policy())
                .policy
                .snapshots
        };
        let wanted = container_with_id(self.record.source)?.as_ref().map(mode_of);
        let mut change = |change| set(steps, self.copy()?.vmid, &SectionChange::Keys(vec![change]));
        change(KeyChange::Delete("snapshots".into()))?;
        let inherited = mode_of(&self.copy()?);
        if let Some(mode) = wanted.filter(|mode| *mode != inherited) {
            change(KeyChange::Value("snapshots", mode.as_str().into()))?;
        }
        Ok(())
    }

    /// Keeps the copy for the administrator. With `restarts`, the run's next step starts it again.
    pub fn hand_over(
        &mut self,
        steps: &mut Steps,
        reason: KeepReason,
        restarts: bool,
    ) -> Result<()> {
        self.record.kept = Some(reason);
        self.restore_snapshots(steps)
            .context("cannot switch the kept copy's snapshots on again")?;
        journal::record(
            self.vmid()?,
            EventKind::Run,
            &format!("{} has ended, and the copy is kept: {reason}", self.record),
        );
        if restarts {
            self.advance(Phase::Restarting)
        } else {
            self.conclude(Phase::Kept)
        }
        Ok(())
    }

    pub fn destroy(&mut self, copy: &Container) -> Result<()> {
        self.advance(Phase::Removing);
        if has_stale_lock(copy) {
            self.pct("unlock", &[])?;
        }
        self.pct("destroy", &[&option("force", 1)])?;
        journal::record(copy.vmid, EventKind::Policy, "the copy was destroyed");
        Ok(())
    }

    /// Finishes a run whose copy no longer exists, and removes the copy's rules and policy section.
    pub fn close(&mut self, steps: &mut Steps) -> Result<()> {
        if let Some(copy) = &self.record.copy {
            clean_up_after(steps, copy.id.vmid, Some(copy.id))?;
        }
        self.record.kept = None;
        self.conclude(Phase::Finished);
        remove_old_templates(steps)
    }

    /// Stores the final state. A run that was concluded as kept is concluded again when its copy is
    /// destroyed.
    pub fn conclude(&mut self, phase: Phase) {
        if self.record.is_active() {
            self.read_log();
            self.record.ended.get_or_insert_with(clock::now);
            self.log_to_source(&self.summary());
        }
        self.record.phase = phase;
        self.save_report();
        self.save();
    }

    fn summary(&self) -> String {
        let record = &self.record;
        let mut text = record.describe_outcome();
        text.extend(self.report.errors.first().map(|error| format!("; {error}")));
        text.extend(
            record
                .vmid()
                .zip(record.kept)
                .map(|(vmid, reason)| format!("; CT {vmid} is kept, because {reason}")),
        );
        sanitize(&text)
    }
}
