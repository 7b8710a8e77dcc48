//! Copies a file or a tree between the node and a guest, or between two guests' trees.

use std::ffi::OsString;
use std::io;
use std::path::Path;

use anyhow::{Result, bail};
use rustix::fs::statvfs;

use super::job::{Job, NewOwner};
use super::limits::{Limits, Tally};
use super::pack::{Pack, pack};
use super::unpack::{Owner, Unpack, unpack};
use super::worker::{Tree, Worker};

/// A path in a guest's tree, or with None on the node.
pub struct Place<'a> {
    pub tree: Option<&'a Tree>,
    pub path: &'a Path,
}

pub struct Transfer<'a> {
    pub from: Place<'a>,
    pub to: Place<'a>,
    /// If `to` is a directory, the copy goes into it under this name. With None, `to` is the copy.
    pub name: Option<OsString>,
    /// Who owns what comes from the node. None is the guest's usual user.
    pub user: Option<&'a str>,
    /// That user also gets the files and directories that the guest has already.
    pub takes_over: bool,
    pub max_bytes: u64,
}

/// What may be written at this path of the node, so that a twentieth of the file system stays free.
fn room_at(path: &Path) -> Result<u64> {
    let path = std::path::absolute(path)?;
    let space = statvfs(path.ancestors().find(|above| above.exists()).unwrap_or(&path))?;
    Ok(space.f_bavail.saturating_sub(space.f_blocks / 20).saturating_mul(space.f_frsize))
}

/// When one side fails, the other only finds the stream closed. So this picks the error that names the cause.
fn both(sent: Result<Tally>, received: Result<Tally>) -> Result<Tally> {
    let is_closed = |error: &anyhow::Error| {
        let text = format!("{error:#}");
        text.contains("Broken pipe") || text.contains("Connection reset")
    };
    match (sent, received) {
        (Err(sender), Err(receiver)) if is_closed(&sender) => Err(receiver),
        (Err(error), _) | (_, Err(error)) => Err(error),
        (Ok(mut sent), Ok(received)) => {
            sent.notes.extend(received.notes);
            sent.more_notes += received.more_notes;
            Ok(sent)
        }
    }
}

pub fn transfer(job: Transfer) -> Result<Tally> {
    let Transfer { from, to, name, user, takes_over, max_bytes } = job;
    let limits = Limits { max_bytes, room: to.tree.is_none().then(|| room_at(to.path)).transpose()? };
    let sending = Pack { path: from.path.into(), limits, disarms_git: to.tree.is_none() };
    let receiving =
        Unpack { path: to.path.into(), name, limits, takes_over: takes_over && to.tree.is_some() };
    match (from.tree, to.tree) {
        (None, Some(tree)) => {
            let receiver =
                Worker::start(tree, Job::Unpack(receiving, NewOwner::User(user.map(String::from))))?;
            both(pack(&sending, &receiver.socket), receiver.finish())
        }
        (Some(tree), None) => {
            let sender = Worker::start(tree, Job::Pack(sending))?;
            let received = unpack(&receiving, Owner::Node, &sender.socket);
            both(sender.finish(), received)
        }
        (Some(source), Some(target)) => {
            let sender = Worker::start(source, Job::Pack(sending))?;
            let receiver = Worker::start(target, Job::Unpack(receiving, NewOwner::Same))?;
            let carried = io::copy(&mut &sender.socket, &mut &receiver.socket);
            let tally = both(sender.finish(), receiver.finish())?;
            carried?;
            Ok(tally)
        }
        (None, None) => bail!("one side must be in a container, as in 101:/srv/app"),
    }
}
