//! The in-memory state of the `run` process. It is needed to deliver a run's results, but not to
//! preserve them.

use std::path::PathBuf;

use super::options::RunOptions;
use crate::commands::copies::make::Origin;
use crate::node::container::attach::{PendingOutput, SharedRecorder};
use crate::node::guest_files::listing::Listing;
use crate::node::guest_files::originals::Originals;
use crate::sys::signals::Signals;

pub struct Session<'a> {
    pub options: &'a RunOptions,
    /// What the copy was made from.
    pub origin: Option<Origin>,
    /// Signals are caught from the moment that the copy exists.
    pub signals: Option<Signals>,
    pub originals: Originals,
    /// The base's own entries at each input path that was merged into an older tree.
    pub in_base: Vec<(PathBuf, Listing)>,
    /// The listing before the command, for each input that no snapshot contains.
    pub unsnapshotted: Vec<(PathBuf, Listing)>,
    /// When the command started, according to the clock used for file timestamps.
    pub since: (i64, i64),
    pub recorder: SharedRecorder,
    /// Output that a slow reader has not consumed yet.
    pub output: PendingOutput,
}
