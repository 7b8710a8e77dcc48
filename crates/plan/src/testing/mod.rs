//! Sample data and test runners that the tests of all crates share.
#![allow(clippy::unwrap_used, reason = "only tests use this module")]

pub mod facts;
pub mod fuzz;
#[cfg(test)]
pub(crate) mod keys;
pub mod samples;
