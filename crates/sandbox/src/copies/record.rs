//! What proves that agentguard made a container, and so may destroy it.
//!
//! The proof has two halves: a record that only the node's root can write, and its token in the container's Notes.

use serde::{Deserialize, Serialize};

use agentguard_plan::model::container_id::ContainerId;
use agentguard_pve::container::Section;
use agentguard_pve::id::Vmid;

/// A record of version 1 does not say whether its container holds any work, so only its templates are ever removed.
pub const VERSION: u32 = 2;
const TOKEN_PREFIX: &str = "agentguard copy ";

pub fn token_line(token: &str) -> String {
    format!("{TOKEN_PREFIX}{token}")
}

pub fn has_token(config: &Section, token: &str) -> bool {
    String::from_utf8_lossy(&config.notes)
        .lines()
        .any(|line| line.trim() == token_line(token))
}

/// Returns whether the Notes mark the container as any copy. This is a hint, and no proof.
pub fn is_copy(config: &Section) -> bool {
    String::from_utf8_lossy(&config.notes)
        .lines()
        .any(|line| line.starts_with(TOKEN_PREFIX))
}

/// One state of a container's base snapshot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Base {
    pub id: Option<ContainerId>,
    pub taken_at: Option<i64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CopyRecord {
    pub version: u32,
    pub vmid: Vmid,
    /// What `pct clone` read, and so locked.
    pub source: Vmid,
    pub token: String,
    /// Known before the copy gets a section in the policy.
    pub id: Option<ContainerId>,
    /// For a finished template, the base that it holds. Any other record exists only while its container is being made.
    pub template_of: Option<Base>,
    /// The position of its MAC addresses in the node's series, which no other copy may take.
    #[serde(default)]
    pub slot: Option<u32>,
    /// Whether `create` has opened the container's policy for an installation.
    #[serde(default)]
    pub is_installing: bool,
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
        }
    }

    pub fn notes(&self, text: &str) -> String {
        format!("{text}\n\n{}", token_line(&self.token))
    }

    pub fn is_about(&self, config: &Section) -> bool {
        has_token(config, &self.token)
    }

    /// Returns whether the container is to be removed if its maker has ended.
    pub fn is_unfinished(&self) -> bool {
        self.version == VERSION && self.template_of.is_none()
    }
}
