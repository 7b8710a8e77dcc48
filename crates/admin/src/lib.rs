//! The implementations of the commands, one module each, and their shared helpers.

pub mod access;
pub mod change;
pub mod check;
pub mod datacenter;
pub mod disable;
pub mod doctor;
pub mod domains;
pub mod enable;
pub mod explain;
mod guest_network;
mod host_firewall;
pub mod hostname;
pub mod labels;
pub mod log;
pub mod migration;
pub mod platform;
pub mod policy_overview;
pub mod quarantine;
pub mod rollback;
pub mod secret;
pub mod set;
pub mod snapshot_interval;
pub mod snapshots;
pub mod status;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
#[cfg(test)]
mod tests;
pub mod verify;
