//! Compares agentguard with the Proxmox code that is installed where the tests run.
//!
//! `tests/agreement/run` runs these where it can. See docs/agreement.md.

mod container;
mod container_files;
pub(crate) mod firewall_files;
mod lockout;
mod nftables;
mod perl;
mod written;
