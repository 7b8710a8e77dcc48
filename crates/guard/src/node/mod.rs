//! All reads from and changes to the node. Every wait has a timeout.

pub mod container;
pub mod filter;
pub mod host;
pub(crate) mod kernel;
pub mod log;
pub mod netlink;

pub mod placeholders;
pub mod proxmox;
pub mod proxy;
