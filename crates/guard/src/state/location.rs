//! The locations of all stored state.

use std::ffi::OsStr;
use std::fmt;
use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

use agentguard_pve::id::Vmid;
use agentguard_sys::files::{self, private_dir};

use super::json::{read_json, read_json_or_report};

/// The last known settings of the policy, from which a truncation of the policy file is detected.
pub const POLICY_HISTORY_FILE: &str = "/etc/pve/priv/agentguard-policy-history.json";
/// The secrets, including their values.
pub const SECRETS_FILE: &str = "/etc/pve/priv/agentguard-secrets.json";

/// Returns the paths of a sandbox's recipe and of its setup script, which may contain credentials.
pub fn recipe_files(vmid: Vmid) -> [String; 2] {
    ["json", "setup"].map(|extension| format!("/etc/pve/priv/agentguard-recipe-{vmid}.{extension}"))
}

const RUN: &str = "/run/agentguard";
const LIB: &str = "/var/lib/agentguard";
const LOG: &str = "/var/log/agentguard";

/// A file or directory in which agentguard stores the state of this node.
///
/// The names are a stored format: a new release reads what earlier releases wrote under them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Location {
    // Persistent state of this node.
    /// The directory for persistent state. It also holds quarantine flags and unnamed spool files.
    PersistentDir,
    /// The record of a datacenter firewall trial.
    Trial,
    /// The task id of the last rollback after which the container has run.
    SeenRollback(Vmid),
    /// The directory of queued mail.
    MailDir,
    /// The directory of copy records.
    CopiesDir,
    /// The record of a container that agentguard is creating, or of one of its templates.
    CopyRecord(Vmid),
    /// The directory with one subdirectory for each recorded run.
    RunsDir,
    /// The directory with one subdirectory for each task from `git agentguard`.
    GitTasksDir,
    /// The directory of the containers' logs.
    LogDir,
    /// The id of the container to which new log entries for a VMID belong.
    LogOwner(Vmid),
    /// The targets that a container was denied, and the decisions about them.
    DenialLedger(Vmid),

    // Runtime state, which ends with a reboot like the kernel rules that it describes.
    /// The directory for runtime state. It also holds quarantine flags and claims of cluster locks.
    RuntimeDir,
    /// The record of a container's loaded rules.
    Record(Vmid),
    /// The digests of the rules that all containers share.
    SharedRules,
    /// The veths that were set down because their rules could not be restored.
    Unplugged,
    /// The addresses that the rules of a container's NICs have learned.
    NicState(Vmid),
    /// The addresses that were allowed through DNS lookups, as JSON lines.
    Admissions(Vmid),
    /// A container's open inbound connections.
    Sessions(Vmid),
    /// The denials that have already been logged.
    DenialCounts(Vmid),
    /// A container's last DHCP replies, which outlive its stop.
    Leases(Vmid),
    /// The names that a running `verify` looks up.
    Probes(Vmid),
    /// The reasons for the last refused start, for the command that ran `pct start`.
    Refusal(Vmid),
    /// The failed attempts to take a container's scheduled snapshot.
    SnapshotFailure(Vmid),
    /// The state of a container's proxy.
    Proxy(Vmid),
    /// The private key of the proxy's CA, which lasts until the container stops.
    ProxyKey(Vmid),
    /// The directory of flags for containers that must stay frozen.
    FrozenDir,
    /// The SSH public keys that `create` passes to `pct`.
    AuthorizedKeys(Vmid),
    /// The directory in which SSH host keys for a copy are generated.
    HostKeysDir(Vmid),
    /// The mount point for a snapshot, in the volume helper's mount namespace.
    ViewDir,
    /// The empty root directory of sandboxed processes.
    EmptyDir,
    /// A private lock file for iptables, so that reading its rules never waits for Proxmox.
    XtablesLock,
    /// The directory of the interlock's pinned BPF programs and links. `debian/postrm` and
    /// `hooks/start-host` also remove pins from it.
    BpfPinsDir,
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::PersistentDir => f.write_str(LIB),
            Self::Trial => write!(f, "{LIB}/trial.json"),
            Self::SeenRollback(vmid) => write!(f, "{LIB}/{vmid}.rollback"),
            Self::MailDir => write!(f, "{LIB}/mail"),
            Self::CopiesDir => write!(f, "{LIB}/copies"),
            Self::CopyRecord(vmid) => write!(f, "{LIB}/copies/{vmid}.json"),
            Self::RunsDir => write!(f, "{LIB}/runs"),
            Self::GitTasksDir => write!(f, "{LIB}/git-tasks"),
            Self::LogDir => f.write_str(LOG),
            Self::LogOwner(vmid) => write!(f, "{LOG}/{vmid}.owner"),
            Self::DenialLedger(vmid) => write!(f, "{LOG}/{vmid}.pending"),

            Self::RuntimeDir => f.write_str(RUN),
            Self::Record(vmid) => write!(f, "{RUN}/{vmid}.json"),
            Self::SharedRules => write!(f, "{RUN}/shared"),
            Self::Unplugged => write!(f, "{RUN}/unplugged"),
            Self::NicState(vmid) => write!(f, "{RUN}/{vmid}.lessons"),
            Self::Admissions(vmid) => write!(f, "{RUN}/{vmid}.admissions"),
            Self::Sessions(vmid) => write!(f, "{RUN}/{vmid}.sessions"),
            Self::DenialCounts(vmid) => write!(f, "{RUN}/{vmid}.tally"),
            Self::Leases(vmid) => write!(f, "{RUN}/{vmid}.leases"),
            Self::Probes(vmid) => write!(f, "{RUN}/{vmid}.verifying"),
            Self::Refusal(vmid) => write!(f, "{RUN}/{vmid}.refusal"),
            Self::SnapshotFailure(vmid) => write!(f, "{RUN}/{vmid}.snapshot-failure"),
            Self::Proxy(vmid) => write!(f, "{RUN}/{vmid}.proxy"),
            Self::ProxyKey(vmid) => write!(f, "{RUN}/{vmid}.proxy-key"),
            Self::FrozenDir => write!(f, "{RUN}/frozen"),
            Self::AuthorizedKeys(vmid) => write!(f, "{RUN}/{vmid}.keys"),
            Self::HostKeysDir(vmid) => write!(f, "{RUN}/keys-{vmid}"),
            Self::ViewDir => write!(f, "{RUN}/view"),
            Self::EmptyDir => write!(f, "{RUN}/empty"),
            Self::XtablesLock => write!(f, "{RUN}/xtables.lock"),
            Self::BpfPinsDir => f.write_str("/sys/fs/bpf/agentguard"),
        }
    }
}

