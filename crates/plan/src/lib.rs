//! Turns a policy and the facts about a container into findings, a plan and rendered rules.
//!
//! This crate is pure: it reads no files and runs no programs.

pub mod judge;
pub mod model;
pub mod policy;
pub mod render;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
#[cfg(test)]
mod tests;
