//! Starts a worker in a guest's tree, and waits for its result.

use std::fs;
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Stdio};
use std::sync::mpsc::Receiver;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;

use agentguard_pve::container::Section;
use agentguard_pve::property::IdRange;
use agentguard_sys::{files, run};

use crate::job::{Job, Order};
use crate::listing::List;

/// How long a copy may stand still. A guest can mount a file system that never answers.
const STALLED: Duration = Duration::from_secs(120);
/// A comparison is silent for as long as it finds nothing.
const COMPARING: Duration = Duration::from_secs(3600);
const STANDARD_MAP: IdRange = IdRange {
    inside: 0,
    host: 100_000,
    count: 65_536,
};

/// The root of a guest's files, and its users and groups as the node knows them.
#[derive(Clone)]
pub struct Tree {
    pub root: PathBuf,
    users: Vec<IdRange>,
    groups: Vec<IdRange>,
}

impl Tree {
    pub fn new(root: PathBuf, section: &Section) -> Result<Self> {
        let ranges = |kind: char| {
            let maps = section
                .entries()
                .filter(|entry| entry.key == "lxc.idmap" && entry.value.starts_with(kind));
            let own: Vec<_> = maps
                .filter_map(|entry| IdRange::from_idmap(&entry.value))
                .collect();
            if own.is_empty() {
                vec![STANDARD_MAP]
            } else {
                own
            }
        };
        let tree = Self {
            root,
            users: ranges('u'),
            groups: ranges('g'),
        };
        let has_nodes_root = tree
            .users
            .iter()
            .chain(&tree.groups)
            .any(|range| range.host == 0);
        ensure!(
            section.flag("unprivileged") && !has_nodes_root,
            "it is privileged, so its files could only be read as the node's root"
        );
        Ok(tree)
    }
}

pub struct Worker {
    child: Child,
    /// Carries the job's data.
    pub socket: UnixStream,
    result: Receiver<String>,
    patience: Duration,
}

impl Worker {
    /// The worker ends with the calling thread.
    pub fn start(tree: &Tree, job: Job) -> Result<Self> {
        let patience = if matches!(
            job,
            Job::Compare(..) | Job::Patch(..) | Job::List(List { since: Some(_), .. })
        ) {
            COMPARING
        } else {
            STALLED
        };
        let order = serde_json::to_string(&Order {
            root: tree.root.clone(),
            job,
        })?;
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_read_timeout(Some(patience))?;
        socket.set_write_timeout(Some(patience))?;
        // Not by its path, where an upgrade may have put another version.
        let mut command = run::system("/proc/self/exe");
        command
            .arg0("agentguard")
            .args(["internal", "files", &order])
            .process_group(0);
        command
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(Stdio::piped());
        let mut child = command.spawn().context("cannot start a worker")?;
        drop(command);
        let result = run::collect(child.stderr.take())?;
        let mut worker = Self {
            child,
            socket,
            result,
            patience,
        };
        match worker.map_ids(tree) {
            Ok(()) => Ok(worker),
            Err(error) => worker.finish::<()>().and(Err(error)),
        }
    }

    fn map_ids(&mut self, tree: &Tree) -> Result<()> {
        self.socket.read_exact(&mut [0])?;
        for (file, ranges) in [("uid_map", &tree.users), ("gid_map", &tree.groups)] {
            let lines: String = ranges
                .iter()
                .map(|it| format!("{} {} {}\n", it.inside, it.host, it.count))
                .collect();
            fs::write(format!("/proc/{}/{file}", self.child.id()), lines)?;
        }
        Ok(self.socket.write_all(b".")?)
    }

    /// Ends the data in both directions, and returns what the job came to.
    pub fn finish<T: DeserializeOwned>(self) -> Result<T> {
        let _ = self.socket.shutdown(Shutdown::Both);
        let text = self.result.recv_timeout(self.patience.min(STALLED));
        let text = text.context("the container's file system does not answer")?;
        let result: Result<T, String> =
            serde_json::from_str(&text).context("the worker was killed, or ran out of memory")?;
        result.map_err(|error| anyhow!(error))
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.child.kill();
        // Not for ever: a process that waits for a guest's FUSE server cannot be killed.
        let _ = files::poll(Duration::from_secs(2), || Ok(self.child.try_wait()?));
    }
}
