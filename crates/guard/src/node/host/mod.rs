//! The node as a Linux machine.

pub mod packages;
pub mod service;
pub mod sessions;
pub mod surroundings;
pub mod systemd;
