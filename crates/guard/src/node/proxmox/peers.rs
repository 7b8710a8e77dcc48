//! The other nodes of the cluster.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use agentguard_pve::cluster::{self, ClusterMember};
use agentguard_sys::{files, run};

/// Returns all cluster nodes, including this one. The map is empty on a standalone node.
pub fn members() -> Result<BTreeMap<String, ClusterMember>> {
    Ok(
        cluster::members(&files::read("/etc/pve/.members")?.unwrap_or_default())
            .unwrap_or_default(),
    )
}

/// The cluster's nodes. Both fields are empty on a standalone node.
#[derive(Debug, PartialEq, Eq)]
pub struct Cluster {
    pub other_nodes: BTreeSet<String>,
    /// The names and addresses by which Proxmox knows the nodes, including this one.
    pub hosts: Vec<String>,
}

/// Reads the cluster's nodes. `corosync.conf` is read too, because `.members` omits the nodes while
/// corosync is down.
pub fn cluster(here: &str) -> Result<Cluster> {
    let corosync = files::read_text("/etc/pve/corosync.conf")?;
    let members = members()?;
    let names = cluster::corosync_nodes(&corosync).chain(members.keys().map(String::as_str));
    let other_nodes = names
        .filter(|name| *name != here && cluster::is_node_name(name))
        .map(String::from);
    let addresses = members.values().filter_map(|member| member.ip.as_deref());
    let hosts = cluster::corosync_links(&corosync)
        .chain(addresses)
        .map(String::from);
    Ok(Cluster {
        other_nodes: other_nodes.collect(),
        hosts: hosts.collect(),
    })
}

/// Builds the command that runs `shell_command` as root on a peer. Uses SSH, as Proxmox's own tools
/// do.
pub fn ssh(name: &str, member: &ClusterMember, shell_command: &str) -> Result<Command> {
    let address: IpAddr = member
        .ip
        .as_ref()
        .and_then(|ip| ip.parse().ok())
        .context("the node has no known address")?;
    let mut ssh = run::system("ssh");
    ssh.args([
        "-T",
        "-o",
        "BatchMode=yes",
        "-o",
        "ServerAliveInterval=15",
        "-o",
        "ConnectTimeout=5",
        "-o",
        &format!("HostKeyAlias={name}"),
    ]);
    let known_hosts = format!("/etc/pve/nodes/{name}/ssh_known_hosts");
    if files::io_with_timeout(Path::new(&known_hosts), |path| path.metadata()).is_ok() {
        ssh.args([
            "-o",
            &format!("UserKnownHostsFile={known_hosts}"),
            "-o",
            "GlobalKnownHostsFile=none",
        ]);
    }
    ssh.args([&format!("root@{address}"), shell_command]);
    Ok(ssh)
}

/// Returns the agentguard version on a peer, or `None` if it is not installed.
pub fn version(name: &str, member: &ClusterMember) -> Result<Option<String>> {
    let mut ssh = ssh(name, member, "/usr/sbin/agentguard --version")?;
    let output = run::capture(&mut ssh, "", Duration::from_secs(15))?;
    match output.status.code() {
        Some(0) => Ok(output
            .stdout
            .split_whitespace()
            .next_back()
            .map(String::from)),
        Some(127) => Ok(None),
        _ => bail!("{}", output.error_summary()),
    }
}
