//! The commands that create, copy and run sandboxes: `create`, `rebuild`, `exec`, `cp`, `diff`,
//! `clone`, `run`, `ssh-config` and `destroy`.

pub mod agents;
pub mod copies;
pub mod cp;
pub mod create;
pub mod destroy;
pub mod diff;
pub mod exec;
pub mod hostname;
mod new_vmid;
pub mod pending;
mod platform;
pub mod policy;
pub mod reap;
pub mod rebuild;
pub mod run;
pub mod ssh;
#[cfg(test)]
mod tests;
