//! The Proxmox firewall: what its files mean to each back end, and what they let through.
//!
//! `iptables` and `nftables` each parse a file into the same `file::File`. `resolve` turns its names
//! into addresses, `node` and `guest` line the rules up with the built-in ones, and `walk` tries them.

mod addresses;
pub mod edit;
mod file;
mod guest;
mod host_chain;
mod inputs;
mod iptables;
mod macros;
mod names;
mod nftables;
mod node;
mod resolve;
mod rule;
mod sets;
mod switches;
mod walk;

pub use addresses::{AddressSet, canonical, spell};
pub use file::{Backend, Skipped};
pub use guest::{GuestFirewall, GuestOptions};
pub use inputs::{Inputs, InterfaceAddress, Route};
pub use node::{Entry, NodeFirewall, Probe};
pub use rule::{Action, Addresses, Cause, Direction, Ports, Protocol, Rule, Service};
pub use walk::{Reach, State};

pub const CLUSTER_FW: &str = "/etc/pve/firewall/cluster.fw";

#[cfg(test)]
pub mod tests;
