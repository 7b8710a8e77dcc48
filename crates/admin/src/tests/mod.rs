//! Tests that span several modules.

pub mod first_release;
