//! Tests that span several modules, and the fixtures that all tests share.

mod advice;
pub mod agreement;
mod damaged_files;
pub mod facts;
mod first_release;
mod layout;
pub mod pasted_keys;
pub mod samples;
mod stored_secrets;
