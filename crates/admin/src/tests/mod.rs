//! Tests that span several modules.

mod access;
pub(crate) mod first_release;
mod guard;
mod quarantine;
mod rollback;
mod set;
mod snapshots;
