//! Brings a container's rules in line with its config and the policy, between its starts.

use std::time::Duration;

use anyhow::Result;

use super::apply::{is_in_force, load_rules, write_firewall};
use super::assess::Assessment;
use super::gather::{Container, Node};
use crate::model::event::Kind;
use crate::model::finding::{Finding, Id};
use crate::model::plan::NetworkPlan;
use crate::node::container::lxc::{self, Init};
use crate::node::container::{solicit, veths};
use crate::node::dns::intercept;
use crate::node::filter::counters;
use crate::node::filter::load::Job;
use crate::node::filter::records::{ContainerLock, running};
use crate::node::host::service;
use crate::node::log::journal;
use crate::node::netlink::nftables::Nftables;
use crate::pve::id::Vmid;
use crate::render::nft::GuestSet;
use crate::sys::files;

/// A container's lock, and its first process if it runs.
pub struct Locked {
    pub held: ContainerLock,
    pub init: Option<Init>,
}

impl Locked {
    pub fn take(vmid: Vmid) -> Result<Self> {
        let found = unrecorded_init(vmid)?;
        Ok(Self::new(ContainerLock::take(vmid)?, found))
    }

    /// None if someone else held the lock all that time.
    pub fn within(vmid: Vmid, limit: Duration) -> Result<Option<Self>> {
        let found = unrecorded_init(vmid)?;
        Ok(ContainerLock::within(vmid, limit)?.map(|held| Self::new(held, found)))
    }

    fn new(held: ContainerLock, found: Option<Init>) -> Self {
        let init =
            running(held.vmid).and_then(|applied| applied.init).or(found.filter(|init| init.is_alive()));
        Self { held, init }
    }
}

/// Not under the lock: LXC's monitor may be waiting for a hook that is waiting for it.
fn unrecorded_init(vmid: Vmid) -> Result<Option<Init>> {
    if running(vmid).is_none() && lxc::running().contains(&vmid) { Init::find(vmid) } else { Ok(None) }
}

/// The findings that say the plan itself cannot be trusted. A refused NIC is just left out of it.
pub fn spoils_plan(finding: &Finding) -> bool {
    finding.refuses() && matches!(finding.id, Id::Policy | Id::Hostname | Id::Clone | Id::Mark)
}

pub struct Reconciled {
    /// The plan that is in force, or would be.
    pub plan: NetworkPlan,
    /// With any that [`spoils_plan`], the last good rules stayed.
    pub findings: Vec<Finding>,
}

pub fn reconcile(locked: &Locked, node: &Node) -> Result<Reconciled> {
    let vmid = locked.held.vmid;
    let container = Container::gather(vmid)?;
    let Assessment { findings, policy, network, .. } =
        Assessment::of_network(node, &container, &container.config.current)?;
    if findings.iter().any(spoils_plan) {
        let (last_good, chain) = running(vmid).map(|applied| (applied.plan, applied.chain)).unzip();
        let plan = last_good.filter(|_| !network.quarantined).unwrap_or(network.without_nics());
        enforce(locked, &plan, chain.flatten())?;
        return Ok(Reconciled { plan, findings });
    }
    enforce(locked, &network, policy.chain)?;
    write_firewall(&network)?;
    Ok(Reconciled { plan: network, findings })
}

/// Puts the plan in force on a running container, unless it is.
pub fn enforce(locked: &Locked, plan: &NetworkPlan, chain: Option<String>) -> Result<()> {
    let (vmid, Some(init)) = (plan.vmid, locked.init) else { return Ok(()) };
    let earlier = running(vmid);
    let unchanged = earlier.as_ref().filter(|earlier| earlier.plan == *plan);
    if let Some(earlier) = unchanged
        && is_in_force(&mut Nftables::open()?, earlier)?
        && earlier.veths == veths::indexes(&veths::of(vmid)?)
    {
        return locked.held.annotate(Some(init), chain);
    }
    let (is_new, earlier) = (unchanged.is_none(), earlier.map(|earlier| earlier.plan));
    load_rules(&locked.held, Job { plan: plan.clone(), earlier, init: Some(init), chain })?;
    if is_new {
        journal::record(vmid, Kind::Policy, &format!("now in force: {}", plan.summary()));
    }
    // The guest can fail this, by taking its link down. Its own traffic then teaches the rules.
    let _ = relearn(plan, init);
    await_dns(plan, init);
    Ok(())
}

/// Gives the service a moment to take over the container's DNS. False if it needs that and does not get it.
pub fn await_dns(plan: &NetworkPlan, init: Init) -> bool {
    !plan.is_served()
        || (service::is_up() && intercept::is_in_place(init, Duration::from_secs(2)).unwrap_or(false))
}

/// Asks for what the rules do not know yet: the gateway's MAC address, and the lease.
pub fn relearn(plan: &NetworkPlan, init: Init) -> Result<()> {
    let mut nftables = Nftables::open()?;
    for (index, veth) in veths::of(plan.vmid)? {
        let Some(nic) = plan.nics.iter().find(|nic| nic.index == index) else { continue };
        if let Some(gateway) = nic.gateway
            && nftables.elements(&GuestSet::GatewayMac(index).set(plan.vmid))?.is_empty()
        {
            solicit::ask_gateway(init, &veth, nic, gateway)?;
        }
        if nic.address.is_none()
            && let Some(wish) = solicit::claimed_address(init, &veth)?
            && !counters::addresses(&mut nftables, plan.vmid, GuestSet::Lease(index))?.contains(&wish)
        {
            solicit::ask_dhcp_server(init, &veth, nic, wish)?;
        }
    }
    Ok(())
}

/// Waits until the address that each DHCP NIC uses is one that its rules accept. False if that took too long.
pub fn await_leases(plan: &NetworkPlan, init: Init, limit: Duration) -> Result<bool> {
    let mut nftables = Nftables::open()?;
    let mut dynamic = veths::of(plan.vmid)?;
    dynamic.retain(|(index, _)| plan.nics.iter().any(|nic| nic.index == *index && nic.address.is_none()));
    let all_leased = || {
        let leases = counters::learned(&mut nftables, plan, GuestSet::Lease)?;
        for (_, veth) in &dynamic {
            if !solicit::claimed_address(init, veth)?.is_some_and(|address| leases.contains(&address)) {
                return Ok(None);
            }
        }
        Ok(Some(()))
    };
    Ok(files::poll(limit, all_leased)?.is_some())
}
