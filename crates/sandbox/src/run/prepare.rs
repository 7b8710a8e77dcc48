//! Records a new run and prepares its copy for the command.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};

use agentguard_admin::access::allow;
use agentguard_admin::change::steps::Steps;
use agentguard_guard::node::log::journal;
use agentguard_guard::node::proxmox::pct::option;
use agentguard_guard::node::proxmox::{pmxcfs, policy_store};
use agentguard_guard::permit::{Facts, LockedContainer};
use agentguard_guard::{apply, gather};
use agentguard_guestfs::client;
use agentguard_guestfs::limits::TransferLimits;
use agentguard_guestfs::listing::InodeListing;
use agentguard_guestfs::originals::Originals;
use agentguard_guestfs::pack::{Pack, measure};
use agentguard_guestfs::transfer::{Transfer, TransferEndpoint, transfer};
use agentguard_guestfs::view::View;
use agentguard_plan::judge::facts::Container;
use agentguard_plan::judge::identity::Identity;
use agentguard_plan::judge::snapshots::{BASE, BASE_DESCRIPTION, description, unsupported_mount};
use agentguard_plan::model::container_id::ContainerId;
use agentguard_plan::model::credentials::{self, Confidence};
use agentguard_plan::model::text::{display_path, join};
use agentguard_pve::id::Vmid;
use agentguard_sys::signals::Signals;
use agentguard_sys::{clock, process};

use super::base_check::BaseCheck;
use super::changes::is_volatile;
use super::job::RunJob;
use super::lifecycle::{MAX_KEPT, kept_at_limit};
use super::options::{Mapping, RunOptions};
use super::output::Recorder;
use super::record::{
    Deadline, Delivery, OwnerProcess, Phase, RunCopy, RunOutput, RunRecord, VERSION,
};
use super::report::Copied;
use super::session::RunSession;
use super::store::{self, FOLLOWED};
use crate::copies::clone::create_copy;
use crate::copies::followers;
use crate::copies::make::{ContainerCopy, CopyOptions, CopyPurpose};
use crate::copies::method::hostname;
use crate::copies::store::CopyClaim;
use crate::exec::attach::PendingOutput;
use crate::exec::boot::{BootOutcome, SERVICES_TIMEOUT, await_boot, await_script};
use crate::exec::{BOOT_TIMEOUT, await_online, running_init};

/// Fails if an output path already exists, unless it is an empty directory.
pub fn require_unused(path: &Path) -> Result<()> {
    let is_empty_directory = path
        .read_dir()
        .is_ok_and(|mut entries| entries.next().is_none());
    ensure!(
        is_empty_directory || path.symlink_metadata().is_err(),
        "{} exists, and --out never overwrites; remove it, or choose another path",
        display_path(path)
    );
    Ok(())
}

/// Fails early if the inputs could not be copied in or the outputs could not be copied out.
fn check_paths(options: &RunOptions) -> Result<Originals> {
    let mut originals = Originals::default();
    for input in &options.inputs {
        let limits = TransferLimits {
            max_bytes: options.max_bytes,
            free_space: None,
        };
        measure(&Pack::new(&input.node, limits))
            .and_then(|_| originals.add(&input.node, &input.guest))
            .with_context(|| format!("cannot copy {} in", display_path(&input.node)))?;
    }
    for (index, output) in options.outputs.iter().enumerate() {
        require_unused(&output.node)?;
        let is_repeated = options
            .outputs
            .iter()
            .take(index)
            .any(|other| other.node == output.node);
        ensure!(
            !is_repeated,
            "--out names {} twice",
            display_path(&output.node)
        );
    }
    Ok(originals)
}

/// Returns the source container and its id, assigning an id if it has none yet.
fn identify(vmid: Vmid) -> Result<(Container, ContainerId)> {
    let source = gather::guarded_container(vmid)?;
    let mut identity = Identity::of(&source, &policy_store::policy());
    if !identity.is_known {
        let locked = LockedContainer::take(vmid)?;
        let permit = Facts::gather(&locked)?.judge_id_assignment();
        apply::write_firewall(&permit)?;
        identity = permit.identity().clone();
    }
    journal::claim(&identity);
    Ok((source, identity.id))
}

/// Fails if the new run conflicts with an active run's name or outputs, or could exceed the limit
/// on kept copies.
fn require_no_conflict(open: &[RunRecord], options: &RunOptions) -> Result<()> {
    if let Some(other) = open
        .iter()
        .find(|other| other.is_active() && Some(&other.name) == options.name.as_ref())
    {
        bail!(
            "{other} is still active; choose another --name, or: agentguard runs stop {}",
            other.number
        );
    }
    for output in &options.outputs {
        let place = std::path::absolute(&output.node)?;
        let uses_it = |other: &&RunRecord| {
            other.is_active() && other.outputs.iter().any(|it| it.node == place)
        };
        if let Some(other) = open.iter().find(uses_it) {
            bail!(
                "{other} will write to {}; choose another path for --out",
                display_path(&output.node)
            );
        }
    }
    if let Some(kept) = kept_at_limit(open, options.keep, !options.outputs.is_empty()) {
        bail!(
            "this run could keep its copy, and the limit of {MAX_KEPT} kept copies is reached (CT {}); \
             see `agentguard runs list`, and remove one: agentguard destroy VMID",
            join(kept.iter().filter_map(|record| record.vmid()))
        );
    }
    Ok(())
}

