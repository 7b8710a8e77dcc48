//! Finds the cluster node that hosts a sandbox, and forwards requests to it.

use std::collections::BTreeSet;
use std::os::unix::process::CommandExt;

use anyhow::{Context, Result, ensure};

use agentguard_guard::gather;
use agentguard_guard::node::proxmox::{peers, pmxcfs};
use agentguard_plan::judge::facts::Container;
use agentguard_plan::model::text::shell_quote;
use agentguard_pve::id::Vmid;

use super::SshRequest;
use crate::hostname;

/// Returns the other node that hosts every container that `name` may refer to, if there is one.
///
/// The name is left for that node to resolve, because only it knows which of two containers is the
/// unfinished result of a `rebuild`.
fn remote_node(name: &str) -> Result<Option<String>> {
    let mut candidates = match name.parse() {
        Ok(vmid) => Vec::from_iter(gather::container_in_cluster(vmid)?),
        Err(_) => gather::by_hostname(name)?,
    };
    if candidates.iter().any(Container::is_guarded) {
        candidates.retain(Container::is_guarded);
    }
    let mut guests = pmxcfs::guests()?;
    let mut nodes: BTreeSet<_> = candidates
        .iter()
        .filter_map(|container| Some(guests.remove(&container.vmid)?.node))
        .collect();
    if nodes.len() > 1 || nodes.contains(&pmxcfs::node_name()?) {
        return Ok(None);
    }
    Ok(nodes.pop_first())
}

/// Returns the VMID of a sandbox on this node. For a sandbox on another node, this process is
/// replaced by one that runs `agentguard internal ssh` there with `arguments`.
pub(super) fn resolve_or_forward(request: &SshRequest, arguments: &[&str]) -> Result<Vmid> {
    let host = &request.host;
    let name = host.name();
    let Some(node) = remote_node(name)? else {
        return match name.parse() {
            Ok(vmid) => Ok(vmid),
            Err(_) => hostname::resolve(name)?.with_context(|| {
                format!("no container has the hostname `{name}`; `agentguard status` lists the sandboxes")
            }),
        };
    };
    ensure!(
        !request.is_forwarded,
        "the request was forwarded to this node, but {name} is now on node {node}; try again"
    );
    let member = peers::members()?
        .remove(&node)
        .filter(|member| member.online != 0)
        .with_context(|| format!("{name} is on node {node}, which is offline"))?;
    let arguments: Vec<_> = arguments.iter().map(|word| shell_quote(word)).collect();
    let command = format!(
        "/usr/sbin/agentguard internal ssh {} --forwarded -- {}",
        arguments.join(" "),
        shell_quote(&host.to_string())
    );
    peers::ssh(&node, &member, &command)
        .and_then(|mut ssh| Err(ssh.exec().into()))
        .with_context(|| format!("cannot connect to node {node}"))
}
