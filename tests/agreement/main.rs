//! Compares agentguard with the Proxmox code that is installed where the tests run.
//!
//! `cargo test --test agreement -- --ignored --nocapture`, as root. `AGENTGUARD_PERL` may hold a command,
//! split at blanks, to run instead of `perl`.
#![cfg(test)]

mod firewall_files;
mod lockout;
mod perl;
