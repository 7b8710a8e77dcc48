//! Evaluates which traffic a guest's `VMID.fw` allows on a NIC that has `firewall=1`.

use std::collections::HashSet;
use std::net::IpAddr;

use super::addresses::{AddressSet, IpFamily};
use super::boundaries::RuleBoundaries;
use super::file::Skipped;
use super::guest_chain::GuestChain;
use super::node::NodeFirewall;
use super::rule::{Cause, FirewallRule, ProbeProtocol, RuleDirection, Step};
use super::walk::{Packet, Reach, WalkOutcome};

/// A guest's Proxmox firewall.
#[derive(Clone, Debug)]
pub struct GuestFirewall {
    chain: GuestChain,
    /// The result for every packet, if Proxmox may be unable to load these rules.
    not_loaded: Option<Reach>,
}

impl GuestFirewall {
    /// Parses a guest's firewall file. Results refer to the file as `VMID.fw`.
    pub fn read(bytes: &[u8], node: &NodeFirewall) -> Self {
        Self::read_at("VMID.fw", bytes, node)
    }

    /// Parses a guest's firewall file. Results refer to the file as `path`.
    pub fn read_at(path: &str, bytes: &[u8], node: &NodeFirewall) -> Self {
        let chain = GuestChain::build(path, bytes, node.datacenter());
        let fatal_line = chain
            .fatal_line()
            .or(node.fatal_line())
            .or(chain.abandoned.as_ref());
        let not_loaded = fatal_line.map(Reach::not_loaded);
        Self { chain, not_loaded }
    }

    /// Returns the file's `enable` option. For the rules to apply, the datacenter firewall must
    /// also be enabled, and the NIC must have `firewall=1`.
    pub fn enabled(&self) -> bool {
        self.chain.enabled
    }

    pub fn add_boundaries(&self, edges: &mut RuleBoundaries) {
        edges.add_chain(&self.chain.steps);
    }

    pub fn skipped(&self) -> &[Skipped] {
        &self.chain.skipped
    }

    /// Returns the rules that Proxmox accepts, in order, including disabled (`|`) rules. A `GROUP`
    /// line is replaced by the group's rules, once for each NIC that the group is called for.
    pub fn rules(&self) -> impl Iterator<Item = FirewallRule> {
        let mut expanded = HashSet::new();
        self.chain.steps.iter().flat_map(move |step| {
            let (rules, call) = match step {
                Step::Rule(rule) if rule.cause == Cause::Rule => (std::slice::from_ref(rule), None),
                Step::Call(call)
                    if expanded.insert((call.rules.as_ptr(), call.enabled, &call.interface)) =>
                {
                    (&*call.rules, Some(call))
                }
                _ => (&[][..], None),
            };
            rules.iter().cloned().map(move |rule| match call {
                None => rule,
                Some(call) => FirewallRule {
                    enabled: rule.enabled && call.enabled,
                    interface: call.interface.clone(),
                    called_at: Some(call.line),
                    ..rule
                },
            })
        })
    }

    /// Evaluates the first packet of a connection, assuming that the datacenter firewall is
    /// enabled. `nic` is a config key such as `net0`.
    pub fn decide(
        &self,
        direction: RuleDirection,
        nic: &str,
        protocol: ProbeProtocol,
        source: IpAddr,
        destination: IpAddr,
        port: u16,
    ) -> Reach {
        if let Some(reach) = &self.not_loaded {
            return reach.clone();
        }
        let packet = Packet {
            direction,
            family: IpFamily::of(source),
            protocol,
            port,
            destination: Some(destination),
            interface: Some(nic),
            on_nic: true,
        };
        WalkOutcome::of(&self.chain.steps, packet, &AddressSet::of([source])).reach()
    }
}
