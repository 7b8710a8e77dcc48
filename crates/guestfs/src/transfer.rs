//! Copies a file or a tree between the node and a guest, or between two guests' trees.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use rustix::fs::statvfs;

use crate::extract::Extract;
use crate::job::{Job, NewOwner};
use crate::limits::{Limits, Tally};
use crate::originals::Originals;
use crate::pack::{Pack, pack};
use crate::unpack::{Unpack, unpack_on_node};
use crate::walk::Moment;
use crate::worker::{Tree, Worker};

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
    /// What may come back to the node unchanged.
    pub originals: &'a Originals,
}

/// What may be written at this path of the node, so that a twentieth of the file system stays free.
pub fn room_at(path: &Path) -> Result<u64> {
    let path = std::path::absolute(path)?;
    let space = statvfs(
        path.ancestors()
            .find(|above| above.exists())
            .unwrap_or(&path),
    )?;
    Ok(space
        .f_bavail
        .saturating_sub(space.f_blocks / 20)
        .saturating_mul(space.f_frsize))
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
            Ok(sent)
        }
    }
}

fn receive(tree: &Tree, sending: Pack, receiving: &Unpack, originals: &Originals) -> Result<Tally> {
    let source = PathBuf::from(&sending.path);
    let sender = Worker::start(tree, Job::Pack(sending))?;
    let received = unpack_on_node(receiving, &source, originals, &sender.socket);
    both(sender.finish(), received)
}

/// Copies the files below `from` that have changed since a moment to the new directory `to` on the node.
pub fn fetch_recent(
    tree: &Tree,
    from: &Path,
    to: &Path,
    since: Moment,
    max_bytes: u64,
) -> Result<Tally> {
    let limits = Limits {
        max_bytes,
        room: Some(room_at(to)?.min(2 * max_bytes)),
    };
    let receiving = Unpack {
        path: to.into(),
        name: None,
        limits,
        takes_over: false,
    };
    receive(
        tree,
        Pack {
            since: Some(since),
            ..Pack::new(from, limits)
        },
        &receiving,
        &Originals::default(),
    )
}

/// Writes a guest's file or tree as a tar archive, whose top entry is called `name`.
pub fn export(
    tree: &Tree,
    path: &Path,
    name: OsString,
    limits: Limits,
    output: &mut dyn Write,
) -> Result<Tally> {
    let sender = Worker::start(
        tree,
        Job::Pack(Pack {
            export_as: Some(name),
            ..Pack::new(path, limits)
        }),
    )?;
    io::copy(&mut &sender.socket, output)?;
    sender.finish()
}

/// Extracts a tar archive into a guest's directory, for `user` or else for the guest's usual user.
pub fn import(
    tree: &Tree,
    path: &Path,
    user: Option<&str>,
    max_bytes: u64,
    mut input: impl Read,
) -> Result<Tally> {
    let job = Extract {
        path: path.into(),
        limits: Limits {
            max_bytes,
            room: None,
        },
    };
    let receiver = Worker::start(tree, Job::Extract(job, user.map(String::from)))?;
    let sent = io::copy(&mut input, &mut &receiver.socket);
    let tally = receiver.finish()?;
    sent.context("cannot pass on the archive")?;
    Ok(tally)
}

pub fn transfer(job: Transfer) -> Result<Tally> {
    let Transfer {
        from,
        to,
        name,
        user,
        takes_over,
        max_bytes,
        originals,
    } = job;
    let limits = Limits {
        max_bytes,
        room: to.tree.is_none().then(|| room_at(to.path)).transpose()?,
    };
    let sending = Pack::new(from.path, limits);
    let receiving = Unpack {
        path: to.path.into(),
        name,
        limits,
        takes_over: takes_over && to.tree.is_some(),
    };
    match (from.tree, to.tree) {
        (None, Some(tree)) => {
            let receiver = Worker::start(
                tree,
                Job::Unpack(receiving, NewOwner::User(user.map(String::from))),
            )?;
            both(pack(&sending, &receiver.socket), receiver.finish())
        }
        (Some(tree), None) => receive(tree, sending, &receiving, originals),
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
