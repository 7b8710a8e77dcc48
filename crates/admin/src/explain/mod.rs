//! Gathers the facts that determine whether a connection is allowed. No packets are sent.

pub mod decision;
pub mod explanation;
pub(crate) mod network_state;

use anyhow::{Result, ensure};

use agentguard_guard::gather;
use agentguard_guard::node::container::lxc;
use agentguard_guard::node::filter::{counters, inspect, learned, records};
use agentguard_guard::node::netlink::nftables::Nftables;
use agentguard_guard::node::proxmox::layer;
use agentguard_guard::node::proxy;
use agentguard_plan::judge::assess::{Assessment, service_down};
use agentguard_plan::judge::facts::{Container, Node};
use agentguard_plan::model::event::refusal_reasons;
use agentguard_plan::model::facts::firewall_file;
use agentguard_plan::policy::EffectivePolicy;
use agentguard_plan::render::nft::GuestSet;
use agentguard_pve::firewall::GuestFirewall;
use agentguard_pve::id::Vmid;
use agentguard_pve::property::Nic;
use agentguard_sys::clock;

use network_state::NetworkState;

/// Gathers the facts under the active plan, or under the plan of the next start if the container
/// has none. In a dry run, `proposed` supplies the `allow`, `inbound` and domain entries.
pub fn situation(
    node: &Node,
    container: &Container,
    proposed: Option<&EffectivePolicy>,
) -> Result<NetworkState> {
    situation_at(node, container, proposed, clock::now())
}

/// Like [`situation`], with only the temporary entries that apply at `time`.
fn situation_at(
    node: &Node,
    container: &Container,
    proposed: Option<&EffectivePolicy>,
    time: i64,
) -> Result<NetworkState> {
    let vmid = container.vmid;
    let mut nftables = Nftables::open()?;
    let is_running = lxc::running().contains(&vmid);
    let section = if is_running {
        container.config.current.clone()
    } else {
        container.config.next_start()
    };
    let mut assessment = Assessment::of_network(node, container, &section);
    let is_unconfined = match records::running(vmid) {
        Some(record) => {
            assessment.network = record.plan.clone();
            !inspect::is_active(&mut nftables, &record)?
        }
        None => {
            ensure!(
                !assessment.is_untrusted(),
                "{}; see `agentguard check {vmid}`",
                refusal_reasons(&assessment.findings)
            );
            is_running
        }
    };
    if let Some(policy) = proposed {
        assessment.network.allow.clone_from(&policy.allow);
        assessment.network.inbound.clone_from(&policy.inbound);
        assessment.network.domains = policy.all_domains();
        assessment.network.temporary.clone_from(&policy.temporary);
    }

    let firewall = gather::firewall(node)?;
    let proxmox = layer::is_loaded(&firewall).then(|| {
        let file = if is_running && proposed.is_none() {
            container.firewall.clone().unwrap_or_default()
        } else {
            assessment.firewall_file(container)
        };
        let guest = GuestFirewall::read_at(&firewall_file(vmid), &file, &firewall);
        (firewall, guest)
    });
    let plan = assessment.network;
    Ok(NetworkState {
        node_name: node.name.clone(),
        environment: node.environment.clone(),
        nics: Nic::all_in(&section).collect(),
        is_unconfined: is_unconfined && proposed.is_none(),
        service_down: service_down(node, &plan),
        proxy_down: proxy::fault(vmid),
        admitted_ports: counters::admitted_ports(&mut nftables, &plan, time)?,
        dhcp_servers: counters::learned(&mut nftables, &plan, GuestSet::DhcpServer)?,
        leases: counters::learned(&mut nftables, &plan, GuestSet::Lease)?,
        admitted: counters::admitted(&mut nftables, &plan, time)?,
        admissions: learned::admissions(vmid),
        proxmox,
        plan: plan.at(time).into_owned(),
        stored_plan: plan,
    })
}

/// Like [`situation`], for the current state of the guarded container with this VMID.
pub fn situation_of(vmid: Vmid, proposed: Option<&EffectivePolicy>) -> Result<NetworkState> {
    situation(
        &gather::node()?,
        &gather::guarded_container(vmid)?,
        proposed,
    )
}
