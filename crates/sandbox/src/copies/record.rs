//! The proof that agentguard created a container, and may therefore destroy it.
//!
//! The proof has two parts: a record that only root on the node can write, and that record's token
//! in the container's Notes.

use serde::{Deserialize, Serialize};

use agentguard_plan::model::container_id::ContainerId;
use agentguard_pve::container::ConfigSection;
use agentguard_pve::id::Vmid;

/// The record format version. A version 1 record does not say whether its container holds any work,
/// so of those containers only templates are ever removed.
pub const VERSION: u32 = 2;
const TOKEN_PREFIX: &str = "agentguard copy ";

pub fn token_line(token: &str) -> String {
    format!("{TOKEN_PREFIX}{token}")
}

pub fn has_token(config: &ConfigSection, token: &str) -> bool {
    String::from_utf8_lossy(&config.notes)
        .lines()
        .any(|line| line.trim() == token_line(token))
}

/// Returns whether the Notes contain any copy token. This is only a hint, not proof of ownership.
pub fn is_copy(config: &ConfigSection) -> bool {
    String::from_utf8_lossy(&config.notes)
        .lines()
        .any(|line| line.starts_with(TOKEN_PREFIX))
}

/// Identifies one version of a container's base snapshot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BaseVersion {
    pub id: Option<ContainerId>,
    pub taken_at: Option<i64>,
}

/// The node's record of a container that agentguard is creating, or of a template that it has
/// created.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CopyRecord {
    pub version: u32,
    pub vmid: Vmid,
    /// The container that `pct clone` read from, and therefore locked.
    pub source: Vmid,
    pub token: String,
    /// The copy's id, which is recorded before the copy gets a section in the policy.
    pub id: Option<ContainerId>,
    /// For a finished template, the base snapshot that it was created from. All other records exist
    /// only while their container is being created.
    pub template_of: Option<BaseVersion>,
    /// The index of the copy's MAC addresses in the node's sequence. No other copy may use the same
    /// index.
    #[serde(default)]
    pub slot: Option<u32>,
    /// Whether `create` has relaxed the container's policy for an installation.
    #[serde(default)]
    pub is_installing: bool,
    /// The paths of the source's logins that were removed from the copy.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub removed_logins: Vec<String>,
}

impl CopyRecord {
    pub fn new(vmid: Vmid, source: Vmid, random: u64) -> Self {
        let token = format!("{random:016x}");
        Self {
            version: VERSION,
            vmid,
            source,
            token,
            id: None,
            template_of: None,
            slot: None,
            is_installing: false,
            removed_logins: Vec::new(),
        }
    }

    pub fn notes(&self, text: &str) -> String {
        format!("{text}\n\n{}", token_line(&self.token))
    }

    /// Returns whether the Notes in `config` contain this record's token.
    pub fn matches_config(&self, config: &ConfigSection) -> bool {
        has_token(config, &self.token)
    }

    /// Returns whether the container must be removed if the process that was creating it has
    /// exited.
    pub fn is_unfinished(&self) -> bool {
        self.version == VERSION && self.template_of.is_none()
    }
}
