//! Builds the node's input chain from the admin's rules and Proxmox's built-in rules, in each back
//! end's order.

use std::ops::RangeInclusive;
use std::sync::Arc;

use ipnetwork::IpNetwork;

use super::addresses::{AddressSet, format_network};
use super::file::{Backend, CLUSTER_FW, FirewallFile};
use super::rule::{
    Action, Addresses, Cause, FirewallRule, KernelMatch, RuleDirection, ServiceMatch, Step, TCP,
    UDP,
};
use super::sets::Names;

/// The ports of SSH, the SPICE proxy, VNC consoles and the web UI. They are fixed, even if sshd
/// listens on another port.
const MANAGEMENT_PORTS: [RangeInclusive<u16>; 4] = [22..=22, 3128..=3128, 5900..=5999, 8006..=8006];
const MIGRATION_PORTS: RangeInclusive<u16> = 60000..=60050;

fn inbound(action: Action, text: &str, service: ServiceMatch) -> FirewallRule {
    FirewallRule::built_in(
        RuleDirection::In,
        action,
        text,
        KernelMatch {
            service,
            ..KernelMatch::default()
        },
    )
}

fn inbound_from(
    set: &Arc<AddressSet>,
    action: Action,
    text: &str,
    service: ServiceMatch,
) -> FirewallRule {
    let case = KernelMatch {
        service,
        source: Addresses::Only(set.clone()),
        ..KernelMatch::default()
    };
    FirewallRule::built_in(RuleDirection::In, action, text, case)
}

/// Returns the rule for the `blacklist` set. With the iptables back end it precedes all other
/// rules, and applies even to a guest whose firewall is disabled.
pub(super) fn blacklist(cluster: &FirewallFile, names: &Names) -> Option<FirewallRule> {
    let text = format!("the address is in [IPSET blacklist] of {CLUSTER_FW}");
    let rule = inbound_from(
        names.sets.get("blacklist")?,
        Action::Drop,
        &text,
        ServiceMatch::default(),
    );
    let header = cluster.sets.get("blacklist").map(|set| set.header);
    Some(
        FirewallRule {
            cause: Cause::Blacklist,
            ..rule
        }
        .configured_at(&cluster.path, header),
    )
}

pub(super) struct HostChain<'a> {
    pub cluster: &'a FirewallFile,
    pub host: &'a FirewallFile,
    pub names: &'a Names,
    pub local_network: &'a [IpNetwork],
}

