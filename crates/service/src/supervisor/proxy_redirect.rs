//! The [table](agentguard_guard::node::netlink::redirect) that redirects a container's connections
//! to its proxy.

use anyhow::{Context, Result};

use agentguard_guard::node::netlink::nat::{
    accept, has_priority, match_destination, match_input_interface, match_output_interface,
    match_port, match_port_range,
};
use agentguard_guard::node::netlink::redirect::{RedirectTable, RedirectTarget, Rule, redirect};
use agentguard_plan::model::net::Protocol;
use agentguard_plan::model::plan::NetworkPlan;

const TABLE: &str = "agentguard_proxy";
/// The socket priority that exempts the proxy's own connections from the redirect. A packet mark is
/// not used, because it would also affect the guest's policy routing. A guest that sets this
/// priority gains nothing, because the filter still applies.
pub const PROXY_PRIORITY: i32 = 0x6167_0000;
const COPY_PRIORITY: i32 = 0x6167_0002;

/// The redirect table, which exists until this value is dropped.
pub struct ProxyRedirect(RedirectTable);

impl ProxyRedirect {
    /// Creates the table in the calling thread's network namespace. The proxy listens on `port`.
    pub fn create(port: u16) -> Result<Self> {
        let target = RedirectTarget {
            table: TABLE,
            copy_priority: COPY_PRIORITY,
            ports: vec![(Protocol::Tcp, port)],
        };
        RedirectTable::create(target)
            .map(Self)
            .context("cannot create the proxy's NAT table in the container")
    }

    /// Builds the rules that select the connections. The first matching rule applies.
    fn rules(plan: &NetworkPlan, nics: &[u32]) -> Vec<Rule> {
        let to_proxy = |port| [match_port(Protocol::Tcp, port), redirect()].concat();
        let mut rules = vec![vec![has_priority(PROXY_PRIORITY), accept()]];
        // Prevent other hosts from using the proxy by routing through the container.
        rules.extend(
            nics.iter()
                .map(|&nic| vec![match_input_interface(nic), accept()]),
        );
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
                    .map(|&port| vec![match_output_interface(nic), to_proxy(port)]),
            );
        }
        rules
    }

    /// Replaces the rules with those for `plan`. `nics` holds the interface indexes of the NICs
    /// inside the container.
    pub fn apply(&self, plan: &NetworkPlan, nics: &[u32]) -> Result<()> {
        self.0
            .select(&Self::rules(plan, nics))
            .context("cannot redirect the container's connections to the proxy")
    }
}
