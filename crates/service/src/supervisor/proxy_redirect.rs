//! The [NAT table](agentguard_guard::node::netlink::nat) that redirects a container's connections
//! to its proxy.

use anyhow::{Context, Result};

use agentguard_guard::node::netlink::nat::{
    NESTED, OUTPUT, accept, flush, has_priority, insert, match_destination, match_input_interface,
    match_output_interface, match_port_range, new_table, redirect,
};
use agentguard_guard::node::netlink::nftables::transact;
use agentguard_plan::model::net::Protocol;
use agentguard_plan::model::plan::NetworkPlan;
use agentguard_sys::netlink::{NetlinkProtocol, NetlinkSocket, SocketBuffer};

const TABLE: &str = "agentguard_proxy";
/// The socket priority that exempts the proxy's own connections from the redirect. A packet mark is
/// not used, because it would also affect the guest's policy routing. A guest that sets this
/// priority gains nothing, because the filter still applies.
pub const PROXY_PRIORITY: i32 = 0x6167_0000;

/// The redirect table, which exists until this value is dropped.
pub struct ProxyRedirect {
    socket: NetlinkSocket,
    /// The port on which the proxy listens.
    port: u16,
}

impl ProxyRedirect {
    /// Creates the table in the calling thread's network namespace.
    pub fn create(port: u16) -> Result<Self> {
        let mut socket = NetlinkSocket::open(NetlinkProtocol::Netfilter)?;
        // A transaction must fit in one message, and has a rule for each `allow` entry.
        socket.set_buffer_size(SocketBuffer::Send, 4 << 20)?;
        transact(&mut socket, new_table(TABLE))
            .context("cannot create the proxy's NAT table in the container")?;
        Ok(Self { socket, port })
    }

    /// Builds the rules for a chain. The first matching rule applies.
    fn rules(&self, chain: &str, plan: &NetworkPlan, nics: &[u32]) -> Vec<Vec<Vec<u8>>> {
        let to_proxy = |port| redirect(Protocol::Tcp, port, self.port);
        let mut rules = Vec::new();
        // Prevent other hosts from using the proxy by routing through the container.
        if chain == NESTED {
            rules.extend(
                nics.iter()
                    .map(|&nic| vec![match_input_interface(nic), accept()]),
            );
        } else {
            rules.push(vec![has_priority(PROXY_PRIORITY), accept()]);
        }
        let mut ports = plan.proxied_ports();
        for host in plan.secret_hosts() {
            match host
                .address
                .filter(|address| plan.local_net_of(*address).is_some())
            {
                Some(address) => {
                    rules.push(vec![match_destination(address.into()), to_proxy(host.port)])
                }
                None => drop(ports.insert(host.port)),
            }
        }
        // Do not redirect local networks. The filter decides about them, and connections keep the
        // container's source address.
        rules.extend(
            plan.local_nets()
                .map(|net| vec![match_destination(net), accept()]),
        );
        for entry in plan
            .allow
            .iter()
            .filter(|entry| entry.protocol != Some(Protocol::Udp))
        {
            let only_ports = entry
                .ports
                .map(|ports| match_port_range(ports.first(), ports.last()));
            rules.push(
                [match_destination(entry.net)]
                    .into_iter()
                    .chain(only_ports)
                    .chain([accept()])
                    .collect(),
            );
        }
        for &nic in nics {
            rules.extend(
                ports
                    .iter()
                    .map(|&port| vec![match_output_interface(chain, nic), to_proxy(port)]),
            );
        }
        rules
    }

    /// Replaces the rules with those for `plan`. `nics` holds the interface indexes of the NICs
    /// inside the container.
    pub fn apply(&mut self, plan: &NetworkPlan, nics: &[u32]) -> Result<()> {
        let mut changes = Vec::new();
        for chain in [OUTPUT, NESTED] {
            changes.push(flush(TABLE, chain));
            changes.extend(
                self.rules(chain, plan, nics)
                    .iter()
                    .rev()
                    .map(|steps| insert(TABLE, chain, steps)),
            );
        }
        transact(&mut self.socket, changes)
            .context("cannot redirect the container's connections to the proxy")
    }
}
