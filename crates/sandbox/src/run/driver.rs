//! Executes the steps of a run, either in the `run` process or in a process that has taken the run
//! over.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};

use agentguard_admin::change::steps::Steps;
use agentguard_admin::quarantine::freezer;
use agentguard_guard::node::container::lock::CommandLock;
use agentguard_guard::node::proxmox::pct;
use agentguard_plan::judge::facts::Container;
use agentguard_plan::model::text::display_path;
use agentguard_sys::{clock, files};

use super::job::{COPY_IS_GONE, RunJob, observe};
use super::lifecycle::{CallerRole, CopyState, RunAction, next_action};
use super::options::RunOptions;
use super::prepare::register;
use super::record::{Delivery, KeepReason, Phase, RunRecord};
use super::report::RunReport;
use super::session::RunSession;
use super::store;
use crate::exec::OUTPUT_TIMEOUT;

/// How long pmxcfs may be unavailable, for example during a Proxmox upgrade.
const OBSERVE_TIMEOUT: Duration = Duration::from_secs(60);
/// The service holds a run's lock for a moment when it checks whether the run is alive.
const TAKE_OVER_TIMEOUT: Duration = Duration::from_millis(100);
/// A limit that no normal run reaches. It ends the loop if something keeps undoing a step.
const MAX_EXTRA_STEPS: usize = 50;

fn observe_with_retry(record: &RunRecord) -> Result<Option<(Container, CopyState)>> {
    files::poll(OBSERVE_TIMEOUT, || Ok(observe(record).ok()))?.map_or_else(|| observe(record), Ok)
}

struct Driver<'a, 'b> {
    job: &'a mut RunJob,
    /// `None` in a process that has taken the run over.
    session: Option<&'a mut RunSession<'b>>,
}

impl Driver<'_, '_> {
    /// Performs a step that needs the `run` process's session. A failure is recorded, and the run
    /// continues.
    fn perform_in_session(
        &mut self,
        steps: &mut Steps,
        action: RunAction,
        copy: &Container,
    ) -> Result<()> {
        let session = self
            .session
            .as_deref_mut()
            .context("the run's own process has ended")?;
        let job = &mut *self.job;
        let outcome = match action {
            RunAction::Execute => {
                let outcome = session.execute(job);
                job.record.ended = Some(clock::now());
                let outcome = match &session.options.git_task {
                    Some(task) => outcome.and_then(|()| session.collect_commits(job, task)),
                    None => outcome,
                };
                job.record.phase = Phase::Inspecting;
                outcome
            }
            RunAction::Deliver(index) => {
                let output = session
                    .options
                    .outputs
                    .get(index)
                    .context("the run has no such output")?;
                let what = format!("copy {} out", display_path(&output.guest));
                let outcome = steps
                    .run_bare(what, || session.deliver(job, copy, output))
                    .map(drop);
                let delivery = if outcome.is_ok() {
                    Delivery::Delivered
                } else {
                    Delivery::Failed
                };
                if let Some(recorded) = job.record.outputs.get_mut(index) {
                    recorded.delivery = delivery;
                }
                outcome
            }
            _ => {
                let outcome = steps
                    .run_bare("find what the command changed", || {
                        session.inspect(job, copy)
                    })
                    .map(drop);
                session.await_output(job, Duration::from_secs(1));
                job.record.phase = Phase::Delivering;
                outcome
            }
        };
        if let Err(error) = outcome {
            job.add_error(&error);
        }
        job.save();
        job.save_report();
        Ok(())
    }

    fn stop(&mut self, steps: &mut Steps, copy: &Container) -> Result<()> {
        let job = &mut *self.job;
        if let Err(error) = job.salvage(copy) {
            job.add_error(&error.context(
                "the copy stays frozen, because a stop would lose the files in its memory",
            ));
            let reason = if job.record.keep {
                KeepReason::Requested
            } else {
                KeepReason::DeliveryFailed
            };
            job.record.stays_frozen = true;
            return job.hand_over(steps, reason, false);
        }
        job.save_report();
        steps.run_bare("stop the copy", || job.stop()).map(drop)
    }

    fn perform(&mut self, steps: &mut Steps, action: RunAction, copy: &Container) -> Result<()> {
        let job = &mut *self.job;
        match action {
            // A process stuck in the kernel delays the freeze. That is harmless, because it cannot
            // run either.
            RunAction::Freeze => match freezer::suspend(copy.vmid) {
                Err(_) if !freezer::is_frozen(copy.vmid).unwrap_or(false) => job.stop(),
                _ => Ok(()),
            },
            RunAction::Stop => self.stop(steps, copy),
            RunAction::HandOver(reason) => {
                let restarts =
                    self.session.is_some() && job.record.keep && reason != KeepReason::Quarantined;
                job.hand_over(steps, reason, restarts)
            }
            RunAction::Start => {
                if let Err(error) = steps.run_bare("start the kept copy", || job.pct("start", &[]))
                {
                    job.add_error(&error);
                }
                job.conclude(Phase::Kept);
                Ok(())
            }
            RunAction::Destroy => steps
                .run_bare(format!("destroy CT {}", copy.vmid), || job.destroy(copy))
                .map(drop),
            _ => self.perform_in_session(steps, action, copy),
        }
    }