impl Location {
    pub fn path(self) -> PathBuf {
        self.to_string().into()
    }

    pub fn exists(self) -> bool {
        self.path().exists()
    }

    /// Creates this directory with mode 0700 if it is missing, and returns its path.
    pub fn create_dir(self) -> Result<PathBuf> {
        private_dir(self.path())
    }

    /// Returns the names in this directory. A missing directory is empty.
    pub fn entries(self) -> impl Iterator<Item = String> {
        let entries = fs::read_dir(self.path()).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok())
    }

    /// Reads this JSON file. Returns `None` only if the file does not exist.
    pub fn read<T: DeserializeOwned>(self) -> Result<Option<T>> {
        read_json(&self.path())
    }

    /// Like [`Self::read`], but logs a damaged file and returns `None` for it.
    pub fn read_or_report<T: DeserializeOwned>(self) -> Option<T> {
        read_json_or_report(&self.path())
    }

    /// Replaces this JSON file atomically. The caller must hold the lock that protects it.
    pub fn write(self, value: &impl Serialize) -> Result<()> {
        files::replace(self.path(), &serde_json::to_vec(value)?)
    }

    /// Removes this file. A missing file is not an error.
    pub fn remove(self) -> Result<()> {
        files::remove(self.path())
    }

    /// Returns the VMID if `name` is the file name of a [`Self::Record`] or [`Self::CopyRecord`].
    pub fn vmid_of_record(name: &OsStr) -> Option<Vmid> {
        name.to_str()?.strip_suffix(".json")?.parse().ok()
    }
}

/// Removes the state that is valid only while a container's current rules are loaded. Errors are
/// ignored, because they must not prevent the rules themselves from being replaced or removed.
pub fn remove_rule_state(vmid: Vmid) {
    for location in [
        Location::NicState(vmid),
        Location::Admissions(vmid),
        Location::Sessions(vmid),
        Location::DenialCounts(vmid),
    ] {
        let _ = fs::remove_file(location.path());
    }
}
