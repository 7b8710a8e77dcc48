//! Tests that span several modules.

pub mod stored_secrets;
