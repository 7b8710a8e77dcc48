//! `agentguard internal files`: the worker's own side.
//!
//! Its standard input is a socket, which carries the job's data. Its result goes to standard error.

use std::fs::File;
use std::io::{BufWriter, Read, Write};
use std::os::fd::AsFd;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::job::{AGENT, Job, NewOwner, Order};
use super::unpack::Owner;
use super::{compare, fresh, pack, patch, trust, unpack};
use crate::sys::dir::{Dir, read_up_to};
use crate::sys::sandbox;

fn owner(root: &Dir, wanted: &NewOwner) -> Result<Owner> {
    let NewOwner::User(user) = wanted else { return Ok(Owner::Same) };
    let passwd =
        root.file_beneath("/etc/passwd").and_then(|file| read_up_to(file, 16 << 20)).unwrap_or_default();
    let name = user.as_deref().unwrap_or(AGENT);
    let ids = |line: &str| match line.split(':').collect::<Vec<_>>()[..] {
        [own, _, user, group, ..] if own == name || user == name => {
            Some((user.parse().ok()?, group.parse().ok()?))
        }
        _ => None,
    };
    let found = String::from_utf8_lossy(&passwd).lines().find_map(ids).or(user.is_none().then_some((0, 0)));
    let (user, group) =
        found.with_context(|| format!("the container has no user `{name}`; name one with --user"))?;
    Ok(Owner::Guest(user, group))
}

fn work(order: &str) -> Result<Value> {
    let Order { root, job } = serde_json::from_str(order)?;
    let mut socket = File::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let root = Dir::open(root).context("cannot open the container's files")?;
    let older = match &job {
        Job::Compare(older, _) | Job::Patch(older, _) => {
            Dir::open(older).context("cannot open the snapshot")?
        }
        _ => root.dir_beneath("/")?,
    };
    sandbox::enter_as_mapped_root(&root, || {
        socket.write_all(b".")?;
        socket.read_exact(&mut [0])
    })?;
    Ok(match job {
        Job::Pack(job) => json!(pack::pack(&job, socket)?),
        Job::Unpack(job, wanted) => json!(unpack::unpack(&job, owner(&root, &wanted)?, socket)?),
        Job::Compare(_, job) => {
            let mut output = BufWriter::new(socket);
            let rest = compare::compare(&job, [&older, &root], |change| {
                serde_json::to_writer(&mut output, &change)?;
                Ok(writeln!(output)?)
            })?;
            output.flush()?;
            json!(rest)
        }
        Job::Patch(_, path) => json!(patch::write([&older, &root], path.as_ref(), BufWriter::new(socket))?),
        Job::Trust(job) => json!(trust::install(&job)?),
        Job::Freshen => json!(fresh::freshen(&serde_json::from_reader(std::io::BufReader::new(socket))?)?),
    })
}

pub fn run(order: &str) -> Result<()> {
    let result = work(order).map_err(|error| format!("{error:#}"));
    Ok(std::io::stderr().write_all(&serde_json::to_vec(&result)?)?)
}
