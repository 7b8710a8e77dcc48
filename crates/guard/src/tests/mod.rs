//! Tests that span several modules.

pub(crate) mod stored_secrets;
