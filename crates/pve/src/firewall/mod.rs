//! A model of the Proxmox firewall: how each back end interprets its files, and which traffic they
//! allow.
//!
//! `iptables` and `nftables` each parse a file into the same `file::FirewallFile`. `resolve` turns
//! its names into addresses, `host_chain` and `guest_chain` add Proxmox's built-in rules, and
//! `walk` tests a packet against the result. The rest of agentguard uses `node` and `guest`.

mod addresses;
mod boundaries;
mod context;
pub mod edit;
mod file;
mod guest;
mod guest_chain;
mod host_chain;
mod inputs;
mod iptables;
mod macros;
mod names;
mod nftables;
mod node;
mod node_files;
mod parse;
mod release;
mod resolve;
mod rule;
mod sets;
mod walk;

pub use addresses::format_network;
pub use boundaries::RuleBoundaries;
pub use file::{Backend, CLUSTER_FW, Skipped};
pub use guest::GuestFirewall;
pub use inputs::{Inputs, InterfaceAddress, InterfaceRoute};
pub use node::{NodeFirewall, Probe, RemoteAccess};
pub use rule::{
    Action, Addresses, Cause, FirewallRule, ProbeProtocol, RuleDirection, ServiceMatch,
};
pub use walk::{Reach, ReachState};

#[cfg(any(test, feature = "testing"))]
pub mod testing;
#[cfg(test)]
mod tests;
