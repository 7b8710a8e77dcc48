//! Facts and policy in, findings and a plan out. Pure.

pub mod approve;
pub mod assess;
pub mod denials;
pub mod diagnose;
mod doubts;
pub mod explain;
pub mod facts;
pub mod forwarders;
pub mod forwarding;
pub mod guest_firewall;
pub mod health;
pub mod identity;
pub mod isolation;
mod local;
pub mod lockout;
pub mod network;
pub mod openings;
pub mod process;
pub mod remedies;
mod resolvers;
pub mod rollback;
pub mod room;
pub mod situation;
pub mod snapshots;
mod stray_lines;
pub mod switch_on;
