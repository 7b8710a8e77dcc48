//! Stores tasks from `git agentguard`, one directory for each. The node never interprets the packs.
//!
//! A task's input is deleted once its run has been prepared. Its result is deleted only after the
//! user has fetched it, however long that takes.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use agentguard_guard::state::{Location, read_json};
use agentguard_guestfs::transfer::usable_space_at;
use agentguard_sys::files::{self, private_dir};
use agentguard_sys::random;

use crate::run::record::RunName;
use crate::run::store;

const VERSION: u32 = 1;
const RECORD: &str = "task.json";
/// The name of the pack in the input directory. `check-out.sh` reads it.
const PACK: &str = ".agentguard-pack";
/// How long an upload is kept if no run uses it, in seconds.
const UNUSED_LIFETIME: u64 = 86_400;

/// What the user's repository says about a task.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TaskOrigin {
    /// The commit that the task starts from.
    pub head: String,
    /// A commit with the working tree.
    pub snapshot: String,
    /// The tip of the result's branch, if the task continues an earlier one.
    pub previous: Option<String>,
    /// The id of the repository's first commit.
    pub repository: String,
    pub user_name: String,
    pub user_email: String,
}

/// The run that executes a task.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TaskRun {
    pub number: u64,
    pub name: RunName,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GitTask {
    version: u32,
    pub id: String,
    pub origin: TaskOrigin,
    pub run: Option<TaskRun>,
    pub is_fetched: bool,
}

fn directory(id: &str) -> PathBuf {
    Location::GitTasksDir.path().join(id)
}

impl GitTask {
    /// Stores a new task with the pack that `input` provides.
    pub fn upload(origin: TaskOrigin, input: impl Read) -> Result<Self> {
        prune();
        let task = Self {
            version: VERSION,
            id: format!("git-{:016x}", random::number()?),
            origin,
            run: None,
            is_fetched: false,
        };
        let store = || {
            let limit = usable_space_at(&task.input())?;
            let mut pack = File::create(private_dir(task.input())?.join(PACK))?;
            let size = io::copy(&mut input.take(limit), &mut pack)?;
            ensure!(size < limit, "the node has too little free space");
            task.save()
        };
        store()
            .inspect_err(|_| _ = fs::remove_dir_all(directory(&task.id)))
            .with_context(|| format!("cannot store the repository in {}", Location::GitTasksDir))?;
        Ok(task)
    }

    pub fn load(id: &str) -> Result<Self> {
        let is_id = id
            .bytes()
            .all(|it| it.is_ascii_alphanumeric() || it == b'-');
        ensure!(is_id, "that is not the id of a task");
        let task: Self = read_json(&directory(id).join(RECORD))?
            .with_context(|| format!("this node has no task {id}"))?;
        ensure!(
            task.version <= VERSION,
            "a newer agentguard has recorded {id}; upgrade the package"
        );
        Ok(task)
    }

    /// Returns all readable tasks, in the order of their runs.
    pub fn all() -> Vec<Self> {
        let ids = Location::GitTasksDir.entries();
        let mut tasks: Vec<_> = ids.filter_map(|id| Self::load(&id).ok()).collect();
        tasks.sort_by_key(|task| task.run.as_ref().map(|run| run.number));
        tasks
    }

    pub fn save(&self) -> Result<()> {
        files::replace(directory(&self.id).join(RECORD), &serde_json::to_vec(self)?)
    }

    pub fn input(&self) -> PathBuf {
        directory(&self.id).join("input")
    }

    pub fn result(&self) -> PathBuf {
        directory(&self.id).join("result")
    }

    /// Deletes the input, which is a copy of what the user still has.
    pub fn remove_input(&self) {
        let _ = fs::remove_dir_all(self.input());
    }

    /// Returns whether this is a task of that repository whose run has this name.
    pub fn is_named(&self, repository: &str, name: &str) -> bool {
        self.origin.repository == repository
            && self
                .run
                .as_ref()
                .is_some_and(|run| run.name.to_string() == name)
    }
}

/// Deletes the tasks that have no result, once their run has left the history. Errors are ignored,
/// because the next upload tries again.
fn prune() {
    for id in Location::GitTasksDir.entries() {
        let path = directory(&id);
        let modified = path.metadata().and_then(|metadata| metadata.modified());
        let age = modified.ok().and_then(|time| time.elapsed().ok());
        if age.is_none_or(|age| age.as_secs() < UNUSED_LIFETIME) || path.join("result").exists() {
            continue;
        }
        match GitTask::load(&id).ok().and_then(|task| task.run) {
            Some(run) if store::path(run.number, ".").exists() => {
                _ = fs::remove_dir_all(path.join("input"))
            }
            _ => _ = fs::remove_dir_all(path),
        }
    }
}
