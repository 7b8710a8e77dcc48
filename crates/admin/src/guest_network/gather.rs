//! Reads a running guest's own network configuration. The guest can forge all of it, so it is used
//! only for diagnostics.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use anyhow::{Result, ensure};

use agentguard_guard::node::container::lxc::Init;
use agentguard_guard::node::container::veths;
use agentguard_guard::node::netlink::route::Rtnetlink;
use agentguard_plan::model::facts::ipv4;
use agentguard_plan::model::net::Protocol;
use agentguard_pve::id::Vmid;
use agentguard_sys::{credentials, files, run, sockets};

use super::{GuestNetwork, GuestRoute, nameservers};

const MAX_FILE: u64 = 64 << 10;
const READ_TIMEOUT: Duration = Duration::from_secs(2);
/// How long to wait for `resolv.conf` to list a resolver. dhclient writes the file after it has
/// added the route, and truncates it in place at every renewal.
const RESOLVER_TIMEOUT: Duration = Duration::from_secs(3);
/// The file that lists the upstream resolvers of systemd-resolved's stub.
const RESOLVED_UPSTREAMS: &str = "/run/systemd/resolve/resolv.conf";

/// The UID and GID on the node that map to root in the container.
#[derive(Clone, Copy)]
pub struct GuestRoot {
    uid: u32,
    gid: u32,
}

impl GuestRoot {
    pub fn of(init: Init) -> Result<Self> {
        let (uid, gid) = init.mapped_root()?;
        Ok(Self { uid, gid })
    }

    /// Permanently switches the calling thread, and any threads that it starts, to these ids.
    pub fn assume(self) -> Result<()> {
        Ok(credentials::switch_thread_to(self.uid, self.gid)?)
    }
}

/// Reads up to [`MAX_FILE`] bytes of a regular file in the guest. Symlinks are resolved within the
/// guest's root, so they cannot escape it.
fn read_file(init: Init, path: &'static str) -> Result<String> {
    let owner = GuestRoot::of(init)?;
    let root = File::open(init.proc_file("root"))?;
    ensure!(init.is_alive(), "the container is no longer running");
    run::with_timeout(READ_TIMEOUT, move || {
        owner.assume()?;
        let mut bytes = Vec::new();
        files::open_in_root(&root, path)?
            .take(MAX_FILE)
            .read_to_end(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    })?
}

/// Returns the guest's addresses, its route to `internet`, and its resolvers.
pub fn network(vmid: Vmid, init: Init, internet: Ipv4Addr) -> Result<GuestNetwork> {
    let mut inside = init.in_network_namespace(Rtnetlink::open)?;
    let all = inside.addresses()?;
    let path = inside.route_to(internet.into());
    let mut network = GuestNetwork::default();
    let mut routed_nic = None;
    for (index, veth) in veths::of(vmid)? {
        let Some(link) = inside.link_at(veth.peer.unwrap_or_default())? else {
            continue;
        };
        let on_link = all.iter().filter(|address| address.interface == link.name);
        network.addresses.insert(
            index,
            on_link
                .filter_map(|address| ipv4(address.network.ip()))
                .collect(),
        );
        if path
            .as_ref()
            .is_some_and(|path| path.interface == link.name)
        {
            routed_nic = Some(index);
        }
    }
    network.route = path.map(|path| GuestRoute {
        nic: routed_nic,
        via: path.via.and_then(ipv4),
        source: path.source.and_then(ipv4),
    });

    // Treat an unreadable file as listing no resolvers, as the guest's programs do.
    let listed = |path| nameservers(&read_file(init, path).unwrap_or_default());
    let resolvers = files::poll(RESOLVER_TIMEOUT, || {
        let resolvers = listed("/etc/resolv.conf");
        Ok((!resolvers.is_empty()).then_some(resolvers))
    })?;
    network.resolvers = resolvers.unwrap_or_else(|| vec![Ipv4Addr::LOCALHOST.into()]);
    if network.resolvers.iter().any(IpAddr::is_loopback) {
        network.upstreams = listed(RESOLVED_UPSTREAMS);
    }
    Ok(network)
}

/// Returns the ports on which the guest listens, except those bound to loopback.
pub fn listening_ports(init: Init) -> BTreeSet<(Protocol, u16)> {
    let tables = [
        ("tcp", Protocol::Tcp),
        ("tcp6", Protocol::Tcp),
        ("udp", Protocol::Udp),
        ("udp6", Protocol::Udp),
    ];
    let mut ports = BTreeSet::new();
    for (table, protocol) in tables {
        let text = files::read_text(init.proc_file(&format!("net/{table}"))).unwrap_or_default();
        let reachable = sockets::unconnected(&text).filter(|local| !local.ip().is_loopback());
        ports.extend(reachable.map(|local| (protocol, local.port())));
    }
    ports
}
