//! Primes newly loaded rules, which need the gateway's MAC address, the DHCP lease and the
//! service's DNS before traffic can flow.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use agentguard_plan::judge::facts::Container;
use agentguard_plan::model::plan::NetworkPlan;
use agentguard_plan::render::nft::GuestSet;
use agentguard_pve::property::Nic;
use agentguard_sys::files;

use crate::node::container::lxc::Init;
use crate::node::container::{dns_intercept, solicit, veths};
use crate::node::filter::{counters, learned, leases, records};
use crate::node::host::service;
use crate::node::netlink::nftables::Nftables;
use crate::node::netlink::route::Rtnetlink;

/// Waits briefly for the service to intercept the container's DNS queries. Returns `false` if the
/// plan requires interception and it is not in place.
pub fn await_dns(plan: &NetworkPlan, init: Init) -> bool {
    !plan.uses_service_dns()
        || (service::is_running()
            && dns_intercept::wait_until_active(init, Duration::from_secs(2)).unwrap_or(false))
}

/// Sends ARP and DHCP requests so that the rules learn the gateway's MAC address and the lease,
/// which they may not have yet.
pub fn relearn(plan: &NetworkPlan, init: Init) -> Result<()> {
    let mut nftables = Nftables::open()?;
    for (index, veth) in veths::of(plan.vmid)? {
        let Some(nic) = plan.nics.iter().find(|nic| nic.index == index) else {
            continue;
        };
        // An ARP request for a DHCP NIC has no sender address. The node answers such a request on
        // every interface, so the firewall bridge's MAC address would replace the gateway's in the
        // guest. If the node is the gateway, skip the request: `seed_gateways` adds the address.
        if let Some(gateway) = nic.gateway
            && learned::local_gateway_mac(nic)?.is_none()
        {
            solicit::send_arp_request(init, &veth, nic, gateway)?;
        }
        if nic.address.is_none()
            && let Some(claimed) = solicit::claimed_address(init, &veth)?
        {
            let is_accepted =
                counters::addresses(&mut nftables, plan.vmid, GuestSet::Lease(index))?
                    .contains(&claimed);
            let lacks_options = service::is_running() && leases::of_nic(plan.vmid, nic).is_none();
            if !is_accepted || lacks_options {
                solicit::send_dhcp_discover(init, &veth, nic, claimed)?;
            }
        }
    }
    learned::seed_gateways(&mut nftables, plan)
}

/// Queries the DHCP server for each NIC that uses DHCP. Used when a lease renewal may have been
/// missed.
pub fn request_leases(plan: &NetworkPlan, init: Init) -> Result<()> {
    for (index, veth) in veths::of(plan.vmid)? {
        if let Some(nic) = plan
            .nics
            .iter()
            .find(|nic| nic.index == index && nic.address.is_none())
            && let Some(claimed) = solicit::claimed_address(init, &veth)?
        {
            solicit::send_dhcp_discover(init, &veth, nic, claimed)?;
        }
    }
    Ok(())
}

/// Waits until the rules accept the current address of every DHCP NIC. Returns `false` on timeout.
pub fn await_leases(plan: &NetworkPlan, init: Init, limit: Duration) -> Result<bool> {
    let mut nftables = Nftables::open()?;
    let mut dynamic = veths::of(plan.vmid)?;
    dynamic.retain(|(index, _)| {
        plan.nics
            .iter()
            .any(|nic| nic.index == *index && nic.address.is_none())
    });
    let all_leased = || {
        let leases = counters::learned(&mut nftables, plan, GuestSet::Lease)?;
        for (_, veth) in &dynamic {
            if !solicit::claimed_address(init, veth)?
                .is_some_and(|address| leases.contains(&address))
            {
                return Ok(None);
            }
        }
        Ok(Some(()))
    };
    Ok(files::poll(limit, all_leased)?.is_some())
}

/// Waits until a container that has just started can use its network. Returns `false` on timeout.
pub fn await_network(container: &Container, limit: Duration) -> Result<bool> {
    let vmid = container.vmid;
    let stopped =
        || format!("the container has stopped again; see `journalctl -u pve-container@{vmid}`");
    let record = records::running(vmid).with_context(stopped)?;
    let init = record.init.with_context(stopped)?;
    let nics = Nic::all_in(&container.config.current);
    let nics: Vec<_> = nics
        .filter(|nic| !nic.link_down && nic.may_have_gateway())
        .collect();
    if nics.is_empty() {
        return Ok(true);
    }
    let mut plan = record.plan;
    plan.nics
        .retain(|planned| nics.iter().any(|nic| nic.index == planned.index));
    let mut network = init.in_network_namespace(Rtnetlink::open)?;
    let is_ready = || {
        ensure!(init.is_alive(), stopped());
        let has_route = network
            .routes()?
            .iter()
            .any(|route| route.to.is_ipv4() && route.to.prefix() == 0);
        Ok((has_route && await_leases(&plan, init, Duration::ZERO)?).then_some(()))
    };
    Ok(files::poll(limit, is_ready)?.is_some())
}
