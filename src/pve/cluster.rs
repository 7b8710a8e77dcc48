//! The cluster as pmxcfs and corosync describe it.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::id::Vmid;

#[derive(Clone, Debug, Deserialize)]
pub struct Guest {
    pub node: String,
    /// `lxc` or `qemu`.
    #[serde(rename = "type")]
    pub kind: String,
    /// Changes whenever its config is written.
    #[serde(default)]
    pub version: u64,
}

/// Reads `/etc/pve/.vmlist`, which has no `ids` while there is no guest.
pub fn guests(vmlist: &[u8]) -> serde_json::Result<BTreeMap<Vmid, Guest>> {
    #[derive(Deserialize)]
    struct List {
        #[serde(default)]
        ids: BTreeMap<String, Guest>,
    }
    let list: List = serde_json::from_slice(vmlist)?;
    Ok(list.ids.into_iter().filter_map(|(id, guest)| Some((id.parse().ok()?, guest))).collect())
}

#[derive(Clone, Debug, Deserialize)]
pub struct Member {
    #[serde(default)]
    pub online: u8,
    pub ip: Option<String>,
}

/// Reads `/etc/pve/.members`, which has no `nodelist` outside a cluster.
pub fn members(members: &[u8]) -> serde_json::Result<BTreeMap<String, Member>> {
    #[derive(Deserialize)]
    struct List {
        #[serde(default)]
        nodelist: BTreeMap<String, Member>,
    }
    Ok(serde_json::from_slice::<List>(members)?.nodelist)
}

/// The name of every node in `corosync.conf`.
pub fn corosync_nodes(conf: &str) -> impl Iterator<Item = &str> {
    conf.lines().filter_map(|line| line.trim().strip_prefix("name:")).map(str::trim)
}

/// Whether Proxmox would accept it, so that it is safe in a path.
pub fn is_node_name(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-')
}

/// The name or address of every link of every node in `corosync.conf`.
pub fn corosync_links(conf: &str) -> impl Iterator<Item = &str> {
    let settings = conf.lines().filter_map(|line| line.trim().split_once(':'));
    settings.filter(|(key, _)| key.starts_with("ring") && key.ends_with("_addr")).map(|(_, host)| host.trim())
}
