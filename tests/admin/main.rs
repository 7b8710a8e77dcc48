//! The pure parts of the admin's commands.
#![cfg(test)]

mod editor;
mod health;
mod labels;
mod snapshots;
mod switch_on;

fn vmid() -> agentguard::pve::id::Vmid {
    "101".parse().unwrap()
}
