//! `agentguard.toml`, and the policy that it gives one container. Pure.

mod change;
mod domains;
mod edit;
mod masked;
mod opening;
mod parse;
mod settings;
pub mod typed;

pub use change::KeyChange;
pub use domains::DomainEntry;
pub use edit::{Editor, Place};
pub use masked::Masked;
pub use opening::Opening;
pub use parse::parse_admin;
pub use settings::{Effective, Policy, Snapshots, Waiver};
