//! Gathers the node's network environment: addresses, routes, resolvers, peers and storage servers.

use std::net::{IpAddr, ToSocketAddrs};
use std::time::{Duration, Instant};

use anyhow::Result;

use agentguard_plan::model::facts::NodeNetwork;
use agentguard_pve::property::list;
use agentguard_pve::storage::Storages;
use agentguard_sys::{files, run};

use crate::node::netlink::route::Rtnetlink;
use crate::node::proxmox::{networks, peers};

const DNS_TIMEOUT: Duration = Duration::from_secs(2);

/// Resolves the hosts concurrently. Returns their addresses, and the names that did not resolve in
/// time.
///
/// A name's addresses stay in getaddrinfo's order, because Proxmox takes the first as the node's
/// own.
pub fn resolve<'a>(hosts: impl IntoIterator<Item = &'a str>) -> Result<(Vec<IpAddr>, Vec<String>)> {
    let mut addresses = Vec::new();
    let mut lookups = Vec::new();
    for host in hosts {
        let name = host.to_owned();
        match host
            .trim_start_matches('[')
            .split(']')
            .next()
            .unwrap_or(host)
            .parse::<IpAddr>()
        {
            Ok(address) => addresses.push(address),
            Err(_) => lookups.push((host, run::background(move || (name, 0).to_socket_addrs())?)),
        }
    }
    let deadline = Instant::now() + DNS_TIMEOUT;
    let mut unresolved = Vec::new();
    for (host, lookup) in lookups {
        match lookup.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            Ok(Ok(found)) => addresses.extend(found.map(|socket| socket.ip())),
            _ => unresolved.push(host.to_owned()),
        }
    }
    Ok((addresses, unresolved))
}

/// Returns the monitors of the cluster's own Ceph, which `storage.cfg` does not list.
fn ceph_monitors(conf: &str) -> impl Iterator<Item = IpAddr> {
    let settings = conf.lines().filter_map(|line| line.split_once('='));
    let hosts = settings.filter(|(key, _)| ["mon_host", "mon host"].contains(&key.trim()));
    hosts
        .flat_map(|(_, hosts)| list(hosts))
        .filter_map(|host| host.parse().ok())
}

pub fn gather(node: &str, storages: &Storages) -> Result<NodeNetwork> {
    let mut network = Rtnetlink::open()?;
    let resolv_conf = files::read_text("/etc/resolv.conf")?;
    let nameservers = resolv_conf
        .lines()
        .filter_map(|line| line.strip_prefix("nameserver")?.split_whitespace().next());

    let cluster = peers::cluster(node)?;
    let (mut peers, mut unresolved) = resolve(cluster.hosts.iter().map(String::as_str))?;

    let enabled = storages.0.iter().filter(|storage| storage.is_enabled());
    let (mut storage_servers, more) = resolve(enabled.flat_map(|storage| storage.servers()))?;
    storage_servers.extend(ceph_monitors(&files::read_text("/etc/pve/ceph.conf")?));
    unresolved.extend(more);
    // Sort, because a resolver may rotate its records.
    peers.sort();
    storage_servers.sort();
    Ok(NodeNetwork {
        addresses: network.addresses()?,
        routes: network.routes()?,
        resolvers: nameservers
            .filter_map(|server| server.parse().ok())
            .collect(),
        peers,
        cluster: networks::read(&cluster)?,
        storage_servers,
        unresolved,
    })
}
