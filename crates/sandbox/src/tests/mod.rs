//! Tests that run commands against a node in memory.

mod destroy;
mod platform;
mod remove;
