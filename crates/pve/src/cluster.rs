//! Parsers for the cluster state that pmxcfs and corosync provide.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::Deserialize;

use crate::id::Vmid;
use crate::property::properties;

/// A container or VM in `/etc/pve/.vmlist`.
#[derive(Clone, Debug, Deserialize)]
pub struct VmListEntry {
    pub node: String,
    /// `lxc` or `qemu`.
    #[serde(rename = "type")]
    pub kind: String,
    /// Changes whenever the guest's config is written.
    #[serde(default)]
    pub version: u64,
}

/// Parses `/etc/pve/.vmlist`. The file has no `ids` key if there are no guests.
pub fn guests(vmlist: &[u8]) -> serde_json::Result<BTreeMap<Vmid, VmListEntry>> {
    #[derive(Deserialize)]
    struct List {
        #[serde(default)]
        ids: BTreeMap<String, VmListEntry>,
    }
    let list: List = serde_json::from_slice(vmlist)?;
    Ok(list
        .ids
        .into_iter()
        .filter_map(|(id, guest)| Some((id.parse().ok()?, guest)))
        .collect())
}

/// Returns the range from which Proxmox picks the next free VMID, as set by `next-id` in
/// `datacenter.cfg`.
pub fn automatic_vmids(datacenter_cfg: &str) -> Range<u32> {
    let value = datacenter_cfg
        .lines()
        .rev()
        .find_map(|line| line.strip_prefix("next-id:"));
    let bounds = properties(value.unwrap_or_default().trim(), None).unwrap_or_default();
    let bound = |key, default| {
        bounds
            .get(key)
            .and_then(|number| number.parse().ok())
            .unwrap_or(default)
    };
    bound("lower", 100).max(100)..bound("upper", 1_000_000)
}

/// A cluster node in `/etc/pve/.members`.
#[derive(Clone, Debug, Deserialize)]
pub struct ClusterMember {
    #[serde(default)]
    pub online: u8,
    pub ip: Option<String>,
}

/// Parses `/etc/pve/.members`. The file has no `nodelist` key on a standalone node.
pub fn members(members: &[u8]) -> serde_json::Result<BTreeMap<String, ClusterMember>> {
    #[derive(Deserialize)]
    struct List {
        #[serde(default)]
        nodelist: BTreeMap<String, ClusterMember>,
    }
    Ok(serde_json::from_slice::<List>(members)?.nodelist)
}

/// Returns the name of every node in `corosync.conf`.
pub fn corosync_nodes(conf: &str) -> impl Iterator<Item = &str> {
    conf.lines()
        .filter_map(|line| line.trim().strip_prefix("name:"))
        .map(str::trim)
}

/// Returns whether Proxmox would accept `name` as a node name. Such a name is safe to use in a
/// path.
pub fn is_node_name(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-')
}

/// Returns the hostname or address of every link of every node in `corosync.conf`.
pub fn corosync_links(conf: &str) -> impl Iterator<Item = &str> {
    let settings = conf.lines().filter_map(|line| line.trim().split_once(':'));
    settings
        .filter(|(key, _)| key.starts_with("ring") && key.ends_with("_addr"))
        .map(|(_, host)| host.trim())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_datacenter_may_limit_the_automatic_vmids() {
        assert_eq!(automatic_vmids("keyboard: de\n"), 100..1_000_000);
        assert_eq!(
            automatic_vmids("keyboard: de\nnext-id: lower=2000,upper=3000\n"),
            2000..3000
        );
        assert_eq!(automatic_vmids("next-id: upper=500\r\n"), 100..500);
    }
}
