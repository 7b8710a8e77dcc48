//! What is true of each guarded container now. Changes nothing.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use serde::Serialize;

use crate::guard::apply;
use crate::guard::assess::Assessment;
use crate::guard::gather::{self, Container, Node};
use crate::guard::reconcile::spoils_plan;
use crate::judge::guest_firewall::switches_off;
use crate::judge::process::escapes_filter;
use crate::judge::snapshots::{Role, is_complete, taken_at};
use crate::model::event::Event;
use crate::model::name::Domain;
use crate::model::net::{AllowEntry, Inbound};
use crate::model::plan::{Egress, NetworkPlan};
use crate::node::container::lxc;
use crate::node::filter::counters::{self, Drops};
use crate::node::filter::inspect::{self, Condition};
use crate::node::filter::records::{Record, running};
use crate::node::log::journal;
use crate::node::netlink::nftables::Nftables;
use crate::node::netlink::route::Rtnetlink;
use crate::node::proxmox::pmxcfs;
use crate::pve::firewall::{GuestFirewall, NodeFirewall};
use crate::pve::id::Vmid;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Running,
    Stopped,
    /// It is on another node.
    Unknown,
}

/// What this node's kernel enforces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kernel {
    Confined,
    /// Confined, by rules that the policy or the config has moved on from.
    Outdated,
    CutOff,
    Unconfined,
    /// It is stopped.
    Idle,
    /// It is on another node.
    Unknown,
}

#[derive(Clone, Debug, Serialize)]
pub struct Status {
    pub vmid: Vmid,
    pub name: String,
    pub node: String,
    pub state: State,
    pub quarantined: bool,
    pub kernel: Kernel,
    /// Why Proxmox does not apply `VMID.fw`. Empty if it does.
    pub proxmox_layer_off: Vec<String>,
    /// These are of the rules in force while it runs here, and else of the policy.
    pub egress: Egress,
    pub domains: Vec<Domain>,
    #[serde(rename = "doors")]
    pub allow: Vec<AllowEntry>,
    pub inbound: Vec<Inbound>,
    pub waivers: Vec<String>,
    /// Packets since its start. None unless it runs here.
    pub blocked: Option<Drops>,
    pub last_snapshot: Option<String>,
    pub last_snapshot_time: Option<i64>,
    pub last_refusal: Option<Event>,
}

struct Observer {
    node: Node,
    firewall: NodeFirewall,
    nftables: Nftables,
    shared_is_intact: bool,
    running: BTreeSet<Vmid>,
    /// Those with a veth that the filter cannot see.
    escaping: BTreeSet<Vmid>,
    drops: BTreeMap<Vmid, Drops>,
}

impl Observer {
    fn is_in_force(&mut self, applied: &Record) -> Result<bool> {
        // The survey is older than a container that has started since.
        Ok((self.shared_is_intact && inspect::own(&mut self.nftables, applied)? == Condition::Intact)
            || apply::is_in_force(&mut Nftables::open()?, applied)?)
    }

    fn kernel(&mut self, container: &Container) -> Result<(Kernel, Option<NetworkPlan>)> {
        let vmid = container.vmid;
        let Some(applied) = running(vmid) else {
            return Ok((if self.running.contains(&vmid) { Kernel::Unconfined } else { Kernel::Idle }, None));
        };
        let wanted = Assessment::of_network(&self.node, container, &container.config.current)?;
        let kernel = if self.escaping.contains(&vmid) || !self.is_in_force(&applied)? {
            Kernel::Unconfined
        } else if applied.plan.nics.is_empty() {
            Kernel::CutOff
        } else if wanted.network != applied.plan || wanted.findings.iter().any(spoils_plan) {
            Kernel::Outdated
        } else {
            Kernel::Confined
        };
        Ok((kernel, Some(applied.plan)))
    }

    fn status(&mut self, node: String, container: &Container) -> Result<Status> {
        let (vmid, section, is_here) = (container.vmid, &container.config.current, node == self.node.name);
        let (kernel, plan) = if is_here { self.kernel(container)? } else { (Kernel::Unknown, None) };
        let state = match kernel {
            Kernel::Unknown => State::Unknown,
            Kernel::Idle => State::Stopped,
            _ => State::Running,
        };
        let mut off = switches_off(section, &self.firewall);
        if off.is_empty()
            && !GuestFirewall::read(container.firewall.as_deref().unwrap_or_default(), &self.firewall)
                .enabled()
        {
            off.push(format!("{vmid}.fw is switched off"));
        }
        let policy = self.node.policy.effective(vmid);
        let (egress, domains, allow, inbound) = match plan {
            Some(plan) => (plan.egress, plan.domains, plan.allow, plan.inbound),
            None => (policy.egress, policy.all_domains(), policy.allow, policy.inbound),
        };
        let ours = container
            .config
            .snapshots
            .iter()
            .filter(|(name, s)| Role::of(name) != Role::Other && is_complete(s));
        let last =
            ours.map(|(name, snapshot)| (taken_at(snapshot), Role::of(name) != Role::Base, name)).max();
        Ok(Status {
            vmid,
            name: section.get("hostname").unwrap_or_default().into(),
            node,
            state,
            quarantined: container.is_quarantined(),
            kernel,
            proxmox_layer_off: off,
            egress,
            domains,
            allow,
            inbound,
            waivers: policy.waive.iter().map(|waiver| format!("{}: {}", waiver.key, waiver.value)).collect(),
            blocked: (state == State::Running).then(|| self.drops.remove(&vmid).unwrap_or_default()),
            last_snapshot: last.map(|(.., name)| name.clone()),
            last_snapshot_time: last.and_then(|(time, ..)| time),
            last_refusal: is_here.then(|| journal::last_refusal(vmid)).flatten(),
        })
    }
}

/// Of one container, or of every guarded one in the cluster.
pub fn status(only: Option<Vmid>) -> Result<Vec<Status>> {
    let node = Node::gather()?;
    let is_elsewhere = |vmid| {
        anyhow::Ok(pmxcfs::guests()?.get(&vmid).is_some_and(|g| g.kind == "lxc" && g.node != node.name))
    };
    let mut containers = match only {
        Some(vmid) if !is_elsewhere(vmid)? => vec![(node.name.clone(), Container::guarded(vmid)?)],
        _ => gather::containers(|_| true)?,
    };
    containers
        .retain(|(_, container)| container.is_guarded() && only.is_none_or(|vmid| vmid == container.vmid));
    if let Some(vmid) = only {
        containers.first().with_context(|| format!("CT {vmid} is on another node, and not guarded"))?;
    }
    let (mut nftables, links) = (inspect::survey()?, Rtnetlink::open()?.links()?);
    let mut observer = Observer {
        firewall: node.firewall()?,
        node,
        running: lxc::running(),
        escaping: links
            .iter()
            .filter(|link| escapes_filter(link))
            .filter_map(|link| Vmid::of_veth(&link.name))
            .collect(),
        drops: counters::drops(&mut nftables)?,
        shared_is_intact: inspect::shared(&mut nftables)? == Condition::Intact,
        nftables,
    };
    containers.into_iter().map(|(node, container)| observer.status(node, &container)).collect()
}
