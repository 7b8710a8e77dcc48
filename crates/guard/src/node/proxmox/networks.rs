//! Reads the networks that other nodes and SDN have published in `/etc/pve`, and publishes this
//! node's networks.

use anyhow::Result;
use ipnetwork::Ipv4Network;

use agentguard_plan::model::cluster::{
    ClusterNetworks, NetworkOrigin, PublishedNetworks, UnreadableNetworksFile, published_file,
};
use agentguard_plan::model::net::Net;
use agentguard_pve::sdn;
use agentguard_sys::files;

use super::peers::Cluster;
use super::pmxcfs;

type ParsedNetworks = Result<Vec<(Net, NetworkOrigin)>, String>;

fn of_node(node: &str, json: &[u8]) -> ParsedNetworks {
    let published = PublishedNetworks::parse(json)?;
    let addresses = published
        .addresses
        .into_iter()
        .map(|address| (address.into(), NetworkOrigin::NodeAddress(node.into())));
    let networks = published
        .networks
        .into_iter()
        .map(|net| (net, NetworkOrigin::NodeNetwork(node.into())));
    Ok(addresses.chain(networks).collect())
}

fn of_sdn(found: Vec<(Ipv4Network, sdn::SdnRole)>) -> Vec<(Net, NetworkOrigin)> {
    found
        .into_iter()
        .map(|(network, role)| (network.into(), NetworkOrigin::Sdn(role)))
        .collect()
}

fn add(all: &mut ClusterNetworks, path: &str, parse: impl Fn(&[u8]) -> ParsedNetworks) {
    let found = match files::read(path) {
        Ok(None) => return,
        Ok(Some(bytes)) => parse(&bytes),
        Err(error) => Err(error.root_cause().to_string()),
    };
    match found {
        Ok(nets) => all.nets.extend(nets),
        Err(why) => all.damaged.push(UnreadableNetworksFile {
            path: path.into(),
            reason: why,
        }),
    }
}

/// Reads the networks of SDN and the other nodes. A node that has left the cluster keeps its
/// directory, but is skipped because `cluster` does not list it.
pub fn read(cluster: &Cluster) -> Result<ClusterNetworks> {
    let mut all = ClusterNetworks::default();
    for node in &cluster.other_nodes {
        add(&mut all, &published_file(node), |json| of_node(node, json));
    }
    add(&mut all, sdn::RUNNING_CONFIG, |json| {
        sdn::running(json).map(of_sdn).map_err(|e| e.to_string())
    });
    for path in sdn::PENDING_CONFIGS {
        add(&mut all, path, |text| {
            Ok(of_sdn(sdn::pending(&String::from_utf8_lossy(text))))
        });
    }
    // Fail if pmxcfs is down. Every file then appears to be missing, which must not loosen the
    // rules.
    pmxcfs::node_name()?;
    all.nets.sort();
    all.nets.dedup();
    Ok(all)
}

/// Publishes this node's networks, if they have changed and the cluster has quorum. No lock is
/// needed, because only this node writes the file.
pub fn publish(node: &str, published: &PublishedNetworks) -> Result<()> {
    let path = published_file(node);
    let mut content = serde_json::to_vec(published)?;
    content.push(b'\n');
    let is_current = files::read(&path).is_ok_and(|old| old.as_ref() == Some(&content));
    if is_current || !pmxcfs::has_quorum() {
        return Ok(());
    }
    files::replace(&path, &content)
}
