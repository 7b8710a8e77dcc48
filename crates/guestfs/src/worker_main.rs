//! `agentguard internal files`: the entry point of the worker process.
//!
//! Standard input is a socket that carries the job's data. The result is written to standard error.

use std::fs::File;
use std::io::{BufWriter, Read, Write};
use std::os::fd::AsFd;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::Serialize;
use serde_json::{Value, json};

use agentguard_sys::dir::{Dir, read_up_to};
use agentguard_sys::fs::Owner;
use agentguard_sys::sandbox;

use crate::job::{AGENT, NewIdentity, NewOwner, WorkerJob, WorkerRequest};
use crate::ssh_server::SshServer;
use crate::unpack::{self, FileOwnership};
use crate::worker_error::WorkerError;
use crate::{briefing, compare, extract, identity, listing, logins, pack, patch, traces, trust};

/// An entry of the guest's `/etc/passwd`.
struct Account {
    owner: Owner,
    home: PathBuf,
}

/// Looks up a user by name or uid. The default is [`AGENT`] if the guest has that user, and root
/// otherwise.
fn account(root: &Dir, user: Option<&str>) -> Result<Account> {
    let passwd = root
        .file_beneath("/etc/passwd")
        .and_then(|file| read_up_to(file, 16 << 20))
        .unwrap_or_default();
    let name = user.unwrap_or(AGENT);
    let parse = |line: &str| match line.split(':').collect::<Vec<_>>()[..] {
        [login, _, user, group, _, home, ..] if login == name || user == name => Some(Account {
            owner: Owner {
                uid: user.parse().ok()?,
                gid: group.parse().ok()?,
            },
            home: home.into(),
        }),
        _ => None,
    };
    let fallback = user.is_none().then(|| Account {
        owner: Owner::ROOT,
        home: "/root".into(),
    });
    let found = String::from_utf8_lossy(&passwd)
        .lines()
        .find_map(parse)
        .or(fallback);
    found.with_context(|| format!("the container has no user `{name}`; name one with --user"))
}

fn owner(root: &Dir, wanted: &NewOwner) -> Result<FileOwnership> {
    let NewOwner::User(user) = wanted else {
        return Ok(FileOwnership::Preserve);
    };
    Ok(FileOwnership::Guest(account(root, user.as_deref())?.owner))
}

fn write_line(output: &mut impl Write, value: &impl Serialize) -> Result<()> {
    serde_json::to_writer(&mut *output, value)?;
    Ok(writeln!(output)?)
}

fn work(request: &str) -> Result<Value> {
    let WorkerRequest { root, job } = serde_json::from_str(request)?;
    let mut socket = File::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let root = Dir::open(root).context("cannot open the container's files")?;
    let older = match &job {
        WorkerJob::Compare(older, _) | WorkerJob::Patch(older, _) => {
            Dir::open(older).context("cannot open the snapshot")?
        }
        _ => root.dir_beneath("/")?,
    };
    sandbox::enter_as_mapped_root(&root, || {
        socket.write_all(b".")?;
        socket.read_exact(&mut [0])
    })?;
    Ok(match job {
        WorkerJob::Pack(job) => json!(pack::pack(&job, socket)?),
        WorkerJob::Unpack(job, wanted) => {
            json!(unpack::unpack(&job, owner(&root, &wanted)?, socket)?)
        }
        WorkerJob::Compare(_, job) => {
            let mut output = BufWriter::new(socket);
            let rest = compare::compare(&job, [&older, &root], |change| {
                write_line(&mut output, &change)
            })?;
            output.flush()?;
            json!(rest)
        }
        WorkerJob::Patch(_, job) => {
            json!(patch::write([&older, &root], &job, BufWriter::new(socket))?)
        }
        WorkerJob::Extract(job, user) => {
            json!(extract::extract(
                &job,
                account(&root, user.as_deref())?.owner,
                socket
            )?)
        }
        WorkerJob::List(job) => {
            let mut output = BufWriter::new(socket);
            listing::list(&job, &mut |path, stamp| {
                write_line(&mut output, &(path, stamp))
            })?;
            json!(output.flush()?)
        }
        WorkerJob::Commits(repositories, since) => {
            json!(
                repositories
                    .iter()
                    .flat_map(|path| traces::commits(&root, path, since))
                    .collect::<Vec<_>>()
            )
        }
        WorkerJob::Transcripts(directories, user) => {
            let home = account(&root, user.as_deref())?.home;
            json!(traces::transcripts(&home, directories))
        }
        WorkerJob::WriteBriefing(if_missing) => {
            json!(briefing::file::write(
                &std::io::read_to_string(socket)?,
                if_missing
            )?)
        }
        WorkerJob::InstallTrust(job) => json!(trust::install(&job)?),
        WorkerJob::CheckTrust(certificate) => json!(trust::check(&certificate)?),
        WorkerJob::InspectSshServer => {
            json!(SshServer::read(&root, account(&root, Some(AGENT)).is_ok()))
        }
        WorkerJob::ResetIdentity => {
            let new: NewIdentity = serde_json::from_reader(std::io::BufReader::new(socket))?;
            identity::reset_identity(&new)?;
            json!(logins::remove(&root, &new.logins)?)
        }
    })
}

/// Runs the job in the JSON `request`, and writes its result to standard error.
pub fn run(request: &str) -> Result<()> {
    let result = work(request).map_err(|error| WorkerError::new(&error));
    Ok(std::io::stderr().write_all(&serde_json::to_vec(&result)?)?)
}
