//! Copies a file or a tree between the node and a guest, or between two guests' trees.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use agentguard_sys::mounts;

use crate::extract::Extract;
use crate::job::{NewOwner, WorkerJob};
use crate::limits::{TransferLimits, TransferStats};
use crate::originals::Originals;
use crate::pack::{Pack, pack};
use crate::unpack::{Unpack, unpack_on_node};
use crate::walk::Timestamp;
use crate::worker::{Tree, Worker};
use crate::worker_error::FailureKind;

/// The source or destination of a transfer: a path in a guest's tree, or on the node if `tree` is
/// `None`.
pub struct TransferEndpoint<'a> {
    pub tree: Option<&'a Tree>,
    pub path: &'a Path,
}

/// The parameters of a transfer.
pub struct Transfer<'a> {
    pub from: TransferEndpoint<'a>,
    pub to: TransferEndpoint<'a>,
    /// The name to create inside `to` if that is a directory. If `None`, `to` is the destination
    /// itself.
    pub name: Option<OsString>,
    /// The owner of files copied from the node. `None` means the guest's default user.
    pub user: Option<&'a str>,
    /// Whether that user also becomes the owner of files and directories that already exist in the
    /// guest.
    pub take_ownership: bool,
    pub max_bytes: u64,
    /// The originals that may be copied back to the node if unchanged.
    pub originals: &'a Originals,
}

/// Returns the number of bytes that can be written at `path` on the node while keeping 5% of the
/// file system free.
pub fn usable_space_at(path: &Path) -> Result<u64> {
    let path = std::path::absolute(path)?;
    let space = mounts::disk_space(
        path.ancestors()
            .find(|above| above.exists())
            .unwrap_or(&path),
    )?;
    Ok(space.available.saturating_sub(space.total / 20))
}

/// Combines the results of the sender and the receiver. When one side fails, the other only sees a
/// closed stream, so this picks the error that names the cause.
fn combine_results(
    sent: Result<TransferStats>,
    received: Result<TransferStats>,
) -> Result<TransferStats> {
    match (sent, received) {
        (Err(sender), Err(receiver)) if FailureKind::of(&sender) == FailureKind::StreamClosed => {
            Err(receiver)
        }
        (Err(error), _) | (_, Err(error)) => Err(error),
        (Ok(mut sent), Ok(received)) => {
            sent.notes.extend(received.notes);
            Ok(sent)
        }
    }
}

fn receive(
    tree: &Tree,
    sending: Pack,
    receiving: &Unpack,
    originals: &Originals,
) -> Result<TransferStats> {
    let source = PathBuf::from(&sending.path);
    let sender = Worker::start(tree, WorkerJob::Pack(sending))?;
    let received = unpack_on_node(receiving, &source, originals, &sender.socket);
    combine_results(sender.finish(), received)
}