/// Performs the checks that need no copy, and saves the record of the new run.
pub fn register(options: &RunOptions) -> Result<(RunJob, RunSession<'_>)> {
    let originals = check_paths(options)?;
    let (container, source) = identify(options.source)?;
    let output = |mapping: &Mapping| {
        let node = std::path::absolute(&mapping.node)?.into();
        anyhow::Ok(RunOutput {
            guest: mapping.guest.clone().into(),
            node,
            delivery: Delivery::Pending,
        })
    };
    let without_keys = |word: &std::ffi::OsString| {
        credentials::redact(&word.to_string_lossy(), Confidence::Certain)
    };
    let pid = std::process::id().try_into()?;
    let (record, lock) = store::add(|number, open| {
        require_no_conflict(open, options)?;
        let default_name = || hostname(&container.config.current, &number.to_string()).parse();
        Ok(RunRecord {
            version: VERSION,
            number,
            name: options
                .name
                .clone()
                .map_or_else(default_name, Ok)
                .map_err(|problem| anyhow!(problem))?,
            source,
            command: options.command.argv.iter().map(without_keys).collect(),
            allow: options.allow.iter().map(ToString::to_string).collect(),
            owner: OwnerProcess {
                pid,
                started: process::start_time(pid).context("cannot read /proc")?,
            },
            phase: Phase::Preparing,
            copy: None,
            keep: options.keep,
            inputs: options
                .inputs
                .iter()
                .map(|input| input.guest.clone().into())
                .collect(),
            outputs: options.outputs.iter().map(output).collect::<Result<_>>()?,
            created: clock::now(),
            started: None,
            deadline: None,
            ended: None,
            status: None,
            timed_out: false,
            interrupted: false,
            failed: false,
            kept: None,
            stays_frozen: false,
        })
    })?;
    let mut recorder = Recorder::new(store::path(record.number, "."));
    // A task's output goes through an SSH connection, whose loss must not end the task.
    recorder.outlives_reader = options.git_task.is_some();
    let session = RunSession {
        options,
        origin: None,
        removed_logins: Vec::new(),
        base_check: None,
        signals: None,
        originals,
        in_base: Vec::new(),
        unsnapshotted: Vec::new(),
        since: (0, 0),
        recorder: Arc::new(Mutex::new(recorder)),
        output: PendingOutput::default(),
    };
    let mut job = RunJob::new(record, lock);
    job.redact = options.redact;
    Ok((job, session))
}

/// Moves the proof that agentguard created the copy (its id and token) from the copy's record to
/// the run's record.
fn adopt(job: &mut RunJob, copy: &ContainerCopy) -> Result<()> {
    let id = copy.record.id.context("the copy has no id")?;
    store::write(
        job.record.number,
        FOLLOWED,
        &followers::own_settings(id.vmid)?,
    )?;
    let record = RunRecord {
        copy: Some(RunCopy {
            id,
            token: copy.record.token.clone(),
        }),
        ..job.record.clone()
    };
    job.replace_record(record)?;
    copy.claim.delete_record()
}

/// Waits for the copy to boot. A guest whose boot never finishes is still usable, so the run then
/// continues, provided that its inputs and outputs are not in a directory that may yet be emptied.
fn await_services(job: &mut RunJob, options: &RunOptions, signals: &mut Signals) -> Result<()> {
    let (vmid, id) = (job.vmid()?, job.record.copy_id());
    if await_boot(vmid, id, signals)? == BootOutcome::Finished {
        return Ok(());
    }
    let mut mappings = options.inputs.iter().chain(&options.outputs);
    if mappings.any(|mapping| is_volatile(&mapping.guest)) {
        let script = "while [ -d /run/systemd/system ] && ! systemctl is-active --quiet sysinit.target; do sleep 0.1; done";
        ensure!(
            await_script(vmid, id, script, BOOT_TIMEOUT, signals)? == BootOutcome::Finished,
            "the guest did not reach sysinit.target, so it has not prepared /tmp and /run"
        );
    }
    job.report.notes.push(format!(
        "the command was started although the guest had not finished booting after {} s; \
         in a guest with systemd, `systemctl list-jobs` shows what the boot waits for",
        SERVICES_TIMEOUT.as_secs()
    ));
    Ok(())
}