    fn close(&mut self, steps: &mut Steps) -> Result<()> {
        let record = &self.job.record;
        if record.started.is_some()
            && record.is_active()
            && record.phase != Phase::Removing
            && self.session.is_some()
        {
            self.job.add_error(&anyhow!(COPY_IS_GONE));
        }
        self.job.close(steps)
    }

    fn run_steps(&mut self, steps: &mut Steps) -> Result<()> {
        let role = if self.session.is_some() {
            CallerRole::Owner
        } else {
            CallerRole::Successor
        };
        // A successor waits only briefly, because the service has other runs to handle and retries
        // later.
        let lock_timeout = if role == CallerRole::Owner {
            pct::LONG_TIMEOUT
        } else {
            Duration::from_secs(5)
        };
        let mut lock = None;
        for _ in 0..MAX_EXTRA_STEPS + 2 * self.job.record.outputs.len() {
            let observed = observe_with_retry(&self.job.record)?;
            let action = next_action(
                &self.job.record,
                observed.as_ref().map(|(_, state)| *state),
                role,
                clock::uptime(),
            );
            match (action, observed) {
                (RunAction::Nothing, _) => return Ok(()),
                (RunAction::Close, _) | (_, None) => self.close(steps)?,
                (RunAction::Execute | RunAction::Freeze, Some((copy, _))) => {
                    self.perform(steps, action, &copy)?
                }
                // Lock the copy against other commands. The wait may be long, so observe the copy
                // again afterwards.
                (_, Some((copy, _))) if lock.is_none() => {
                    lock = Some(CommandLock::within(copy.vmid, lock_timeout)?)
                }
                (_, Some((copy, _))) => self.perform(steps, action, &copy)?,
            }
        }
        bail!("something keeps starting or thawing the copy")
    }

    /// Runs the remaining steps. After a failure, the record stays open and the service retries.
    fn drive(&mut self, steps: &mut Steps) -> Result<()> {
        self.run_steps(steps).inspect_err(|error| {
            self.job.add_error(error);
            self.job.save_report();
            self.job.save();
        })
    }
}

/// A run whose copy is ready for the command.
pub struct PreparedRun<'a> {
    job: RunJob,
    session: RunSession<'a>,
}

impl<'a> PreparedRun<'a> {
    /// Registers a run and prepares its copy. On failure, the copy is removed.
    pub fn prepare(steps: &mut Steps, options: &'a RunOptions) -> Result<Self> {
        let (mut job, mut session) = register(options)?;
        let Err(error) = session.prepare(&mut job, steps) else {
            return Ok(Self { job, session });
        };
        job.add_error(&error);
        job.advance(Phase::Removing);
        let removed = Driver {
            job: &mut job,
            session: Some(&mut session),
        }
        .drive(steps);
        let _ = store::prune();
        Err(match (removed, job.record.vmid().zip(job.record.kept)) {
            (Err(cause), _) => {
                anyhow!(
                    "{error:#}; the service will remove the copy, because the cleanup also failed: {cause:#}"
                )
            }
            (Ok(()), Some((vmid, reason))) => {
                anyhow!("{error:#}; the copy, CT {vmid}, is kept: {reason}")
            }
            (Ok(()), None) => error,
        })
    }

    pub fn record(&self) -> &RunRecord {
        &self.job.record
    }

    /// Runs the command and all later steps. Failures are recorded in the report.
    pub fn finish(mut self, steps: &mut Steps) -> (RunRecord, RunReport) {
        let job = &mut self.job;
        let _ = Driver {
            job,
            session: Some(&mut self.session),
        }
        .drive(steps);
        if let Err(error) = store::prune() {
            job.report
                .notes
                .push(format!("the history was not pruned: {error:#}"));
        }
        // Unlock first, so that the service can continue the run while a pager is still reading the
        // output.
        job.unlock();
        self.session.await_output(job, OUTPUT_TIMEOUT);
        job.report.update(&job.record, &job.usage);
        (self.job.record, self.job.report)
    }
}

fn decide(record: &RunRecord, role: CallerRole) -> Result<RunAction> {
    Ok(next_action(
        record,
        observe(record)?.map(|(_, state)| state),
        role,
        clock::uptime(),
    ))
}

/// Returns whether [`recover`] has anything to do for this run.
pub fn needs_recovery(record: &RunRecord) -> Result<bool> {
    let is_alive = record.is_active() && store::lock(record.number, Duration::ZERO)?.is_none();
    Ok(decide(
        record,
        if is_alive {
            CallerRole::Observer
        } else {
            CallerRole::Successor
        },
    )? != RunAction::Nothing)
}

/// Finishes a run whose process has died, and enforces the deadline of one whose process is
/// suspended.
pub fn recover(steps: &mut Steps, record: &RunRecord) -> Result<()> {
    let Some(mut job) = RunJob::take_over(record.number, TAKE_OVER_TIMEOUT)? else {
        return match (decide(record, CallerRole::Observer)?, record.vmid()) {
            (RunAction::Freeze, Some(vmid)) => freezer::suspend(vmid),
            _ => Ok(()),
        };
    };
    // If the `run` process gave up on a step, it has already recorded the reason.
    if job.record.is_active() && !job.record.failed && !job.record.interrupted {
        job.record.interrupted = true;
        job.report
            .errors
            .push("the run's process was killed, or the node went down".into());
    }
    Driver {
        job: &mut job,
        session: None,
    }
    .drive(steps)
    .with_context(|| format!("cannot finish {record}"))
}
