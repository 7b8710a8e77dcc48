//! The `datacenter allow` command.

use anyhow::Result;
use ipnetwork::IpNetwork;

use agentguard_guard::node::proxmox::pmxcfs;
use agentguard_pve::firewall::{CLUSTER_FW, NodeFirewall, edit};

/// The name of the Proxmox lock for `cluster.fw`.
pub const CLUSTER_FW_LOCK: &str = "firewall-cluster";

/// Adds the address to the `management` set. Returns whether that changed the file.
pub fn allow(firewall: &NodeFirewall, address: IpNetwork) -> Result<bool> {
    pmxcfs::edit(CLUSTER_FW, CLUSTER_FW_LOCK, |old| {
        let new = edit::add_management(old.unwrap_or_default(), address, firewall.local_network())?;
        Ok(new.or(old.map(Vec::from)))
    })
}
