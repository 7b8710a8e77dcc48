//! Diagnoses faults in a guest's address, its default route, and forwarding on the node.

use std::net::Ipv4Addr;

use agentguard_plan::command;
use agentguard_plan::judge::fixes;
use agentguard_plan::judge::network::is_routed;
use agentguard_plan::model::facts::{NodeNetwork, SERVICE};
use agentguard_plan::model::finding::{Finding, Id, Severity};
use agentguard_plan::model::fix::{CommandLine, Fix};
use agentguard_plan::model::plan::{Egress, NetworkPlan, NicPlan};
use agentguard_plan::model::text::join;
use agentguard_pve::container::ConfigSection;
use agentguard_pve::property::Nic;

use crate::guest_network::GuestNetwork;
use crate::host_firewall::forwarding::{Forwarding, foreign_drops};

/// The facts needed to diagnose a guest's connectivity.
pub struct LinkFacts<'a> {
    pub plan: &'a NetworkPlan,
    pub section: &'a ConfigSection,
    pub environment: &'a NodeNetwork,
    pub guest: &'a GuestNetwork,
    /// The addresses that DHCP servers have leased to the guest.
    pub leases: &'a [Ipv4Addr],
    /// Whether the rules have dropped a DHCP request from the guest.
    pub requested_lease: bool,
    pub service_is_up: bool,
}

