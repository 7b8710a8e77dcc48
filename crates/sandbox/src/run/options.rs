//! The options of the `run` command.

use std::path::PathBuf;
use std::time::Duration;

use agentguard_plan::policy::AccessEntry;
use agentguard_pve::id::Vmid;

use super::git::task::GitTask;
use super::record::RunName;
use crate::copies::address_range::AddressRange;
use crate::exec::attach::GuestCommand;

/// A path on the node, and the corresponding path in the copy.
#[derive(Clone, Debug)]
pub struct Mapping {
    pub node: PathBuf,
    pub guest: PathBuf,
}

pub struct RunOptions {
    pub source: Vmid,
    pub name: Option<RunName>,
    pub command: GuestCommand,
    pub inputs: Vec<Mapping>,
    pub outputs: Vec<Mapping>,
    /// The task from `git agentguard`, if the run executes one.
    pub git_task: Option<GitTask>,
    pub allow: Vec<AccessEntry>,
    pub limit: Option<Duration>,
    pub keep: bool,
    pub addresses: Option<AddressRange>,
    pub max_bytes: u64,
    /// Whether denied names are printed on standard error as they happen. They are recorded in any
    /// case.
    pub prints_denials: bool,
    /// Redacts credentials that appear on the command line from an error message.
    pub redact: fn(&str) -> String,
}
