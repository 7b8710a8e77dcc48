//! Tests that run commands against a node in memory.

mod clone;
mod copy_platform;
mod destroy;
mod platform;
mod remove;
