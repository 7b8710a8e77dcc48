//! The transactions that load and remove a container's kernel rules.
//!
//! The syntax is what nft 1.0.6 accepts, and lists as text that it loads again.

mod chains;

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::model::plan::{NetworkPlan, PRIVATE};
use crate::model::text::join;
use crate::pve::id::Vmid;
use chains::Objects;

pub const TABLE: &str = "agentguard";
pub const FAMILIES: [&str; 3] = ["bridge", "inet", "netdev"];
pub const MAPS: [&str; 2] = ["from_ct", "to_ct"];
pub const BASE_CHAINS: [&str; 3] = ["from_guest", "to_guest", "link_local"];
/// The set and the chain of the `inet` table.
pub const VETHS: &str = "veths";
pub const UNBRIDGED: &str = "unbridged";
/// The ethertype of the frame that proves the filter: IEEE's first for local experiments.
pub const PROOF_ETHERTYPE: u16 = 0x88b5;
/// How many distinct blocked destinations the kernel remembers per container.
pub const MAX_TRIED: usize = 1024;

/// Why a packet was dropped. Each is a shared set that counts per veth.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Dropped {
    Denied,
    Forged,
    Ipv6,
    Unsolicited,
    Proof,
}

impl Dropped {
    pub const ALL: [Self; 5] = [Self::Denied, Self::Forged, Self::Ipv6, Self::Unsolicited, Self::Proof];

    pub fn set(self) -> &'static str {
        match self {
            Self::Denied => "denied",
            Self::Forged => "forged",
            Self::Ipv6 => "ipv6",
            Self::Unsolicited => "unsolicited",
            Self::Proof => "proof",
        }
    }
}

/// A set in which the rules remember something about a container.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Memory {
    /// Outgoing UDP flows, whose replies may come in.
    Flows,
    /// Peers that connected to an `inbound` port, and may be answered.
    Peers,
    /// Destinations that were denied, with a count each.
    Tried,
    Lease(u8),
    DhcpServer(u8),
    GatewayMac(u8),
}

impl Memory {
    pub fn set(self, vmid: Vmid) -> String {
        let suffix = match self {
            Self::Flows => "flows".into(),
            Self::Peers => "peers".into(),
            Self::Tried => "tried".into(),
            Self::Lease(nic) => format!("{nic}_lease"),
            Self::DhcpServer(nic) => format!("{nic}_dhcpd"),
            Self::GatewayMac(nic) => format!("{nic}_gateway"),
        };
        prefix(vmid) + &suffix
    }

    pub fn of_nic(nic: u8) -> [Self; 3] {
        [Self::Lease(nic), Self::DhcpServer(nic), Self::GatewayMac(nic)]
    }
}

/// Starts the name of every chain and set that belongs to one container.
pub fn prefix(vmid: Vmid) -> String {
    format!("c{vmid}_")
}

pub fn owner(name: &str) -> Option<Vmid> {
    name.strip_prefix('c')?.split_once('_')?.0.parse().ok()
}

/// The chain of the `netdev` table that sits on one veth.
pub fn ingress_chain(vmid: Vmid, nic: u8) -> String {
    format!("{}{nic}", prefix(vmid))
}

/// What the kernel holds of one container. nft cannot delete what is not there, nor replace a map's value.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Present {
    pub chains: BTreeSet<String>,
    pub sets: BTreeSet<String>,
    pub ingress_chains: BTreeSet<String>,
    /// For each map, the veth names in it.
    pub mapped: [Vec<String>; 2],
    pub in_veths: Vec<String>,
    pub counted: Vec<(Dropped, String)>,
}

fn quoted<'a>(veths: impl IntoIterator<Item = &'a String>) -> String {
    join(veths.into_iter().map(|veth| format!("\"{veth}\"")))
}

/// Takes the container out of the shared maps and empties its chains, so that nothing refers to anything.
fn detach(present: &Present) -> Vec<String> {
    let mapped = MAPS.iter().zip(&present.mapped).filter(|(_, veths)| !veths.is_empty());
    let elements =
        mapped.map(|(map, veths)| format!("delete element bridge {TABLE} {map} {{ {} }}", quoted(veths)));
    let chains = present.chains.iter().map(|chain| format!("flush chain bridge {TABLE} {chain}"));
    let ingress = present.ingress_chains.iter().map(|chain| format!("delete chain netdev {TABLE} {chain}"));
    elements.chain(chains).chain(ingress).collect()
}

