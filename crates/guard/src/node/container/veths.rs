//! Looks up the node-side ends of containers' veth pairs.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use agentguard_plan::model::facts::Link;
use agentguard_plan::model::plan::NetworkPlan;
use agentguard_pve::id::Vmid;

use crate::node::netlink::route::Rtnetlink;

/// Above this number of containers, one full dump is faster than a query for each container.
pub const DUMP_THRESHOLD: usize = 3;

/// One container's veths, each with its NIC number.
pub type Veths = Vec<(u8, Link)>;

pub fn of(vmid: Vmid) -> Result<Veths> {
    let mut links = Rtnetlink::open()?;
    let mut veths = Vec::new();
    for (nic, name) in (0..).zip(vmid.veths()) {
        if let Some(link) = links.link(&name)? {
            veths.push((nic, link));
        }
    }
    Ok(veths)
}

pub fn of_all(vmids: &[Vmid]) -> Result<BTreeMap<Vmid, Veths>> {
    if vmids.len() <= DUMP_THRESHOLD {
        return vmids.iter().map(|&vmid| Ok((vmid, of(vmid)?))).collect();
    }
    let mut links: BTreeMap<_, _> = Rtnetlink::open()?
        .links()?
        .into_iter()
        .map(|link| (link.name.clone(), link))
        .collect();
    let mut take_veths = |vmid: Vmid| {
        (0..)
            .zip(vmid.veths())
            .filter_map(|(nic, name)| Some((nic, links.remove(&name)?)))
            .collect()
    };
    Ok(vmids.iter().map(|&vmid| (vmid, take_veths(vmid))).collect())
}

/// Returns the planned NICs whose veths are up. Proxmox takes a veth down for `link_down=1`.
pub fn connected(plan: &NetworkPlan) -> Result<BTreeSet<u8>> {
    let mut links = Rtnetlink::open()?;
    let mut connected = BTreeSet::new();
    for nic in &plan.nics {
        if links
            .link(&plan.vmid.veth(nic.index))?
            .is_some_and(|veth| veth.up)
        {
            connected.insert(nic.index);
        }
    }
    Ok(connected)
}

pub fn indexes(veths: &Veths) -> Vec<u32> {
    veths.iter().map(|(_, link)| link.index).collect()
}

/// Returns the bytes that a running container has sent and received since it started, including
/// dropped traffic.
pub fn traffic(vmid: Vmid) -> Result<(u64, u64)> {
    let mut sent = 0;
    let mut received = 0;
    for (_, veth) in of(vmid)? {
        let counter = |name| {
            let text =
                std::fs::read_to_string(format!("/sys/class/net/{}/statistics/{name}", veth.name))?;
            anyhow::Ok(text.trim().parse::<u64>()?)
        };
        // The node's end receives what the container sends.
        sent += counter("rx_bytes")?;
        received += counter("tx_bytes")?;
    }
    Ok((sent, received))
}
