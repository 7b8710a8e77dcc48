//! Tests that span several modules.

mod access;
pub mod first_release;
mod guard;
mod quarantine;
mod rollback;
mod set;
mod snapshots;
