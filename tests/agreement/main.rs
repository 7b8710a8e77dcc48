//! Compares agentguard with the Proxmox code that is installed where the tests run.
//!
//! `tests/agreement/run` runs these where it can. See docs/agreement.md.
#![cfg(test)]

mod container;
mod container_files;
mod firewall_files;
mod lockout;
mod perl;
mod written;

#[allow(dead_code, reason = "shared with the guard's own tests")]
#[path = "../guard/samples.rs"]
mod samples;
