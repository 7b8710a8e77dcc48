//! What proves that agentguard made a container, and so may destroy it.
//!
//! The proof has two halves: a record that only the node's root can write, and its token in the container's Notes.

use serde::{Deserialize, Serialize};

use super::container_id::ContainerId;
use crate::pve::container::Section;
use crate::pve::id::Vmid;

pub const VERSION: u32 = 1;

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
    /// For a finished template, the base that it holds. Any other copy lasts only as long as its maker runs.
    pub template_of: Option<Base>,
}

impl CopyRecord {
    pub fn new(vmid: Vmid, source: Vmid, random: u64) -> Self {
        Self { version: VERSION, vmid, source, token: format!("{random:016x}"), id: None, template_of: None }
    }

    fn token_line(&self) -> String {
        format!("agentguard copy {}", self.token)
    }

    pub fn notes(&self, text: &str) -> String {
        format!("{text}\n\n{}", self.token_line())
    }

    pub fn is_about(&self, config: &Section) -> bool {
        String::from_utf8_lossy(&config.notes).lines().any(|line| line.trim() == self.token_line())
    }
}
