//! Finds a task's result for `git agentguard`, and deletes it once it has been fetched.

use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use agentguard_sys::files;
use agentguard_sys::job_control::signal_process;
use agentguard_sys::signals::Signal;

use super::WORK_TREE;
use super::task::GitTask;
use crate::run::record::RunRecord;
use crate::run::{history, store};

/// How long `fetch` waits for an active run.
const WAIT_LIMIT: Duration = Duration::from_secs(24 * 3600);

/// The state of a task whose run has ended.
pub enum ResultState {
    /// The command never started.
    Unstarted,
    Ready,
    Fetched,
}

/// What the script needs to know before it downloads a result.
pub struct TaskResult {
    pub task: GitTask,
    pub state: ResultState,
}

/// Formats the line that the script reads: `TASK STATE NAME PREVIOUS`.
impl fmt::Display for TaskResult {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let state = match self.state {
            ResultState::Unstarted => "unstarted",
            ResultState::Ready => "ready",
            ResultState::Fetched => "fetched",
        };
        let name = self.task.run.as_ref().map(|run| run.name.to_string());
        let previous = self.task.origin.previous.as_deref().unwrap_or_default();
        write!(
            f,
            "{} {state} {} {previous}",
            self.task.id,
            name.unwrap_or_default()
        )
    }
}

/// Finds a task by its id or its run's number, or else the repository's latest one with that name.
/// An earlier result that has not been fetched is preferred, so that none is overlooked.
fn find(text: &str, repository: &str) -> Result<GitTask> {
    let tasks = GitTask::all();
    let is_exact = |task: &&GitTask| {
        task.id == text
            || task
                .run
                .as_ref()
                .is_some_and(|run| run.number.to_string() == text)
    };
    let mut named = tasks.iter().filter(|task| task.is_named(repository, text));
    let unfetched = named.clone().find(|task| task.result().exists());
    let found = tasks
        .iter()
        .find(is_exact)
        .or(unfetched)
        .or(named.next_back());
    found.cloned().with_context(|| {
        format!(
            "this repository has no run `{text}` on the node; `agentguard runs list` shows the runs"
        )
    })
}

fn record_of(task: &GitTask) -> Result<Option<RunRecord>> {
    task.run
        .as_ref()
        .map_or(Ok(None), |run| store::load(run.number))
}

/// Waits until the task's run has ended. Calls `announce` first if the run is still active.
pub fn await_result(
    text: &str,
    repository: &str,
    announce: impl FnOnce(&RunRecord),
) -> Result<TaskResult> {
    let task = find(text, repository)?;
    if let Some(record) = record_of(&task)?.filter(RunRecord::is_active) {
        announce(&record);
        let has_ended = || {
            std::thread::sleep(Duration::from_millis(200));
            Ok(record_of(&task)?
                .is_none_or(|it| !it.is_active())
                .then_some(()))
        };
        let ended = files::poll(WAIT_LIMIT, has_ended)?;
        ensure!(ended.is_some(), "{record} is still active; try again later");
    }
    let undelivered = record_of(&task)?.filter(|record| record.undelivered().next().is_some());
    let state = if task.is_fetched {
        ResultState::Fetched
    } else if task.result().exists() {
        ResultState::Ready
    } else if let Some(record) = undelivered {
        let Some(vmid) = record.vmid().filter(|_| record.kept.is_some()) else {
            bail!("{record} has no result, and its copy no longer exists");
        };
        bail!(
            "{record} has no result, but its work is in {WORK_TREE} in CT {vmid}; see `agentguard runs show {}`",
            record.number
        );
    } else {
        task.remove_input();
        ResultState::Unstarted
    };
    Ok(TaskResult { task, state })
}

/// Deletes a result that the user's repository now contains.
pub fn acknowledge(id: &str) -> Result<()> {
    let mut task = GitTask::load(id)?;
    task.is_fetched = true;
    task.save()?;
    files::remove(task.result())
}

/// Sends SIGINT to the task's run, as Ctrl-C on a terminal would.
pub fn interrupt(id: &str) -> Result<()> {
    let record =
        record_of(&GitTask::load(id)?)?.context("the run has not begun; press Ctrl-C again")?;
    if history::is_alive(record.owner) {
        signal_process(record.owner.pid, Signal::SIGINT)?;
    }
    Ok(())
}
