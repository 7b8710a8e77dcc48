//! Netlink clients for routes, links and agentguard's nftables tables.

pub mod dns_redirect;
mod local_address;
pub mod nat;
pub mod nftables;
pub mod redirect;
pub mod route;
pub mod set_key;
pub mod shutter;
