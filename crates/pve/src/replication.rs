//! Parses `/etc/pve/replication.cfg`, and identifies the snapshots of its jobs.

use crate::container::ConfigSection;
use crate::id::Vmid;
use crate::property::properties;
use crate::sections;
use crate::value::boolean;

/// A storage replication job.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReplicationJob {
    /// The job ID, such as `101-0`.
    pub id: String,
    pub is_disabled: bool,
}

impl ReplicationJob {
    /// Returns whether this job created the snapshot.
    pub fn owns(&self, snapshot: &str) -> bool {
        snapshot.starts_with(&format!("__replicate_{}_", self.id))
    }
}

/// Returns the container's replication jobs.
pub fn jobs(vmid: Vmid, config: &str) -> Vec<ReplicationJob> {
    let job = |section: sections::TypedSection| {
        let number: u32 = section.id.strip_prefix(&format!("{vmid}-"))?.parse().ok()?;
        let is_disabled = section
            .options
            .get("disable")
            .is_some_and(|flag| boolean(flag) == Some(true));
        Some(ReplicationJob {
            id: format!("{vmid}-{number}"),
            is_disabled,
        })
    };
    sections::parse(config)
        .into_iter()
        .filter_map(job)
        .collect()
}

/// Returns a copy of the section without the volumes that have `replicate=0`.
pub fn replicated(section: &ConfigSection) -> ConfigSection {
    let mut kept = section.clone();
    for entry in section.mounts() {
        let options = properties(&entry.value, Some("volume")).unwrap_or_default();
        if options
            .get("replicate")
            .is_some_and(|flag| boolean(flag) == Some(false))
        {
            kept.set(&entry.key, None);
        }
    }
    kept
}
