//! Computes findings and a plan from the facts and the policy. This module performs no I/O.

pub mod approve;
pub mod assess;
pub mod denials;
pub mod facts;
pub mod fixes;
pub mod free_space;
pub mod guest_firewall;
pub mod ha;
pub mod health;
pub mod identity;
pub mod isolation;
pub(crate) mod lints;
pub mod local;
pub mod lockout;
pub mod network;
pub mod process;
mod resolvers;
pub mod snapshot_interval;
pub mod snapshots;
pub mod stray_lines;
pub(crate) mod truncation;