impl LinkFacts<'_> {
    /// Returns the NIC that carries internet traffic, or that is expected to.
    fn uplink(&self) -> Option<&NicPlan> {
        let nics = &self.plan.nics;
        let routed = self.guest.route.and_then(|route| route.nic);
        let in_use = nics.iter().find(|nic| Some(nic.index) == routed);
        in_use
            .or(nics.iter().find(|nic| nic.gateway.is_some()))
            .or(nics.first())
    }

    fn config(&self, nic: &NicPlan) -> Option<Nic> {
        Nic::parse(self.section.keys.get(&format!("net{}", nic.index))?).ok()
    }

    fn reboot(&self) -> CommandLine {
        command!["pct", "reboot", self.plan.vmid]
    }

    /// Returns the commands that replace the NIC's `old` properties with `setting` and reboot the
    /// container.
    fn change_nic(&self, nic: &NicPlan, old: &[&str], setting: &str) -> Fix {
        let key = format!("net{}", nic.index);
        let parts = self.section.get(&key).unwrap_or_default().split(',');
        let mut parts: Vec<_> = parts
            .filter(|part| !old.iter().any(|old| part.starts_with(old)))
            .collect();
        parts.push(setting);
        Fix::from(fixes::set_config(self.plan.vmid, &key, parts.join(","))).and(self.reboot())
    }

    fn address(&self, nic: &NicPlan) -> Option<Finding> {
        let key = format!("net{}", nic.index);
        let route = self
            .guest
            .route
            .filter(|route| route.nic == Some(nic.index));
        let used = match route.and_then(|route| route.source) {
            Some(source) => vec![source],
            None => self
                .guest
                .addresses
                .get(&nic.index)
                .cloned()
                .unwrap_or_default(),
        };
        let has = if used.is_empty() {
            "no address".into()
        } else {
            join(&used)
        };
        let finding = match nic.address {
            Some(address) if used.contains(&address) => return None,
            None if used.iter().any(|address| self.leases.contains(address)) => return None,
            Some(address) if self.requested_lease => Finding::refuse(
                Id::DhcpOnStatic,
                format!("the guest asks for an address by DHCP, but {key} is static"),
            )
            .because(format!("only {address} may send, and the guest has {has}"))
            .fix(self.change_nic(nic, &["ip=", "gw="], "ip=dhcp")),
            Some(address) => Finding::refuse(
                Id::GuestAddress,
                format!("the guest has {has}, but {key} in its config has {address}"),
            )
            .because("packets from any other address are dropped; a restart restores the configured address")
            .fix(self.reboot()),
            None if used.is_empty() => {
                Finding::refuse(Id::NoAddress, format!("the guest has no address on {key}"))
                    .because("no DHCP server has answered, or the guest runs no DHCP client")
                    .fix(self.reboot())
            }
            None => Finding::refuse(
                Id::NoLease,
                format!("the guest has {has}, which no DHCP server gave it"),
            )
            .because("packets from any address other than the leased one are dropped")
            .fix(self.reboot()),
        };
        Some(finding.key(key))
    }

    fn no_route(&self, nic: &NicPlan) -> Finding {
        let finding = Finding::refuse(Id::NoRoute, "the guest has no default route");
        if nic.address.is_none() {
            return finding
                .because("the DHCP lease names no router, or the guest removed the route")
                .fix(self.reboot());
        }
        if let Some(gateway) = nic.gateway {
            return finding
                .because(format!("the guest has not set up {gateway}"))
                .fix(self.reboot());
        }
        let bridge = self
            .config(nic)
            .map(|config| config.bridge)
            .unwrap_or_default();
        let mut routers = self
            .environment
            .gateway_on(&bridge)
            .into_iter()
            .chain(self.environment.local_ipv4_addresses());
        let router =
            routers.find(|router| nic.subnet.is_some_and(|subnet| subnet.contains(*router)));
        let router = router.map_or("ROUTER".into(), |router| router.to_string());
        let fix = self.change_nic(nic, &[], &format!("gw={router}"));
        finding
            .because(format!("net{} has no gateway", nic.index))
            .fix(fix)
    }

    fn other_gateway(&self, nic: &NicPlan) -> Option<Finding> {
        let planned = nic.gateway?;
        let used = self
            .guest
            .route
            .filter(|route| route.nic == Some(nic.index))?
            .via?;
        if used == planned {
            return None;
        }
        let finding = Finding::refuse(
            Id::OtherGateway,
            format!("the guest uses the gateway {used}, not {planned}"),
        );
        Some(if nic.address.is_none() && !self.service_is_up {
            finding
                .because(format!(
                    "the router of a lease is followed only while {SERVICE} runs"
                ))
                .fix(Fix::from(command!["systemctl", "start", SERVICE]).and(self.reboot()))
        } else {
            finding
                .because("packets for the internet pass only to the gateway of its config, lease or policy")
                .fix(self.reboot())
        })
    }

    /// Returns the first fault found inside the guest. A wrong address or route is reported
    /// regardless of the probe results.
    pub fn in_guest(&self, is_cut_off: bool) -> Option<Finding> {
        let nic = self.uplink()?;
        if self.config(nic).is_some_and(|config| config.link_down) {
            let finding = Finding::refuse(Id::NoRoute, format!("net{} is disconnected", nic.index));
            return Some(finding.fix(self.change_nic(nic, &["link_down="], "link_down=0")));
        }
        // The address may be on a bridge or tunnel inside the guest.
        let is_indirect = self.guest.route.is_some_and(|route| route.nic.is_none());
        if (is_cut_off || !is_indirect)
            && let Some(finding) = self.address(nic)
        {
            return Some(finding);
        }
        if self.guest.route.is_none() && self.plan.egress != Egress::None {
            return Some(self.no_route(nic));
        }
        // Two gateway addresses may belong to one router, so report a mismatch only if the guest is
        // offline.
        if is_cut_off {
            self.other_gateway(nic)
        } else {
            None
        }
    }

    /// Returns the faults on the node that would drop packets which agentguard allows.
    ///
    /// `zone_fix` is given if the node uses NAT without a conntrack zone for `fwbr` bridges.
    pub fn on_node(&self, forwarding: &Forwarding, zone_fix: Option<Fix>) -> Vec<Finding> {
        let Some(nic) = self.uplink().and_then(|nic| self.config(nic)) else {
            return Vec::new();
        };
        let drops = foreign_drops(forwarding, &nic, self.environment).into_iter();
        let mut findings: Vec<_> = drops
            .map(|drop| Finding {
                severity: Severity::Refuse,
                ..drop
            })
            .collect();
        if let Some(fix) = zone_fix
            && nic.firewall
            && forwarding.filters_bridges
            && is_routed(&nic.bridge, nic.gateway, self.environment)
        {
            let message = format!(
                "firewall=1 on net{} breaks the node's NAT for {}",
                nic.index, nic.bridge
            );
            let because = "the fwbr bridges have no conntrack zone, so the container's packets leave untranslated";
            findings.push(Finding::refuse(Id::Nat, message).because(because).fix(fix));
        }
        findings
    }
}