impl HostChain<'_> {
    /// Builds the chain. `rules` holds the rules of `host.fw`, followed by those of `cluster.fw`.
    pub fn build(&self, backend: Backend, rules: Vec<Step>) -> Vec<Step> {
        let mut chain = Vec::new();
        match backend {
            Backend::Iptables => {
                chain.extend(blacklist(self.cluster, self.names).map(Step::Rule));
                chain.extend(rules);
                chain.extend(self.iptables_after().into_iter().map(Step::Rule));
            }
            Backend::Nftables => {
                chain.extend(self.nftables_before().into_iter().map(Step::Rule));
                chain.extend(rules);
            }
        }
        chain.extend(self.policy().into_iter().map(Step::Rule));
        chain
    }

    fn iptables_after(&self) -> Vec<FirewallRule> {
        let corosync = inbound(
            Action::Accept,
            "corosync is allowed",
            ServiceMatch::new(UDP, &[5404..=5405]),
        );
        let mut rules = self.management(&[&MANAGEMENT_PORTS[..], &[MIGRATION_PORTS]].concat());
        rules.push(FirewallRule {
            caveat: Some("only from cluster peers"),
            ..corosync
        });
        rules
    }

    fn nftables_before(&self) -> Vec<FirewallRule> {
        let noise = |service| {
            inbound(
                Action::Drop,
                "Proxmox blocks SMB, UPnP and stray DNS replies",
                service,
            )
        };
        let mut rules = self.management(&MANAGEMENT_PORTS);
        rules.extend([
            inbound(
                Action::Accept,
                "corosync is allowed",
                ServiceMatch::new(UDP, &[5405..=5412]),
            ),
            noise(ServiceMatch::new(TCP, &[135..=135, 139..=139, 445..=445])),
            noise(ServiceMatch::new(
                UDP,
                &[135..=135, 137..=139, 445..=445, 1900..=1900],
            )),
            noise(ServiceMatch::new(UDP, &[1024..=u16::MAX]).with_source_port(137)),
            noise(ServiceMatch::new(UDP, &[0..=u16::MAX]).with_source_port(53)),
        ]);
        if let Some(line) = self.host.line_of("nf_conntrack_helpers") {
            let tcp = ServiceMatch::new(TCP, &[21, 1723, 6566, 6667].map(|port| port..=port));
            let udp = ServiceMatch::new(UDP, &[69, 137, 161, 5060, 10080].map(|port| port..=port));
            rules.extend([tcp, udp].map(|service| {
                let rule = inbound(Action::Accept, "a conntrack helper opens its port", service);
                FirewallRule {
                    caveat: Some("only if nf_conntrack_helpers lists the helper for this port"),
                    ..rule
                }
                .configured_at(&self.host.path, Some(line))
            }));
        }
        if self.host.bool_option("protection_synflood", false) {
            // proxmox-firewall 1.2 ends that chain in a drop, even for connections within the rate.
            let rule = inbound(
                Action::Drop,
                "protection_synflood is on",
                ServiceMatch::new(TCP, &[0..=u16::MAX]),
            );
            let rule = FirewallRule {
                caveat: Some("under nftables it can drop every new connection"),
                ..rule
            };
            rules.push(
                rule.configured_at(&self.host.path, self.host.line_of("protection_synflood")),
            );
        }
        rules
    }

    /// Returns the rules that allow the management ports. The kernel has a single rule, but two are
    /// used here in order to report whether the set or the local network allowed a connection.
    fn management(&self, ports: &[RangeInclusive<u16>]) -> Vec<FirewallRule> {
        let service = ServiceMatch::new(TCP, ports);
        let everyone = &self.names.management;
        let listed =
            Arc::new(everyone.without(&AddressSet::of(self.local_network.iter().copied())));
        let header = self.cluster.sets.get("management").map(|set| set.header);
        let in_set = format!("the address is in [IPSET management] of {CLUSTER_FW}");
        let local = format!(
            "the local network, {}, is allowed by default",
            self.format_local_network()
        );
        vec![
            inbound_from(&listed, Action::Accept, &in_set, service.clone())
                .configured_at(&self.cluster.path, header),
            inbound_from(everyone, Action::Accept, &local, service),
        ]
    }

    fn format_local_network(&self) -> String {
        self.local_network
            .iter()
            .map(|&network| format_network(network))
            .collect::<Vec<_>>()
            .join(" and ")
    }

    /// Returns the rules for the input policy. The management ports get a separate rule with a more
    /// helpful reason.
    fn policy(&self) -> Vec<FirewallRule> {
        let action = self.cluster.policy("policy_in", Action::Drop);
        let general = format!(
            "no rule matches this port, and the input policy is {}",
            action.name()
        );
        let mut rules = vec![inbound(action, &general, ServiceMatch::default())];
        if action != Action::Accept {
            let text = format!(
                "{}, and no rule in {CLUSTER_FW} allows your address",
                self.allowed_by_default()
            );
            rules.insert(
                0,
                inbound(action, &text, ServiceMatch::new(TCP, &MANAGEMENT_PORTS)),
            );
        }
        let line = self.cluster.line_of("policy_in");
        rules
            .into_iter()
            .map(|rule| {
                FirewallRule {
                    cause: Cause::Policy,
                    ..rule
                }
                .configured_at(&self.cluster.path, line)
            })
            .collect()
    }

    fn allowed_by_default(&self) -> String {
        let has_set = self.cluster.sets.contains_key("management");
        let nowhere = self
            .local_network
            .iter()
            .all(|network| network.ip().is_loopback());
        let local = self.format_local_network();
        if has_set && self.local_network.is_empty() {
            "only the management set is allowed by default".into()
        } else if nowhere && !self.cluster.aliases.contains_key("local_network") {
            "the hostname resolves to none of this node's networks (see /etc/hosts), so no local network is allowed"
                .into()
        } else if has_set {
            format!("only {local} and the management set are allowed by default")
        } else {
            format!("only {local} is allowed by default")
        }
    }
}
