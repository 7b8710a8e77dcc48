//! The persistent state of a run. It is written before each step, so that any process can read it
//! and finish the run.

use std::ffi::OsString;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use agentguard_plan::model::container_id::ContainerId;
use agentguard_plan::model::text::shell_quote;
use agentguard_pve::id::Vmid;

pub const VERSION: u32 = 1;

/// A name for a run. It is never a number, so that it cannot be mistaken for a run number.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunName(String);

impl FromStr for RunName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_valid = text.len() <= 80
            && text.starts_with(|c: char| c.is_ascii_alphanumeric())
            && text
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
            && !text.bytes().all(|byte| byte.is_ascii_digit());
        if !is_valid {
            return Err(
                "a run's name has up to 80 letters, digits, `-`, `_` and `.`, and is not a number"
                    .into(),
            );
        }
        Ok(Self(text.into()))
    }
}

impl fmt::Display for RunName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The current step of a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    /// The copy is being created and started. The command has not started, so the copy holds no
    /// work.
    Preparing,
    /// The command may be running.
    Running,
    /// The command has ended, and its changes have not been listed yet.
    Inspecting,
    /// The outputs are being copied to the node.
    Delivering,
    /// The copy is being destroyed, because it holds nothing that is still needed.
    Removing,
    /// The copy has been handed over to the admin, and is being restarted for `--keep`.
    Restarting,
    /// The run has ended, and its copy still exists.
    Kept,
    Finished,
}

/// Whether an output has been copied to the node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Delivery {
    Pending,
    Delivered,
    Failed,
}

/// The guest and node paths of one `--out` option.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunOutput {
    pub guest: OsString,
    pub node: OsString,
    pub delivery: Delivery,
}

/// The reason why a run's copy was not destroyed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum KeepReason {
    Requested,
    DeliveryFailed,
    Interrupted,
    Quarantined,
    Protected,
    Unmarked,
}

impl fmt::Display for KeepReason {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Requested => "--keep asked for that",
            Self::DeliveryFailed => "its files could not be copied out",
            Self::Interrupted => "the run was interrupted before its files were copied out",
            Self::Quarantined => "it is quarantined",
            Self::Protected => "it is protected",
            Self::Unmarked => "its Notes do not have the line that marks the copy",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Deadline {
    /// Seconds since the epoch.
    pub time: i64,
    /// The same instant in seconds since boot, which is unaffected by clock changes.
    pub uptime: u64,
}

/// The `run` process. The start time distinguishes it from a later process with the same PID.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OwnerProcess {
    pub pid: i32,
    pub started: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunCopy {
    pub id: ContainerId,
    /// The random token in the copy's Notes.
    pub token: String,
}

/// The stored record of a run. Times are in seconds since the epoch.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunRecord {
    pub version: u32,
    pub number: u64,
    pub name: RunName,
    pub source: ContainerId,
    /// The command and its arguments, with credentials redacted.
    pub command: Vec<String>,
    /// The targets of `--allow`.
    pub allow: Vec<String>,
    pub owner: OwnerProcess,
    pub phase: Phase,
    /// The run's copy, or `None` until it is complete. Until then, the service can remove it
    /// through the copy's own record.
    pub copy: Option<RunCopy>,
    pub keep: bool,
    /// The paths of `--copy` in the guest.
    pub inputs: Vec<OsString>,
    pub outputs: Vec<RunOutput>,
    pub created: i64,
    pub started: Option<i64>,
    pub deadline: Option<Deadline>,
    pub ended: Option<i64>,
    /// The command's exit status.
    pub status: Option<u8>,
    pub timed_out: bool,
    /// Whether the `run` process died before it had finished.
    pub interrupted: bool,
    /// Whether `run` itself has failed in any way.
    pub failed: bool,
    pub kept: Option<KeepReason>,
    /// Whether the kept copy was frozen instead of stopped, because it holds work in memory.
    pub stays_frozen: bool,
}

impl RunRecord {
    pub fn vmid(&self) -> Option<Vmid> {
        self.copy.as_ref().map(|copy| copy.id.vmid)
    }

    /// Returns the id of the copy, once the copy is complete.
    pub fn copy_id(&self) -> Option<ContainerId> {
        self.copy.as_ref().map(|copy| copy.id)
    }

    pub fn is_active(&self) -> bool {
        !matches!(self.phase, Phase::Kept | Phase::Finished)
    }

    /// Returns the outputs that exist only in the copy.
    pub fn undelivered(&self) -> impl Iterator<Item = &RunOutput> {
        self.outputs
            .iter()
            .filter(|output| self.started.is_some() && output.delivery != Delivery::Delivered)
    }

    pub fn command_line(&self) -> String {
        self.command
            .iter()
            .map(|word| shell_quote(word))
            .collect::<Vec<_>>()
            .join(" ")
    }

    /// Describes how the command ended, as the predicate of a sentence.
    pub fn describe_outcome(&self) -> String {
        match self.status {
            Some(status) if self.timed_out => {
                format!("ran out of time, and ended with status {status}")
            }
            Some(status) => format!("ended with status {status}"),
            None if self.started.is_some() => "did not finish".into(),
            None => "did not start".into(),
        }
    }

    /// Describes the run in one word, for lists.
    pub fn state(&self) -> &'static str {
        match self.phase {
            Phase::Preparing => "preparing",
            Phase::Running => "running",
            _ if self.is_active() => "finishing",
            _ if self.interrupted => "interrupted",
            _ if self.failed => "failed",
            _ if self.timed_out => "timed-out",
            _ => "finished",
        }
    }
}

impl fmt::Display for RunRecord {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "run {} ({})", self.number, self.name)
    }
}
