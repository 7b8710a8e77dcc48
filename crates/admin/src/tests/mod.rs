//! Tests that span several modules.

pub mod first_release;
mod guard;
mod quarantine;
mod rollback;
mod snapshots;