impl RunSession<'_> {
    fn require_not_interrupted(&mut self) -> Result<()> {
        let was_interrupted = self.signals.as_mut().is_some_and(Signals::was_interrupted);
        ensure!(
            !was_interrupted,
            "the run was interrupted before its command began"
        );
        Ok(())
    }

    fn copy_in(
        &mut self,
        job: &mut RunJob,
        view: &View,
        Mapping { node, guest }: &Mapping,
    ) -> Result<()> {
        let in_base = client::listing(&view.tree, guest, None)?;
        let mut stats = transfer(Transfer {
            from: TransferEndpoint {
                tree: None,
                path: node,
            },
            to: TransferEndpoint {
                tree: Some(&view.tree),
                path: guest,
            },
            name: None,
            user: self.options.command.user.as_deref(),
            take_ownership: true,
            max_bytes: self.options.max_bytes,
            originals: &self.originals,
        })?;
        // Exclude what an earlier `--copy` put there, which the listing also contains.
        let earlier = self.options.inputs.iter().take(job.report.copied_in.len());
        let is_from_node = |path: &str| {
            earlier
                .clone()
                .any(|input| Path::new(path).starts_with(&input.guest))
        };
        let in_base: InodeListing = in_base
            .into_iter()
            .filter(|(path, _)| !is_from_node(path))
            .collect();
        if in_base.len() > 1 {
            let merged = "has other files in the base, and the copy was merged into them; \
                          --out leaves out those that the command does not touch";
            stats.note(guest, merged)?;
            self.in_base.push((guest.clone(), in_base));
        }
        job.report.copied_in.push(Copied::new(node, guest, stats));
        Ok(())
    }

    /// Saves the state that is needed later to determine what the command changed.
    fn save_state_before(&mut self, job: &RunJob, view: &View) -> Result<()> {
        let copy = job.copy()?;
        let obstacle = unsupported_mount(
            copy.vmid,
            &copy.config.current,
            &pmxcfs::node_name()?,
            &pmxcfs::storages()?,
        );
        for input in self
            .options
            .inputs
            .iter()
            .filter(|input| obstacle.is_some() || is_volatile(&input.guest))
        {
            self.unsnapshotted.push((
                input.guest.clone(),
                client::listing(&view.tree, &input.guest, None)?,
            ));
        }
        // Without inputs, the source's base serves as the earlier state, which saves the time of a
        // snapshot.
        if obstacle.is_none() && (!self.options.inputs.is_empty() || self.options.keep) {
            let id = job.record.copy_id();
            job.pct(
                "snapshot",
                &[
                    BASE,
                    &option("description", description(BASE_DESCRIPTION, id)),
                ],
            )?;
        }
        Ok(())
    }

    /// Creates and starts the copy, copies the inputs in, and marks the run as running.
    pub fn prepare(&mut self, job: &mut RunJob, steps: &mut Steps) -> Result<()> {
        let options = self.options;
        options.assign_git_task(&job.record)?;
        let copying = CopyOptions {
            purpose: CopyPurpose::Run,
            addresses: options.addresses,
            ..CopyOptions::default()
        };
        let copy = create_copy(steps, options.source, &copying)?
            .copy
            .context("no copy was made")?;
        if let Err(error) = adopt(job, &copy) {
            return Err(copy.abort(steps, &error));
        }
        let vmid = copy.claim.vmid;
        self.origin = Some(copy.origin);
        self.removed_logins = copy.record.removed_logins;
        self.base_check = Some(BaseCheck::start(options.source)?);
        let signals = self.signals.insert(Signals::catch()?);
        // From now on, commands on the source also apply to the copy. Catch up with any that ran
        // earlier.
        followers::catch_up(&job.record)?;
        steps.run_bare("start the copy", || job.pct("start", &[]))?;
        steps.run_bare("wait for the network", || {
            await_online(job.copy()?.vmid, signals)
        })?;
        if !options.allow.is_empty() {
            allow::allow(steps, job.copy()?.vmid, &options.allow)?;
        }
        steps.run_bare("wait for the guest to boot", || {
            await_services(job, options, signals)
        })?;
        let view = View::inside(running_init(vmid)?, &job.copy()?.config.current)?;
        for input in &options.inputs {
            job.copy()?;
            steps.run_bare(format!("copy {} in", display_path(&input.node)), || {
                self.copy_in(job, &view, input)
            })?;
            self.require_not_interrupted()?;
        }
        if let Some(task) = &options.git_task {
            steps.run_bare("check out the repository", || self.check_out(job, task))?;
        }
        steps.run_bare("save the state before the command", || {
            self.save_state_before(job, &view)
        })?;
        steps
            .findings
            .extend(self.await_base_check(job, Duration::from_millis(200)));
        self.require_not_interrupted()?;

        let now = clock::now();
        let deadline = |limit: u64| Deadline {
            time: now.saturating_add_unsigned(limit),
            uptime: clock::uptime() + limit,
        };
        let deadline = options.limit.map(|limit| deadline(limit.as_secs()));
        // Save the record before the command starts, so that a successor knows that the copy may
        // contain work.
        let record = RunRecord {
            phase: Phase::Running,
            started: Some(now),
            deadline,
            ..job.record.clone()
        };
        job.replace_record(record)?;
        job.log_to_source(&format!(
            "started in CT {vmid}: {}",
            job.record.command_line()
        ));
        Ok(())
    }
}
