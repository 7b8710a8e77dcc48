//! The node's Linux system: network, services, packages and login sessions.

pub mod packages;
pub mod service;
pub mod sessions;
pub mod surroundings;
pub mod systemd;
