//! The in-memory state of the `run` process. It is needed to deliver a run's results, but not to
//! preserve them.

use std::path::PathBuf;

use agentguard_guestfs::listing::InodeListing;
use agentguard_guestfs::originals::Originals;
use agentguard_sys::signals::Signals;

use super::base_check::BaseCheck;
use super::options::RunOptions;
use crate::copies::make::CopyOrigin;
use crate::exec::attach::{PendingOutput, SharedRecorder};

pub struct RunSession<'a> {
    pub options: &'a RunOptions,
    /// What the copy was made from.
    pub origin: Option<CopyOrigin>,
    /// The paths of the source's logins, which were removed before the command ran.
    pub removed_logins: Vec<String>,
    /// The comparison of the source with its base, until its result has been reported.
    pub base_check: Option<BaseCheck>,
    /// Signals are caught from the moment that the copy exists.
    pub signals: Option<Signals>,
    pub originals: Originals,
    /// The base's own entries at each input path that was merged into an older tree.
    pub in_base: Vec<(PathBuf, InodeListing)>,
    /// The listing before the command, for each input that no snapshot contains.
    pub unsnapshotted: Vec<(PathBuf, InodeListing)>,
    /// When the command started, according to the clock used for file timestamps.
    pub since: (i64, i64),
    pub recorder: SharedRecorder,
    /// Output that a slow reader has not consumed yet.
    pub output: PendingOutput,
}
