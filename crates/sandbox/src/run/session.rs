//! The state that only the `run` process has. It is needed to deliver the work, but not to keep it safe.

use std::path::PathBuf;

use agentguard_guestfs::listing::Listing;
use agentguard_guestfs::originals::Originals;
use agentguard_sys::signals::Signals;

use super::options::RunOptions;
use crate::copies::make::Origin;
use crate::exec::attach::{PendingOutput, SharedRecorder};

pub struct Session<'a> {
    pub options: &'a RunOptions,
    /// What the copy was made from.
    pub origin: Option<Origin>,
    /// Signals are caught from the moment that the copy exists.
    pub signals: Option<Signals>,
    pub originals: Originals,
    /// The base's own entries at each input path that was merged into an older tree.
    pub in_base: Vec<(PathBuf, Listing)>,
    /// The state before the command, for each input that no snapshot holds.
    pub unsnapshotted: Vec<(PathBuf, Listing)>,
    /// When the command started, on the clock that stamps files.
    pub since: (i64, i64),
    pub recorder: SharedRecorder,
    /// The output that a slow reader has not taken yet.
    pub output: PendingOutput,
}
