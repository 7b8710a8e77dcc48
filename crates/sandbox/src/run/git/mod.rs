//! Runs that start from a git repository and end with a commit, for the script `git-agentguard`.
//!
//! git runs only in the copy and on the user's machine. The result is an ordinary output of the
//! run, so the copy is kept whenever the result cannot be produced or copied out.

pub mod delivery;
pub mod task;

use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::job::RunJob;
use super::options::{Mapping, RunOptions};
use super::record::RunRecord;
use super::session::RunSession;
use super::store::{self, TRANSCRIPT};
use crate::exec::attach::{GuestCommand, Streams};
use crate::exec::tail::OutputTail;
use crate::exec::{CommandOutcome, Supervision, supervise};
use task::{GitTask, TaskRun};

/// The repository's path in the copy. It never varies, because agents find a conversation by its
/// directory.
pub const WORK_TREE: &str = "/srv/task";
/// The path in the copy to which the result is written.
pub const RESULT: &str = "/srv/task/.git/agentguard-result";
const CHECK_OUT: &str = include_str!("check-out.sh");
const COLLECT: &str = include_str!("collect.sh");
/// The exit status of `collect.sh` if the copy has work that the result lacks.
const HAS_OTHER_WORK: u8 = 3;
const COLLECT_ATTEMPTS: u32 = 5;
const GIT_TIMEOUT: Duration = Duration::from_secs(1800);

/// Returns the guest path whose changes an output preserves: the whole work tree for a task's
/// result, and otherwise the output itself.
pub fn covered_by(output: &OsString) -> OsString {
    if output == RESULT {
        WORK_TREE.into()
    } else {
        output.clone()
    }
}

impl RunOptions {
    /// Adds the inputs and the output of a task.
    pub fn add_git_task(&mut self, id: &str) -> Result<()> {
        let task = GitTask::load(id)?;
        let name = self
            .name
            .as_ref()
            .context("a task needs --name")?
            .to_string();
        let mut same_name = GitTask::all();
        same_name.retain(|other| other.is_named(&task.origin.repository, &name));
        ensure!(
            !same_name.iter().any(|other| other.result().exists()),
            "the previous result of {name} has not been fetched; first run: git agentguard fetch {name}"
        );
        let mapping = |node, guest: &Path| Mapping {
            node,
            guest: guest.into(),
        };
        let mut inputs = vec![mapping(task.input(), WORK_TREE.as_ref())];
        if task.origin.previous.is_some() {
            let runs = same_name.iter().filter_map(|other| other.run.as_ref());
            let mut transcripts = runs.map(|run| store::path(run.number, TRANSCRIPT));
            let guest = Path::new(WORK_TREE).join(".agentguard-conversation");
            inputs.extend(
                transcripts
                    .rfind(|path| path.is_dir())
                    .map(|path| mapping(path, &guest)),
            );
        }
        self.inputs.splice(0..0, inputs);
        self.outputs
            .insert(0, mapping(task.result(), RESULT.as_ref()));
        self.git_task = Some(task);
        Ok(())
    }

    /// Records which run executes the task, if there is one.
    pub(super) fn assign_git_task(&self, record: &RunRecord) -> Result<()> {
        let Some(mut task) = self.git_task.clone() else {
            return Ok(());
        };
        task.run = Some(TaskRun {
            number: record.number,
            name: record.name.clone(),
        });
        task.save()
    }
}

impl RunSession<'_> {
    /// Runs one of the scripts as the command's user. Returns its status and the end of its output.
    fn run_git_script(
        &mut self,
        job: &RunJob,
        script: &str,
        arguments: &[&str],
    ) -> Result<(u8, String)> {
        let words = ["/bin/sh", "-c", script, "sh", WORK_TREE];
        let command = GuestCommand {
            user: self.options.command.user.clone(),
            argv: words.iter().chain(arguments).map(Into::into).collect(),
            skips_profile: true,
            ..GuestCommand::default()
        };
        let supervision = Supervision {
            id: job.record.copy_id(),
            limit: Some(GIT_TIMEOUT),
            kill_after_grace: true,
            on_poll: None,
        };
        let signals = self.signals.as_mut().context("the copy was not prepared")?;
        let tail = OutputTail::default();
        let streams = Streams::Scripted(Vec::new(), Box::new(tail.clone()));
        match supervise(job.vmid()?, &command, streams, signals, supervision)? {
            (CommandOutcome::Exited(status), mut output) => {
                output.wait(status, Duration::from_secs(5))?;
                Ok((status, tail.last_lines(4)))
            }
            (CommandOutcome::TimedOut(_), _) => bail!("git did not finish within 30 minutes"),
            (CommandOutcome::Quarantined, _) => bail!("the copy was quarantined"),
        }
    }

    /// Creates the repository in the copy, from the inputs that have been copied in.
    pub(super) fn check_out(&mut self, job: &RunJob, task: &GitTask) -> Result<()> {
        task.remove_input();
        let origin = &task.origin;
        let branch = format!("agent/{}", job.record.name);
        let arguments = [
            &branch,
            &origin.head,
            &origin.snapshot,
            &origin.user_name,
            &origin.user_email,
        ];
        let (status, output) =
            self.run_git_script(job, CHECK_OUT, &arguments.map(String::as_str))?;
        ensure!(status == 0, "{output}");
        Ok(())
    }

    /// Commits what the command left, and packs the result for the run's first output.
    pub(super) fn collect_commits(&mut self, job: &mut RunJob, task: &GitTask) -> Result<()> {
        // A signal that was meant for the command must not prevent its work from being collected,
        // so the script is repeated if one ends it.
        let mut attempts = 0;
        let outcome = loop {
            if let Some(signals) = &mut self.signals {
                signals.pending();
            }
            attempts += 1;
            match self.run_git_script(job, COLLECT, &[RESULT, &task.origin.head])? {
                (129..=159, _) if attempts < COLLECT_ATTEMPTS => {}
                outcome => break outcome,
            }
        };
        match outcome {
            (0, _) => {}
            (HAS_OTHER_WORK, _) => {
                job.record.keep = true;
                let note = "the copy is kept, because the result lacks another branch, a stash, a worktree or a nested repository";
                job.report.notes.push(note.into());
            }
            (_, output) => bail!("cannot collect the commits: {output}"),
        }
        Ok(())
    }
}
