//! Determines a container's resolvers, and checks that name resolution will work.

use std::net::{IpAddr, Ipv4Addr};

use agentguard_pve::container::ConfigSection;
use agentguard_pve::property::list;

use super::fixes;
use crate::command;
use crate::model::entries::AllowEntry;
use crate::model::facts::{NodeNetwork, ipv4};
use crate::model::finding::{Finding, Id};
use crate::model::plan::NetworkPlan;
use crate::model::text::join;
use crate::policy::EffectivePolicy;

/// Tailscale's resolver answers only on the machine that runs tailscaled.
const TAILNET_RESOLVER: Ipv4Addr = Ipv4Addr::new(100, 100, 100, 100);
/// The maximum number of name servers in `resolv.conf`.
const MAX_FORWARDERS: usize = 3;

/// Returns the container's and the node's resolvers, except those that a container cannot use.
pub(super) fn discovered(
    section: &ConfigSection,
    environment: &NodeNetwork,
) -> impl Iterator<Item = Ipv4Addr> {
    configured_resolvers(section, environment)
        .into_iter()
        .chain(environment.resolvers.iter().copied())
        .filter_map(usable_resolver)
}

/// Returns the resolvers that Proxmox writes into the container's `resolv.conf`.
fn configured_resolvers(section: &ConfigSection, environment: &NodeNetwork) -> Vec<IpAddr> {
    match section.get("nameserver") {
        Some(servers) => list(servers)
            .filter_map(|server| server.parse().ok())
            .collect(),
        None => environment.resolvers.clone(),
    }
}

/// Returns the resolvers to which the service forwards the container's queries. The service queries
/// from the node, so all of the node's resolvers work, including a stub on loopback.
pub(super) fn forwarders(
    section: &ConfigSection,
    policy: &EffectivePolicy,
    environment: &NodeNetwork,
    leased: &[Ipv4Addr],
) -> Vec<IpAddr> {
    let mut all = match &policy.dns {
        Some(named) => named.iter().copied().map(IpAddr::from).collect(),
        None if section.get("nameserver").is_some() => configured_resolvers(section, environment)
            .into_iter()
            .filter(|given| !given.is_loopback())
            .collect(),
        None => Vec::new(),
    };
    if all.is_empty() && policy.dns.is_none() {
        // The node may have no route to the leased resolvers, for example on a VLAN, so always
        // leave a slot for one of the node's.
        all.extend(
            leased
                .iter()
                .take(MAX_FORWARDERS - 1)
                .copied()
                .map(IpAddr::from),
        );
        let node_resolvers: Vec<_> = environment
            .resolvers
            .iter()
            .filter(|resolver| !all.contains(resolver))
            .collect();
        all.extend(node_resolvers);
    }
    all.truncate(MAX_FORWARDERS);
    all
}

/// Warns if a container with restricted egress cannot resolve any name.
pub(super) fn no_names(
    section: &ConfigSection,
    environment: &NodeNetwork,
    plan: &NetworkPlan,
) -> Option<Finding> {
    let given = configured_resolvers(section, environment);
    if plan.uses_service_dns() && !given.is_empty() && given.iter().all(IpAddr::is_ipv6) {
        let finding = Finding::warn(
            Id::NoResolver,
            "the container has only IPv6 resolvers, and its DNS is answered over IPv4",
        );
        return Some(finding.key("nameserver").fix(fixes::set_config(
            plan.vmid,
            "nameserver",
            "127.0.0.1",
        )));
    }
    if plan.egress.is_by_name() && plan.forwarders.is_empty() {
        let finding = Finding::warn(
            Id::NoResolver,
            "agentguard has no resolver to forward the container's DNS queries to, so no name will resolve",
        );
        return Some(
            finding
                .key("dns")
                .fix(fixes::set(plan.vmid, ["--dns"]).args([router_or("RESOLVER", plan)])),
        );
    }
    if plan.egress.is_allowlist() && plan.widest().domains.is_empty() && plan.secrets.is_empty() {
        let finding = Finding::warn(
            Id::NoDomains,
            "the `domains` list is empty, so the container has no internet",
        );
        return Some(finding.key("domains").fix(command![
            "agentguard",
            "allow",
            plan.vmid,
            "NAME"
        ]));
    }
    None
}

fn router_or(placeholder: &str, plan: &NetworkPlan) -> String {
    plan.nics
        .iter()
        .find_map(|nic| nic.gateway)
        .map_or(placeholder.into(), |gateway| gateway.to_string())
}

fn usable_resolver(address: IpAddr) -> Option<Ipv4Addr> {
    ipv4(address).filter(|address| {
        !address.is_loopback() && !address.is_unspecified() && *address != TAILNET_RESOLVER
    })
}

/// Warns if a container with full internet access cannot reach any of its resolvers.
pub(super) fn no_resolver(
    section: &ConfigSection,
    environment: &NodeNetwork,
    plan: &NetworkPlan,
    leased: &[Ipv4Addr],
) -> Option<Finding> {
    let given = configured_resolvers(section, environment);
    let reachable = |address: Ipv4Addr| {
        plan.allowed_destinations()
            .any(|entry| entry.covers(AllowEntry::dns(address.into())))
            || plan.local_net_of(address).is_none()
    };
    // A DHCP client replaces the configured resolvers with those of the lease. Only the `dns` key
    // can have excluded them.
    if let Some(first) = leased.first() {
        if leased.iter().copied().any(reachable) {
            return None;
        }
        let message = format!(
            "`dns` leaves out the resolver of its DHCP lease ({})",
            join(leased)
        );
        let all = join(plan.resolvers.iter().chain([first])).replace(' ', "");
        let fix = fixes::set(plan.vmid, ["--dns", &all]);
        return Some(Finding::warn(Id::NoResolver, message).key("dns").fix(fix));
    }
    if plan.nics.is_empty()
        || given
            .iter()
            .copied()
            .filter_map(usable_resolver)
            .any(reachable)
    {
        return None;
    }
    let better = plan
        .resolvers
        .first()
        .map_or("RESOLVER".into(), Ipv4Addr::to_string);
    let given = if given.is_empty() {
        "none".into()
    } else {
        join(given)
    };
    let unless = if plan.nics.iter().any(|nic| nic.address.is_none()) {
        ", unless DHCP gives it another"
    } else {
        ""
    };
    let finding = Finding::warn(
        Id::NoResolver,
        format!("the container cannot reach its configured resolver ({given}){unless}"),
    );
    Some(
        finding
            .key("nameserver")
            .fix(fixes::set_config(plan.vmid, "nameserver", better)),
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::samples::{STATIC, home, plan_in};

    const ALLOWLIST: &str = "[defaults]\negress = 'allowlist'\n";

    #[test]
    fn the_service_asks_the_policys_resolvers_else_the_containers_else_the_nodes() {
        let mut environment = home();
        environment.resolvers = vec!["127.0.0.53".parse().unwrap()];
        let asked = |config: &str, more: &str| {
            let (plan, findings) = plan_in(
                &environment,
                config,
                &format!("{ALLOWLIST}domains = ['a.example']\n{more}"),
            );
            assert_eq!(
                (plan.resolvers, plan.dhcp_resolver, findings),
                (vec![], false, vec![])
            );
            join(plan.forwarders)
        };
        let own = format!("{STATIC}nameserver: 10.0.0.53\n");
        assert_eq!(
            [
                asked(STATIC, ""),
                asked(&own, ""),
                asked(&own, "dns = ['10.0.0.1']")
            ],
            ["127.0.0.53", "10.0.0.53", "10.0.0.1"]
        );
    }
}
