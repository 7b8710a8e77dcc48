//! Facts and policy in, findings and a plan out. Pure.

pub mod guest_firewall;
pub mod identity;
pub mod isolation;
pub mod lockout;
pub mod network;
pub mod process;
pub mod snapshots;