/// Copies the files below `from` that have changed since `since` to the new directory `to` on the
/// node.
pub fn fetch_recent(
    tree: &Tree,
    from: &Path,
    to: &Path,
    since: Timestamp,
    max_bytes: u64,
) -> Result<TransferStats> {
    let limits = TransferLimits {
        max_bytes,
        free_space: Some(usable_space_at(to)?.min(2 * max_bytes)),
    };
    let receiving = Unpack {
        path: to.into(),
        name: None,
        limits,
        take_ownership: false,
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
    limits: TransferLimits,
    output: &mut dyn Write,
) -> Result<TransferStats> {
    let sender = Worker::start(
        tree,
        WorkerJob::Pack(Pack {
            export_as: Some(name),
            ..Pack::new(path, limits)
        }),
    )?;
    io::copy(&mut &sender.socket, output)?;
    sender.finish()
}

/// Extracts a tar archive into a guest's directory, owned by `user` or the guest's default user.
pub fn import(
    tree: &Tree,
    path: &Path,
    user: Option<&str>,
    max_bytes: u64,
    mut input: impl Read,
) -> Result<TransferStats> {
    let job = Extract {
        path: path.into(),
        limits: TransferLimits {
            max_bytes,
            free_space: None,
        },
    };
    let receiver = Worker::start(tree, WorkerJob::Extract(job, user.map(String::from)))?;
    let sent = io::copy(&mut input, &mut &receiver.socket);
    let stats = receiver.finish()?;
    sent.context("cannot pass on the archive")?;
    Ok(stats)
}

/// Copies a file or a tree. At least one side must be in a guest.
pub fn transfer(job: Transfer) -> Result<TransferStats> {
    let Transfer {
        from,
        to,
        name,
        user,
        take_ownership,
        max_bytes,
        originals,
    } = job;
    let limits = TransferLimits {
        max_bytes,
        free_space: to
            .tree
            .is_none()
            .then(|| usable_space_at(to.path))
            .transpose()?,
    };
    let sending = Pack::new(from.path, limits);
    let receiving = Unpack {
        path: to.path.into(),
        name,
        limits,
        take_ownership: take_ownership && to.tree.is_some(),
    };
    match (from.tree, to.tree) {
        (None, Some(tree)) => {
            let receiver = Worker::start(
                tree,
                WorkerJob::Unpack(receiving, NewOwner::User(user.map(String::from))),
            )?;
            combine_results(pack(&sending, &receiver.socket), receiver.finish())
        }
        (Some(tree), None) => receive(tree, sending, &receiving, originals),
        (Some(source), Some(target)) => {
            let sender = Worker::start(source, WorkerJob::Pack(sending))?;
            let receiver = Worker::start(target, WorkerJob::Unpack(receiving, NewOwner::Preserve))?;
            let copied = io::copy(&mut &sender.socket, &mut &receiver.socket);
            let stats = combine_results(sender.finish(), receiver.finish())?;
            copied?;
            Ok(stats)
        }
        (None, None) => bail!("one side must be in a container, as in 101:/srv/app"),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;
    use crate::worker_error::WorkerError;

    const LIMITS: TransferLimits = TransferLimits {
        max_bytes: 1 << 30,
        free_space: None,
    };

    /// Passes an error through the worker's reply format.
    fn from_worker(error: &anyhow::Error) -> anyhow::Error {
        let reply = serde_json::to_string(&WorkerError::new(error)).unwrap();
        serde_json::from_str::<WorkerError>(&reply).unwrap().into()
    }

    fn reported_with_failed_receiver(sender: anyhow::Error) -> String {
        let receiver = anyhow::anyhow!("the disk is full");
        format!(
            "{:#}",
            combine_results(Err(sender), Err(receiver)).unwrap_err()
        )
    }

    #[test]
    fn the_receivers_error_is_reported_if_it_closed_the_stream() {
        // The small file fails when the buffer is flushed, and the large one while it is read.
        for size in [1, 1 << 20] {
            let file = tempfile::NamedTempFile::new().unwrap();
            file.as_file().set_len(size).unwrap();
            let (socket, peer) = UnixStream::pair().unwrap();
            peer.shutdown(std::net::Shutdown::Both).unwrap();
            let error = pack(&Pack::new(file.path(), LIMITS), socket).unwrap_err();
            for error in [from_worker(&error), error] {
                assert_eq!(reported_with_failed_receiver(error), "the disk is full");
            }
        }
        let reset = io::Error::from(io::ErrorKind::ConnectionReset).into();
        assert_eq!(
            reported_with_failed_receiver(from_worker(&reset)),
            "the disk is full"
        );
    }

    #[test]
    fn a_file_name_does_not_decide_which_error_is_reported() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("Broken pipe");
        let error = pack(&Pack::new(&path, LIMITS), io::sink()).unwrap_err();
        let expected = format!(
            "cannot read {}: No such file or directory (os error 2)",
            path.display()
        );
        for error in [from_worker(&error), error] {
            assert_eq!(reported_with_failed_receiver(error), expected);
        }
    }
}
