//! Renders the nft transactions that load and remove a container's rules.

use std::collections::{BTreeMap, BTreeSet};

use super::builder::NftObjects;
use super::hooks;
use super::layout::Layout;
use super::names::{Dropped, GuestSet, MAPS, TABLE, VETHS};
use crate::model::learned::LearnedState;
use crate::model::plan::NetworkPlan;
use crate::model::temporary::Admission;
use crate::model::text::join;

/// The objects of one container that are currently in the kernel. Scripts need to know them,
/// because nft can neither delete a missing object nor replace a map's value.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LoadedObjects {
    pub chains: BTreeSet<String>,
    pub sets: BTreeSet<String>,
    pub hook_chains: BTreeSet<String>,
    /// For each map, the veth names in it.
    pub mapped: [Vec<String>; 2],
    pub in_veths: Vec<String>,
    pub counted: Vec<(Dropped, String)>,
}

fn quoted<'a>(veths: impl IntoIterator<Item = &'a String>) -> String {
    join(veths.into_iter().map(|veth| format!("\"{veth}\"")))
}

/// Returns commands that remove the container from the shared maps and flush its chains, so that no
/// references between its objects remain.
fn detach(family: &str, present: &LoadedObjects) -> Vec<String> {
    let mapped = MAPS
        .iter()
        .zip(&present.mapped)
        .filter(|(_, veths)| !veths.is_empty());
    let elements = mapped.map(|(map, veths)| {
        format!(
            "delete element bridge {TABLE} {map} {{ {} }}",
            quoted(veths)
        )
    });
    let chains = present
        .chains
        .iter()
        .map(|chain| format!("flush chain {family} {TABLE} {chain}"));
    let hooks = present
        .hook_chains
        .iter()
        .map(|chain| format!("delete chain netdev {TABLE} {chain}"));
    elements.chain(chains).chain(hooks).collect()
}

fn reset_counts(family: &str, present: &LoadedObjects) -> impl Iterator<Item = String> {
    present.counted.iter().map(move |(reason, veth)| {
        format!(
            "delete element {family} {TABLE} {} {{ \"{veth}\" }}",
            reason.set()
        )
    })
}

/// A transaction that replaces the objects in `present` with the rules for `plan`.
pub struct LoadTransaction<'a> {
    pub layout: Layout,
    pub plan: &'a NetworkPlan,
    pub present: LoadedObjects,
    /// The plan that the running container had until now. The state that its rules have learned is
    /// preserved.
    pub previous_plan: Option<&'a NetworkPlan>,
    /// The NICs whose veths exist.
    pub plugged: Vec<u8>,
    pub remembered: LearnedState,
}

