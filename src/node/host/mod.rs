//! The node as a Linux machine.

pub mod forwarding;
pub mod nat;
pub mod packages;
pub mod service;
pub mod sessions;
pub mod surroundings;
pub mod systemd;
pub mod trial;
