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

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;

use agentguard_pve::container::ConfigSection;
use agentguard_pve::property::IdRange;
use agentguard_sys::{files, run};

use crate::job::{WorkerJob, WorkerRequest};
use crate::listing::ListJob;
use crate::worker_error::WorkerError;

/// How long a transfer may make no progress. A guest can mount a file system that never responds.
const STALL_TIMEOUT: Duration = Duration::from_secs(120);
/// The timeout for comparisons, which produce no output while they find no differences.
const COMPARE_TIMEOUT: Duration = Duration::from_secs(3600);
const STANDARD_MAP: IdRange = IdRange {
    inside: 0,
    host: 100_000,
    count: 65_536,
};

/// The root directory of a guest's files, with the guest's uid and gid mappings.
#[derive(Clone)]
pub struct Tree {
    pub root: PathBuf,
    users: Vec<IdRange>,
    groups: Vec<IdRange>,
}

impl Tree {
    pub fn new(root: PathBuf, section: &ConfigSection) -> Result<Self> {
        let ranges = |kind: char| {
            let maps = section
                .entries()
                .filter(|entry| entry.key == "lxc.idmap" && entry.value.starts_with(kind));
            let configured: Vec<_> = maps
                .filter_map(|entry| IdRange::from_idmap(&entry.value))
                .collect();
            if configured.is_empty() {
                vec![STANDARD_MAP]
            } else {
                configured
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
            "the container is privileged, so its files could only be read as the node's root"
        );
        Ok(tree)
    }
}

/// A sandboxed process that runs one job in a guest's tree.
pub struct Worker {
    child: Child,
    /// Carries the job's data.
    pub socket: UnixStream,
    result: Receiver<String>,
    timeout: Duration,
}

impl Worker {
    /// Starts a worker for `job`. The worker is killed when the calling thread exits.
    pub fn start(tree: &Tree, job: WorkerJob) -> Result<Self> {
        let timeout = if matches!(
            job,
            WorkerJob::Compare(..)
                | WorkerJob::Patch(..)
                | WorkerJob::List(ListJob { since: Some(_), .. })
        ) {
            COMPARE_TIMEOUT
        } else {
            STALL_TIMEOUT
        };
        let request = serde_json::to_string(&WorkerRequest {
            root: tree.root.clone(),
            job,
        })?;
        let (socket, child_end) = UnixStream::pair()?;
        socket.set_read_timeout(Some(timeout))?;
        socket.set_write_timeout(Some(timeout))?;
        // Use /proc/self/exe, because an upgrade may have replaced the binary.
        let mut command = run::system("/proc/self/exe");
        command
            .arg0("agentguard")
            .args(["internal", "files", &request])
            .process_group(0);
        command
            .stdin(OwnedFd::from(child_end))
            .stdout(Stdio::null())
            .stderr(Stdio::piped());
        let mut child = command.spawn().context("cannot start a worker")?;
        drop(command);
        let result = run::collect(child.stderr.take())?;
        let mut worker = Self {
            child,
            socket,
            result,
            timeout,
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

    /// Shuts down the data socket, and returns the job's result.
    pub fn finish<T: DeserializeOwned>(self) -> Result<T> {
        let _ = self.socket.shutdown(Shutdown::Both);
        let text = self.result.recv_timeout(self.timeout.min(STALL_TIMEOUT));
        let text = text.context("the container's file system does not answer")?;
        let result: Result<T, WorkerError> =
            serde_json::from_str(&text).context("the worker was killed, or ran out of memory")?;
        Ok(result?)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.child.kill();
        // Limit the wait, because a process blocked on a guest's FUSE server cannot be killed.
        let _ = files::poll(Duration::from_secs(2), || Ok(self.child.try_wait()?));
    }
}
