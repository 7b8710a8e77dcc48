//! Tests the Proxmox firewall model with both back ends.

mod edits;
mod guests;
mod reach;
