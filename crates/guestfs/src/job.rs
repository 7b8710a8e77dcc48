//! What a worker is asked to do.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use agentguard_pve::id::Mac;

use crate::compare::Compare;
use crate::extract::Extract;
use crate::listing::List;
use crate::pack::Pack;
use crate::patch::Patch;
use crate::trust::Trust;
use crate::unpack::Unpack;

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
    /// Likewise, but it writes a patch.
    Patch(PathBuf, Patch),
    /// Reads any tar archive, for this user or else for the usual one.
    Extract(Extract, Option<String>),
    /// Writes a line of JSON for each entry of a tree.
    List(List),
    /// Finds the commits in these repositories since a time.
    Commits(Vec<String>, i64),
    /// Finds the transcript directories of this user, or else of the usual one.
    Transcripts(Option<String>),
    /// Gives a copy an identity of its own. It reads a [`NewIdentity`].
    Freshen,
    Trust(Trust),
}

/// The worker's one argument.
#[derive(Debug, Serialize, Deserialize)]
pub struct Order {
    pub root: PathBuf,
    pub job: Job,
}

#[derive(Serialize, Deserialize)]
pub struct NewIdentity {
    pub host_keys: HostKeys,
    /// The name and the MAC address of each NIC.
    pub interfaces: Vec<(String, Mac)>,
}

/// Files for `/etc/ssh`, by name.
pub type HostKeys = std::collections::BTreeMap<String, String>;