fn reset_counts(present: &Present) -> impl Iterator<Item = String> {
    present
        .counted
        .iter()
        .map(|(why, veth)| format!("delete element bridge {TABLE} {} {{ \"{veth}\" }}", why.set()))
}

/// One transaction that replaces whatever is `present` with the plan.
///
/// `earlier` is the plan that the running container has had so far: what the rules have learned then stays.
/// `plugged` are the NICs whose veths exist, since a `netdev` chain needs its device.
pub fn load(plan: &NetworkPlan, present: &Present, earlier: Option<&NetworkPlan>, plugged: &[u8]) -> String {
    let vmid = plan.vmid;
    let Objects { sets, chains, entries } = Objects::of(plan);
    let mut script = vec![include_str!("shared.nft").to_owned()];
    script.push(format!("add element bridge {TABLE} private {{ {} }}", join(PRIVATE)));
    script.extend(detach(present));
    let unwanted = present.chains.iter().filter(|old| !chains.iter().any(|(name, _)| name == *old));
    script.extend(unwanted.map(|chain| format!("delete chain bridge {TABLE} {chain}")));
    let forgotten: Vec<String> = match earlier {
        None => present.sets.iter().cloned().collect(),
        Some(earlier) => {
            let replaced = plan
                .nics
                .iter()
                .filter(|nic| earlier.nics.iter().any(|old| old.index == nic.index && old.mac != nic.mac));
            let sets = replaced.flat_map(|nic| Memory::of_nic(nic.index)).map(|memory| memory.set(vmid));
            sets.filter(|set| present.sets.contains(set)).collect()
        }
    };
    script.extend(forgotten.iter().map(|set| format!("delete set bridge {TABLE} {set}")));
    script.extend(reset_counts(present).filter(|_| earlier.is_none()));

    script.push(format!("table bridge {TABLE} {{"));
    script.extend(sets.iter().map(|(name, definition)| format!("\tset {name} {{ {definition}; }}")));
    script.extend(
        chains.iter().map(|(name, rules)| format!("\tchain {name} {{\n\t\t{}\n\t}}", rules.join("\n\t\t"))),
    );
    script.push("}".into());

    let veths: Vec<_> = vmid.veths().collect();
    for (side, map) in MAPS.iter().enumerate() {
        let verdict = |veth: &String| {
            let chains =
                entries.iter().find(|(name, _)| name == veth).and_then(|(_, chains)| chains.get(side));
            format!("\"{veth}\" : {}", chains.map_or("drop".into(), |chain| format!("goto {chain}")))
        };
        script.push(format!("add element bridge {TABLE} {map} {{ {} }}", join(veths.iter().map(verdict))));
    }
    script.push(format!("add element inet {TABLE} {VETHS} {{ {} }}", quoted(&veths)));
    // Frames to 01:80:c2:00:00:0e skip every bridge hook, yet teach the bridge their source address.
    for &nic in plugged {
        let (chain, veth) = (ingress_chain(vmid, nic), vmid.veth(nic));
        script.push(format!(
            "add chain netdev {TABLE} {chain} {{ type filter hook ingress device \"{veth}\" priority -500; }}"
        ));
        script.push(format!(
            "add rule netdev {TABLE} {chain} ether daddr & ff:ff:ff:ff:ff:f0 == 01:80:c2:00:00:00 drop"
        ));
    }
    script.join("\n") + "\n"
}

/// One transaction that removes whatever is `present`.
pub fn remove(present: &Present) -> String {
    let mut script = detach(present);
    script.extend(present.chains.iter().map(|chain| format!("delete chain bridge {TABLE} {chain}")));
    script.extend(present.sets.iter().map(|set| format!("delete set bridge {TABLE} {set}")));
    script.extend(reset_counts(present));
    if !present.in_veths.is_empty() {
        script.push(format!("delete element inet {TABLE} {VETHS} {{ {} }}", quoted(&present.in_veths)));
    }
    script.join("\n") + "\n"
}

/// Removes the tables, whether they exist or not.
pub fn remove_tables() -> String {
    FAMILIES.map(|family| format!("add table {family} {TABLE}\ndelete table {family} {TABLE}\n")).concat()
}

/// The container's chains in the `bridge` table.
pub fn chain_names(plan: &NetworkPlan) -> impl Iterator<Item = String> {
    Objects::of(plan).chains.into_iter().map(|(name, _)| name)
}
