//! What a worker is asked to do.

use std::ffi::OsString;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::compare::Compare;
use super::pack::Pack;
use super::trust::Trust;
use super::unpack::Unpack;

/// The user that `create --agent` makes. Where it exists, it runs the commands and owns the files copied in.
pub const AGENT: &str = "agent";

#[derive(Debug, Serialize, Deserialize)]
pub enum NewOwner {
    /// None is [`AGENT`] if the guest has that user, and else root.
    User(Option<String>),
    Same,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Job {
    /// Writes a stream.
    Pack(Pack),
    /// Reads one.
    Unpack(Unpack, NewOwner),
    /// Compares an older tree with its own, and writes a line of JSON for each change.
    Compare(PathBuf, Compare),
    /// Likewise, but it writes a patch for this path.
    Patch(PathBuf, OsString),
    /// Gives a copy an identity of its own. It reads the new SSH host keys.
    Freshen,
    Trust(Trust),
}

/// The worker's one argument.
#[derive(Debug, Serialize, Deserialize)]
pub struct Order {
    pub root: PathBuf,
    pub job: Job,
}

/// Files for `/etc/ssh`, by name.
pub type HostKeys = std::collections::BTreeMap<String, String>;
