//! The Proxmox firewall's files under both back ends.

mod edits;
mod guests;
mod reach;
