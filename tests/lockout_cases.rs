//! The Proxmox firewall's files under both back ends, and the lockout check on top of them.
#![cfg(test)]

#[path = "agreement/firewall_files.rs"]
mod firewall_files;

mod lockout {
    mod edits;
    mod findings;
    mod fixtures;
    mod guests;
    mod node;
    mod properties;
    mod reach;
}
