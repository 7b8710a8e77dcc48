//! Every effect on the node, and every question to it. Every wait is bounded.

pub mod counters;
pub mod files;
pub mod frames;
pub mod journal;
pub mod kernel;
pub mod lxc;
pub mod nat;
pub mod netlink;
pub mod nudge;
pub mod packages;
pub mod pct;
pub mod peers;
pub mod pmxcfs;
pub mod probe;
pub mod run;
pub mod sessions;
pub mod snapshots;
pub mod state;
pub mod surroundings;
pub mod switch;
pub mod syslog;
pub mod systemd;
pub mod zfs;
