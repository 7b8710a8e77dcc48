//! Every effect on the node, and every question to it. Every wait is bounded.

pub mod container;
pub mod filter;
pub mod host;
pub mod kernel;
pub mod log;
pub mod netlink;
pub mod paths;
pub mod placeholders;
pub mod proxmox;
pub mod proxy;
