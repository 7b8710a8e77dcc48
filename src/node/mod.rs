//! Every effect on the node, and every question to it. Every wait is bounded.

pub mod counters;
pub mod files;
pub mod frames;
pub mod kernel;
pub mod lxc;
pub mod netlink;
pub mod packages;
pub mod pmxcfs;
pub mod probe;
pub mod run;
pub mod sessions;
pub mod snapshots;
pub mod state;
pub mod surroundings;
pub mod syslog;
