//! Parses and edits `agentguard.toml`, and resolves the policy for each container. This module
//! performs no I/O.

mod access_entry;
pub mod arguments;
mod change;
mod domains;
mod edit;
mod flat;
mod follow;
mod history;
pub(crate) mod lints;
mod masked;
mod parse;
pub mod secrets;
mod section_path;
mod setting;
mod settings;
mod snapshot_interval;
mod syntax;
pub mod temporary;
mod values;

pub use access_entry::AccessEntry;
pub use change::KeyChange;
pub use domains::DomainEntry;
pub use edit::Editor;
pub use follow::SectionSettings;
pub use history::{PolicyHistory, TrackedPolicy};
pub use lints::replace_list_command;
pub use masked::MaskedPolicy;
pub use section_path::SectionPath;
pub use setting::Setting;
pub use settings::{EffectivePolicy, MAX_DOMAINS, MAX_ENTRIES, Policy, SnapshotMode, Waiver};
pub use snapshot_interval::SnapshotInterval;
pub use temporary::TemporaryEntry;
pub use values::parse_admin;
