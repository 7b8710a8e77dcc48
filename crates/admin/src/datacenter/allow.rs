//! The `datacenter allow` command.

use anyhow::Result;
use ipnetwork::IpNetwork;
use serde::Serialize;

use agentguard_guard::admins::AdminAccess;
use agentguard_guard::gather;
use agentguard_guard::node::proxmox::pmxcfs;
use agentguard_plan::judge::lockout::AdminReport;
use agentguard_plan::model::finding::Finding;
use agentguard_pve::firewall::{CLUSTER_FW, NodeFirewall, edit};
use agentguard_sys::files;

use super::check::judge;

/// The name of the Proxmox lock for `cluster.fw`.
pub const CLUSTER_FW_LOCK: &str = "firewall-cluster";

/// Adds the address to the `management` set. Returns whether that changed the file.
fn add_to_management(firewall: &NodeFirewall, address: IpNetwork) -> Result<bool> {
    pmxcfs::edit(CLUSTER_FW, CLUSTER_FW_LOCK, |old| {
        let new = edit::add_management(old.unwrap_or_default(), address, firewall.local_network())?;
        Ok(new.or(old.map(Vec::from)))
    })
}

/// The result of `datacenter allow`.
#[derive(Serialize)]
pub struct DatacenterAllowed {
    pub changed: bool,
    pub dry_run: bool,
    pub admins: Vec<AdminReport>,
    pub findings: Vec<Finding>,
}

/// Adds the address to the `management` set, and checks that it can then reach the node.
pub fn allow(address: IpNetwork, dry_run: bool) -> Result<DatacenterAllowed> {
    let node = &gather::node()?;
    let firewall = gather::firewall(node)?;
    let changed = if dry_run {
        let cluster_fw = files::read(CLUSTER_FW)?.unwrap_or_default();
        edit::add_management(&cluster_fw, address, firewall.local_network())?.is_some()
    } else {
        add_to_management(&firewall, address)?
    };
    let after = firewall.with_management(address).unwrap_or(firewall);
    let (reports, findings) = judge(&after, &AdminAccess::discover(node, &[address])?);
    Ok(DatacenterAllowed {
        changed,
        dry_run,
        admins: reports,
        findings,
    })
}
