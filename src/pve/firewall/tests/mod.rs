//! The Proxmox firewall's files under both back ends.

mod edits;
mod guests;
pub mod node;
mod properties;
mod reach;
