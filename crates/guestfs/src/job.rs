//! The jobs that a worker can run.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use agentguard_pve::id::Mac;

use crate::briefing::IfMissing;
use crate::compare::Compare;
use crate::extract::Extract;
use crate::listing::ListJob;
use crate::pack::Pack;
use crate::patch::Patch;
use crate::trust::TrustConfig;
use crate::unpack::Unpack;

/// The user that `create --agent` creates. If it exists, it runs commands and owns the files that
/// are copied in.
pub const AGENT: &str = "agent";

/// The owner of the files that are unpacked in a guest.
#[derive(Debug, Serialize, Deserialize)]
pub enum NewOwner {
    /// The named user. `None` means [`AGENT`] if the guest has that user, and root otherwise.
    User(Option<String>),
    /// The owners recorded in the stream.
    Preserve,
}

/// A job for a worker.
#[derive(Debug, Serialize, Deserialize)]
pub enum WorkerJob {
    /// Writes a tar stream.
    Pack(Pack),
    /// Reads a tar stream written by `Pack`.
    Unpack(Unpack, NewOwner),
    /// Compares the older tree at this path with the worker's tree, and writes a line of JSON for
    /// each change.
    Compare(PathBuf, Compare),
    /// Like `Compare`, but writes a patch.
    Patch(PathBuf, Patch),
    /// Extracts an arbitrary tar archive as the given user, or the default user.
    Extract(Extract, Option<String>),
    /// Writes a line of JSON for each entry of a tree.
    List(ListJob),
    /// Finds the commits made in these repositories since the given time.
    Commits(Vec<String>, i64),
    /// Finds which of these directories exist in the home of the given user, or the default user.
    Transcripts(Vec<String>, Option<String>),
    /// Writes the briefing, which is read from the socket.
    WriteBriefing(IfMissing),
    /// Gives a copy a new identity, which is read from the socket as a [`NewIdentity`].
    ResetIdentity,
    /// Installs or removes the proxy's CA certificate and the secret placeholders.
    InstallTrust(TrustConfig),
    /// Describes the trust settings that lack this CA certificate.
    CheckTrust(String),
    /// Reads what an SSH client needs to know about the guest.
    InspectSshServer,
}

/// The request passed to a worker as its only argument.
#[derive(Debug, Serialize, Deserialize)]
pub struct WorkerRequest {
    pub root: PathBuf,
    pub job: WorkerJob,
}

/// What must differ between a new copy and its source.
#[derive(Serialize, Deserialize)]
pub struct NewIdentity {
    pub host_keys: HostKeys,
    /// The name and the MAC address of each NIC.
    pub interfaces: Vec<(String, Mac)>,
    /// The files in which agents keep their logins, relative to a home directory.
    pub logins: Vec<String>,
}

/// Files for `/etc/ssh`, by name.
pub type HostKeys = std::collections::BTreeMap<String, String>;