impl LoadTransaction<'_> {
    /// Returns whether this set is in the kernel and its contents are still valid.
    fn keeps(&self, set: &str) -> bool {
        let vmid = self.plan.vmid;
        let mut stale = Vec::from(GuestSet::for_names(None));
        for until in self.plan.name_deadlines() {
            stale.extend(GuestSet::for_names(Some(until)));
        }
        for new in &self.plan.nics {
            let index = new.index;
            let Some(old) = self
                .previous_plan
                .and_then(|plan| plan.nics.iter().find(|old| old.index == index))
            else {
                continue;
            };
            if !new.keeps_lease_of(old) {
                stale.extend([GuestSet::Lease(index), GuestSet::DhcpServer(index)]);
            }
            if !new.keeps_gateway_of(old) {
                stale.push(GuestSet::GatewayMac(index));
            }
        }
        self.previous_plan.is_some()
            && self.present.sets.contains(set)
            && !stale.iter().any(|kind| kind.set(vmid) == set)
    }

    /// Returns the set elements for the addresses that earlier DNS lookups admit under this plan.
    fn admitted(&self) -> Vec<(GuestSet, String)> {
        let plan = self.plan;
        let mut left = BTreeMap::new();
        for entry in self
            .remembered
            .addresses
            .iter()
            .filter(|entry| plan.local_net_of(entry.address).is_none())
        {
            for Admission { until, port } in plan.admissions_of(&entry.name) {
                let longest: &mut u64 = left.entry((until, entry.address, port)).or_default();
                *longest = entry
                    .until
                    .saturating_sub(self.remembered.now)
                    .max(*longest);
            }
        }
        let mut elements: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for ((until, address, port), left) in left {
            let [whole, on_ports, busy, busy_ports] = GuestSet::for_names(until);
            let (admitted, in_use, key) = match port {
                None => (whole, busy, address.to_string()),
                Some(port) => (on_ports, busy_ports, format!("{address} . {port}")),
            };
            if left > 0 {
                let element = format!("{key} timeout {left}s");
                elements.entry(admitted).or_default().push(element);
            }
            elements.entry(in_use).or_default().push(key);
        }
        let joined = elements.into_iter().map(|(set, all)| (set, join(all)));
        joined.collect()
    }

    /// Returns the elements to restore in each set that is recreated.
    fn restored(&self) -> Vec<(GuestSet, String)> {
        let plan = self.plan;
        let mut sets = Vec::new();
        for nic in &plan.nics {
            for learned in &self.remembered.nics {
                if nic.address.is_none() && nic.keeps_lease_of(&learned.nic) {
                    let leases = learned
                        .leases
                        .iter()
                        .filter(|lease| !plan.never_leased.contains(lease));
                    sets.push((
                        GuestSet::Lease(nic.index),
                        join(leases.map(|lease| format!("{:#x}", lease.to_bits()))),
                    ));
                    sets.push((GuestSet::DhcpServer(nic.index), join(&learned.dhcp_servers)));
                }
                if nic.gateway.is_some() && nic.keeps_gateway_of(&learned.nic) {
                    sets.push((GuestSet::GatewayMac(nic.index), join(&learned.gateway_macs)));
                }
            }
        }
        let widest = plan.widest();
        let sessions = self
            .remembered
            .sessions
            .iter()
            .filter(|session| widest.admits_session(**session));
        sets.push((
            GuestSet::Peers,
            join(sessions.map(|session| {
                format!(
                    "{} . tcp . {} . {}",
                    session.peer.ip(),
                    session.peer.port(),
                    session.own_port
                )
            })),
        ));
        sets.extend(self.admitted());
        sets.retain(|(kind, elements)| !elements.is_empty() && !self.keeps(&kind.set(plan.vmid)));
        sets
    }

    /// Renders the transaction. It requires the objects of [`super::shared`], either earlier in the
    /// same transaction or in the kernel.
    pub fn script(&self) -> String {
        let family = self.layout.family();
        let present = &self.present;
        let vmid = self.plan.vmid;
        let NftObjects {
            sets,
            chains,
            entries,
        } = NftObjects::of(self.plan);
        let mut script = detach(family, present);
        let unwanted = present
            .chains
            .iter()
            .filter(|old| !chains.iter().any(|(name, _)| name == *old));
        script.extend(unwanted.map(|chain| format!("delete chain {family} {TABLE} {chain}")));
        let is_wanted = |set: &String| sets.iter().any(|(name, _)| name == set);
        let forgotten = present
            .sets
            .iter()
            .filter(|set| !self.keeps(set) || !is_wanted(set));
        script.extend(forgotten.map(|set| format!("delete set {family} {TABLE} {set}")));
        if self.previous_plan.is_none() {
            script.extend(reset_counts(family, present));
        }

        script.push(format!("table {family} {TABLE} {{"));
        let restored: BTreeMap<_, _> = self
            .restored()
            .into_iter()
            .map(|(kind, all)| (kind.set(vmid), all))
            .collect();
        for (name, definition) in &sets {
            let elements = restored
                .get(name)
                .map(|all| format!(" elements = {{ {all} }};"))
                .unwrap_or_default();
            script.push(format!("\tset {name} {{ {definition};{elements} }}"));
        }
        for (name, rules) in &chains {
            script.push(format!(
                "\tchain {name} {{\n\t\t{}\n\t}}",
                rules.join("\n\t\t")
            ));
        }
        script.push("}".into());

        let veths: Vec<_> = vmid.veths().collect();
        for (side, map) in MAPS.iter().enumerate() {
            let verdict = |(nic, veth): (u8, &String)| match entries
                .iter()
                .find(|chains| chains.nic == nic && self.layout == Layout::Bridge)
            {
                Some(chains) => format!(
                    "\"{veth}\" : goto {}",
                    [&chains.from_guest, &chains.to_guest][side]
                ),
                None => format!("\"{veth}\" : drop"),
            };
            let elements = join((0..).zip(&veths).map(verdict));
            script.push(format!("add element bridge {TABLE} {map} {{ {elements} }}"));
        }
        script.push(format!(
            "add element inet {TABLE} {VETHS} {{ {} }}",
            quoted(&veths)
        ));
        script.extend(hooks::commands(self.layout, vmid, &entries, &self.plugged));
        script.join("\n") + "\n"
    }
}

/// Returns a transaction that removes all objects in `present`.
pub fn remove(layout: Layout, present: &LoadedObjects) -> String {
    let family = layout.family();
    let mut script = detach(family, present);
    script.extend(
        present
            .chains
            .iter()
            .map(|chain| format!("delete chain {family} {TABLE} {chain}")),
    );
    script.extend(
        present
            .sets
            .iter()
            .map(|set| format!("delete set {family} {TABLE} {set}")),
    );
    script.extend(reset_counts(family, present));
    if !present.in_veths.is_empty() {
        script.push(format!(
            "delete element inet {TABLE} {VETHS} {{ {} }}",
            quoted(&present.in_veths)
        ));
    }
    script.join("\n") + "\n"
}
