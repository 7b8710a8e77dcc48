//! Everything that agentguard stores on a node, and the order in which its locks are taken.
//!
//! [`Location`] names every file and directory, and [`Lock`] names every lock. No other module
//! builds a path to stored state. The types of the contents belong to the features that use them.
//!
//! The cluster's state is in pmxcfs, where every access needs a timeout, so it is read and written
//! through [`crate::node::proxmox`]. It consists of [`POLICY_HISTORY_FILE`], [`SECRETS_FILE`],
//! [`recipe_files`], and the files that findings refer to, whose paths are therefore in the plan
//! crate: the policy, each `VMID.fw`, and each node's published networks.
//!
//! A damaged file is never mistaken for a missing one. [`Location::read`] returns an error, and
//! [`Location::read_or_report`] logs the damage for callers that must continue without the file.

mod json;
mod location;
mod lock;

pub use json::{DamagedFile, read_json, read_json_or_report};
pub use location::{Location, POLICY_HISTORY_FILE, SECRETS_FILE, recipe_files, remove_rule_state};
pub use lock::{Lock, LockGuard};
