//! Gathers what `explain` judges. Sends nothing.

use std::net::Ipv4Addr;

use anyhow::Result;

use crate::guard::gather;
use crate::judge::assess::{Assessment, service_down};
use crate::judge::explain::{self, Flow, Layer};
use crate::judge::facts::{Container, Node};
use crate::model::event::reasons;
use crate::model::facts::firewall_file;
use crate::model::name::Name;
use crate::model::plan::NetworkPlan;
use crate::node::container::lxc;
use crate::node::filter::{counters, inspect, records};
use crate::node::netlink::nftables::Nftables;
use crate::pve::firewall::{GuestFirewall, Reach, State};
use crate::pve::id::Vmid;
use crate::pve::property::Nic;
use crate::render::nft::GuestSet;

/// The plan in force, or that of the next start; and whether the container runs without it.
pub fn plan_of(node: &Node, container: &Container) -> Result<(NetworkPlan, bool)> {
    let vmid = container.vmid;
    if let Some(record) = records::running(vmid) {
        let in_force = inspect::is_in_force(&mut Nftables::open()?, &record)?;
        return Ok((record.plan, !in_force));
    }
    let assessment = Assessment::of_network(node, container, &container.config.next_start());
    anyhow::ensure!(
        !assessment.is_spoiled(),
        "{}; see `agentguard check {vmid}`",
        reasons(&assessment.findings)
    );
    Ok((assessment.network, lxc::running().contains(&vmid)))
}

fn unless(unconfined: bool, vmid: Vmid, ours: Layer) -> Layer {
    let because = format!("it runs without its rules; run: agentguard enable {vmid}");
    if unconfined { Layer { reach: Reach::new(State::Open, because), ..ours } } else { ours }
}

/// Only our layer knows names. Nothing is looked up.
pub fn explain_name(vmid: Vmid, name: &Name) -> Result<Vec<Layer>> {
    let node = gather::node()?;
    let (plan, unconfined) = plan_of(&node, &gather::guarded_container(vmid)?)?;
    let mut ours = explain::name(&plan, name);
    if let Some(because) = service_down(&node, &plan).and_then(|finding| finding.because) {
        ours.reach = Reach::new(State::Blocked, because);
    }
    Ok(vec![unless(unconfined, vmid, ours)])
}

/// The layers that the connection meets, ours first.
pub fn explain(vmid: Vmid, flow: Flow) -> Result<Vec<Layer>> {
    let node = gather::node()?;
    let container = gather::guarded_container(vmid)?;
    let mut nftables = Nftables::open()?;
    let (plan, unconfined) = plan_of(&node, &container)?;
    let dhcp_servers = counters::learned(&mut nftables, &plan, GuestSet::DhcpServer)?;
    let admitted = counters::addresses(&mut nftables, vmid, GuestSet::Admitted)?.contains(&flow.peer);
    let mut layers = vec![unless(unconfined, vmid, explain::kernel(&plan, flow, &dhcp_servers, admitted))];
    let firewall = gather::firewall(&node)?;
    if !firewall.enabled() {
        return Ok(layers);
    }
    let runs = lxc::running().contains(&vmid);
    let section = if runs { container.config.current.clone() } else { container.config.next_start() };
    let Some(nic) = explain::nic_for(&plan, flow.peer) else {
        return Ok(layers);
    };
    let Some(config) =
        section.keys.get(&format!("net{}", nic.index)).and_then(|entry| Nic::parse(entry).ok())
    else {
        return Ok(layers);
    };
    // Before its first lease, any address of the subnet has to stand in for its own.
    let leases = counters::learned(&mut nftables, &plan, GuestSet::Lease)?;
    let leased = leases.into_iter().find(|lease| nic.subnet.is_none_or(|subnet| subnet.contains(*lease)));
    let own =
        nic.address.or(leased).or(nic.subnet.map(|subnet| subnet.first())).unwrap_or(Ipv4Addr::UNSPECIFIED);
    if config.firewall {
        let file = if runs {
            container.firewall.unwrap_or_default()
        } else {
            Assessment::of_network(&node, &container, &section).firewall_file(&container)
        };
        layers.push(explain::guest(
            &GuestFirewall::read_at(&firewall_file(vmid), &file, &firewall),
            nic,
            own,
            flow,
        ));
    }
    if !flow.inbound && node.around.is_own(flow.peer.into()) {
        layers.push(explain::host(&firewall, &config.bridge, own, flow));
    }
    Ok(layers)
}
