//! Tests the Proxmox firewall model with both back ends.

mod edits;
mod guests;
pub mod node;
mod properties;
mod reach;
