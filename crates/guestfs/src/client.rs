//! The caller's interface to all worker jobs other than copying.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;

use agentguard_guard::state::Location;
use agentguard_plan::model::text::display_path;
use agentguard_pve::id::Vmid;
use agentguard_sys::files::private_dir;
use agentguard_sys::run;

use crate::changes::{Commit, ContainerChanges};
use crate::compare::Compare;
use crate::job::{HostKeys, NewIdentity, WorkerJob};
use crate::listing::{InodeListing, ListJob};
use crate::patch::Patch;
use crate::trust::TrustConfig;
use crate::walk::Timestamp;
use crate::worker::{Tree, Worker};

/// An upper bound on the size of any list that a worker sends.
const MAX_LIST: u64 = 256 << 20;

/// Parses the lines of JSON that a worker writes.
fn read_lines<T: DeserializeOwned, C: FromIterator<T>>(worker: &Worker) -> Result<C> {
    let lines = BufReader::new((&worker.socket).take(MAX_LIST)).lines();
    lines
        .map(|line| Ok(serde_json::from_str(&line?)?))
        .collect()
}

/// Returns the differences between two trees.
pub fn changes(old: &Tree, new: &Tree, job: Compare) -> Result<ContainerChanges> {
    let worker = Worker::start(new, WorkerJob::Compare(old.root.clone(), job))?;
    let files = read_lines(&worker);
    let rest: ContainerChanges = worker.finish()?;
    Ok(ContainerChanges {
        files: files?,
        ..rest
    })
}

/// Like [`changes`], but ends the comparison and fails after `limit`.
pub fn changes_within(
    old: &Tree,
    new: &Tree,
    job: Compare,
    limit: Duration,
) -> Result<ContainerChanges> {
    let worker = Worker::start(new, WorkerJob::Compare(old.root.clone(), job))?;
    let mut socket = worker.socket.try_clone()?.take(MAX_LIST);
    // On a timeout, dropping the worker kills it, which also ends the reading thread.
    let lines = run::with_timeout(limit, move || std::io::read_to_string(&mut socket))??;
    let files = lines
        .lines()
        .map(serde_json::from_str)
        .collect::<Result<_, _>>()?;
    Ok(ContainerChanges {
        files,
        ..worker.finish()?
    })
}

/// Lists the entries at and below `path`. With `since`, lists only those changed after that time.
pub fn listing(tree: &Tree, path: &Path, since: Option<Timestamp>) -> Result<InodeListing> {
    let worker = Worker::start(
        tree,
        WorkerJob::List(ListJob {
            path: path.into(),
            since,
        }),
    )?;
    let listing = read_lines(&worker);
    worker
        .finish::<()>()
        .with_context(|| format!("cannot list {}", display_path(path)))?;
    listing
}

/// Returns the commits made in `repositories` since `since`, in seconds since the epoch.
pub fn commits(tree: &Tree, repositories: Vec<String>, since: i64) -> Result<Vec<Commit>> {
    Worker::start(tree, WorkerJob::Commits(repositories, since))?.finish()
}

/// Returns those of `directories` that exist below the user's home, each with its full path.
pub fn transcripts(
    tree: &Tree,
    directories: Vec<String>,
    user: Option<&str>,
) -> Result<Vec<(String, PathBuf)>> {
    let job = WorkerJob::Transcripts(directories.clone(), user.map(String::from));
    let mut found: Vec<(String, PathBuf)> = Worker::start(tree, job)?.finish()?;
    // The names become paths on the node, so the worker must not be able to choose them.
    found.retain(|(name, _)| directories.contains(name));
    Ok(found)
}

/// Writes a patch of less than `limit` bytes. If the patch is incomplete, returns the first path
/// that it omits.
pub fn patch(
    [old, new]: [&Tree; 2],
    path: &Path,
    has_binary_data: bool,
    limit: u64,
    output: &mut dyn Write,
) -> Result<Option<String>> {
    let worker = Worker::start(
        new,
        WorkerJob::Patch(
            old.root.clone(),
            Patch {
                path: path.into(),
                has_binary_data,
            },
        ),
    )?;
    let length = std::io::copy(&mut (&worker.socket).take(limit), output)?;
    ensure!(
        length < limit,
        "the patch is longer than {} MiB; name a smaller part",
        limit >> 20
    );
    worker.finish()
}

/// Removes the host keys that a killed command left behind while generating them.
pub fn remove_host_keys(vmid: Vmid) {
    let _ = fs::remove_dir_all(Location::HostKeysDir(vmid).path());
}

/// Generates SSH host keys for a copy. RSA is skipped, because it would take longer than the rest
/// of the clone.
pub fn new_host_keys(vmid: Vmid) -> Result<HostKeys> {
    remove_host_keys(vmid);
    let directory = private_dir(Location::HostKeysDir(vmid).path())?;
    let generate = || {
        let mut keys = HostKeys::new();
        for kind in ["ed25519", "ecdsa"] {
            let name = format!("ssh_host_{kind}_key");
            let mut command = run::system("ssh-keygen");
            command
                .args(["-q", "-t", kind, "-N", "", "-C", "", "-f"])
                .arg(directory.join(&name));
            run::check_output(&mut command, "", Duration::from_secs(30))?;
            for file in [format!("{name}.pub"), name] {
                keys.insert(file.clone(), fs::read_to_string(directory.join(file))?);
            }
        }
        anyhow::Ok(keys)
    };
    let keys = generate();
    fs::remove_dir_all(&directory)?;
    keys
}

/// Gives a new copy its own machine id and SSH host keys, and removes its source's leases and
/// rotating logins. Returns the paths of those logins.
pub fn reset_identity(tree: &Tree, identity: &NewIdentity) -> Result<Vec<String>> {
    let mut worker = Worker::start(tree, WorkerJob::ResetIdentity)?;
    let sent = worker.socket.write_all(&serde_json::to_vec(identity)?);
    let logins = worker.finish()?;
    sent?;
    Ok(logins)
}

/// Installs or removes the proxy's CA certificate and the secret placeholders in a guest.
pub fn install_trust(tree: &Tree, job: TrustConfig) -> Result<()> {
    Worker::start(tree, WorkerJob::InstallTrust(job))?.finish()
}

/// Describes each of a guest's trust settings that lacks the proxy's CA certificate.
pub fn check_trust(tree: &Tree, certificate: String) -> Result<Vec<String>> {
    Worker::start(tree, WorkerJob::CheckTrust(certificate))?.finish()
}
