//! Checks that `allow`, `revoke` and `enable` had the requested effect. A refusing finding means
//! that they did not.

pub mod allow;
mod allowed;
mod listening;
mod revoked;
#[cfg(test)]
mod tests;

pub use allowed::{after_allow, blocking_proxmox_rule};
pub use listening::closed_ports;
pub use revoked::Revocation;
