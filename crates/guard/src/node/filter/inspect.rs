//! Inspects agentguard's rules in the kernel, and checks that they still match what was loaded.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash, Hasher};

use anyhow::Result;

use agentguard_plan::model::plan::NetworkPlan;
use agentguard_plan::render::nft::{
    self, BASE_CHAINS, Dropped, Layout, LoadTransaction, LoadedObjects, MAPS, PRIVATE_SET,
    SHUTTER_TABLE, UNBRIDGED, VETHS,
};
use agentguard_pve::id::Vmid;

use super::records::{Record, RulesetLock};
use crate::node::netlink::nftables::{Nftables, TableFamily};
use crate::node::netlink::set_key::SetKey;
use crate::node::netlink::shutter::Shutter;
use crate::state::Location;

/// The shared sets that have an element for each veth name.
const PER_VETH: [(TableFamily, &str); 3] = [
    (TableFamily::Bridge, MAPS[0]),
    (TableFamily::Bridge, MAPS[1]),
    (TableFamily::Inet, VETHS),
];

/// Opens a connection for inspecting many containers. It caches each shared set, and so does not
/// see later changes to them.
pub fn open_cached() -> Result<Nftables> {
    let mut nftables = Nftables::open()?;
    let counters = Dropped::ALL.map(|reason| (nftables.filter_family(), reason.set()));
    for (family, set) in PER_VETH.into_iter().chain(counters) {
        nftables.read_ahead(family, set)?;
    }
    Ok(nftables)
}

/// Returns the containers that have chains in the kernel.
pub fn loaded(nftables: &mut Nftables) -> Result<BTreeSet<Vmid>> {
    let chains = nftables.chain_names(nftables.filter_family())?;
    Ok(chains
        .iter()
        .filter_map(|chain| nft::owner(chain))
        .collect())
}

/// Returns true if the tables are active and a base chain has rules. This check is fast, but does
/// not detect changes to individual rules.
pub fn is_hooked(nftables: &mut Nftables) -> Result<bool> {
    Ok(nftables.table_is_active(nftables.filter_family())?
        && nftables.table_is_active(TableFamily::Bridge)?
        && !nftables
            .rules(TableFamily::Bridge, BASE_CHAINS[0])?
            .is_empty())
}

/// Returns true if the shutter or any other table of agentguard exists, even a dormant one.
pub fn has_any_table() -> Result<bool> {
    let mut nftables = Nftables::open()?;
    for family in [TableFamily::Bridge, TableFamily::Inet, TableFamily::Netdev] {
        if nftables.table_exists(family)? {
            return Ok(true);
        }
    }
    Nftables::open_table(SHUTTER_TABLE)?.table_exists(TableFamily::Bridge)
}

/// Returns true if the verdict map has an entry for this veth, so that its frames pass through the
/// rules.
pub fn is_mapped(nftables: &mut Nftables, veth: &str) -> Result<bool> {
    Ok(nftables
        .element(TableFamily::Bridge, MAPS[0], &SetKey::interface(veth))?
        .is_some())
}

/// Returns the chains, sets and shared set elements that each container has in the kernel.
pub fn present(nftables: &mut Nftables, vmids: &[Vmid]) -> Result<BTreeMap<Vmid, LoadedObjects>> {
    let mut all: BTreeMap<_, _> = vmids
        .iter()
        .map(|&vmid| (vmid, LoadedObjects::default()))
        .collect();
    let mut sort = |names: Vec<String>, into: fn(&mut LoadedObjects) -> &mut BTreeSet<String>| {
        // Skip unusual names, because they are inserted into an nft script and another program may
        // have created them.
        for name in names
            .into_iter()
            .filter(|name| name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_'))
        {
            nft::owner(&name)
                .and_then(|vmid| all.get_mut(&vmid))
                .map(|present| into(present).insert(name));
        }
    };
    let family = nftables.filter_family();
    let (hooks, mut chains): (Vec<_>, _) = nftables
        .chain_names(TableFamily::Netdev)?
        .into_iter()
        .partition(|name| nft::is_hook_chain(name));
    if family == TableFamily::Bridge {
        chains = nftables.chain_names(family)?;
    }
    sort(chains, |present| &mut present.chains);
    sort(nftables.set_names()?, |present| &mut present.sets);
    sort(hooks, |present| &mut present.hook_chains);
    for (vmid, present) in &mut all {
        for veth in vmid.veths() {
            let mut holds = |family, set| {
                nftables
                    .element(family, set, &SetKey::interface(&veth))
                    .map(|found| found.map(|_| veth.clone()))
            };
            for (map, mapped) in MAPS.iter().zip(&mut present.mapped) {
                mapped.extend(holds(TableFamily::Bridge, map)?);
            }
            present.in_veths.extend(holds(TableFamily::Inet, VETHS)?);
            for reason in Dropped::ALL {
                present
                    .counted
                    .extend(holds(family, reason.set())?.map(|veth| (reason, veth)));
            }
        }
    }
    Ok(all)
}

/// How the rules in the kernel compare with the recorded ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RulesCondition {
    Intact,
    /// The rules were loaded by another release.
    Outdated,
    Damaged,
}

fn digest_of(text: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(text)
}

/// Returns a digest of the script that this release renders for the plan.
pub fn script_digest(layout: Layout, plan: &NetworkPlan) -> u64 {
    digest_of(
        LoadTransaction {
            layout,
            plan,
            present: LoadedObjects::default(),
            previous_plan: None,
            plugged: vec![0],
            remembered: Default::default(),
        }
        .script(),
    )
}

/// Returns a digest of the shared rules, or `None` if a table is missing or dormant.
fn shared_fingerprint(nftables: &mut Nftables) -> Result<Option<u64>> {
    let mut digest = DefaultHasher::new();
    for family in [TableFamily::Bridge, TableFamily::Inet, TableFamily::Netdev] {
        if !nftables.table_is_active(family)? {
            return Ok(None);
        }
    }
    for (family, chain) in BASE_CHAINS
        .map(|chain| (TableFamily::Bridge, chain))
        .into_iter()
        .chain([(TableFamily::Inet, UNBRIDGED)])
    {
        (
            nftables.hook(family, chain)?,
            nftables.rules(family, chain)?,
        )
            .hash(&mut digest);
    }
    let private: BTreeSet<_> = nftables
        .elements(PRIVATE_SET)?
        .into_iter()
        .map(|element| element.key)
        .collect();
    private.hash(&mut digest);
    Ok(Some(digest.finish()))
}

pub fn record_shared(ruleset: &RulesetLock, nftables: &mut Nftables) -> Result<()> {
    let text = digest_of(nft::shared(nftables.layout()));
    ruleset.write(
        Location::SharedRules,
        &(text, shared_fingerprint(nftables)?),
    )
}

/// Compares a fingerprint with the recorded one. Another release may compute fingerprints
/// differently, so its rules are only checked for existence.
fn condition(is_same_text: bool, found: Option<u64>, recorded: Option<u64>) -> RulesCondition {
    match found {
        Some(_) if !is_same_text => RulesCondition::Outdated,
        Some(_) if found == recorded => RulesCondition::Intact,
        _ => RulesCondition::Damaged,
    }
}

/// Returns the condition of the rules that all containers share.
pub fn shared_condition(nftables: &mut Nftables) -> Result<RulesCondition> {
    let Some((text, recorded)) = Location::SharedRules.read_or_report::<(u64, _)>() else {
        return Ok(RulesCondition::Damaged);
    };
    if Shutter::open()?.is_closed()? {
        return Ok(RulesCondition::Damaged);
    }
    Ok(condition(
        text == digest_of(nft::shared(nftables.layout())),
        shared_fingerprint(nftables)?,
        recorded,
    ))
}

/// Returns a digest of the container's own rules, or `None` if it has none.
pub fn fingerprint(nftables: &mut Nftables, record: &Record) -> Result<Option<u64>> {
    let plan = &record.plan;
    let vmid = plan.vmid;
    let mut digest = DefaultHasher::new();
    if !is_mapped(nftables, &vmid.veth(0))? {
        return Ok(None);
    }
    let nics = plan
        .nics
        .iter()
        .map(|nic| nic.index)
        .chain(record.unplanned_nics.iter().copied());
    for chain in nics.flat_map(|nic| nft::hook_chains(vmid, nic)) {
        (
            nftables.hook(TableFamily::Netdev, &chain)?,
            nftables.rules(TableFamily::Netdev, &chain)?,
        )
            .hash(&mut digest);
    }
    for chain in nft::chain_names(plan) {
        nftables
            .rules(nftables.filter_family(), &chain)?
            .hash(&mut digest);
    }
    for key in vmid.veths().map(|veth| SetKey::interface(&veth)) {
        for (family, set) in PER_VETH {
            nftables
                .element(family, set, &key)?
                .map(|element| element.data)
                .hash(&mut digest);
        }
    }
    Ok(Some(digest.finish()))
}

/// Returns the condition of the container's own rules.
pub fn container_condition(nftables: &mut Nftables, record: &Record) -> Result<RulesCondition> {
    Ok(condition(
        record.text == script_digest(nftables.layout(), &record.plan),
        fingerprint(nftables, record)?,
        record.fingerprint,
    ))
}

/// Returns true if the kernel holds exactly the rules that this version loads for the record.
pub fn is_current(nftables: &mut Nftables, record: &Record) -> Result<bool> {
    Ok(shared_condition(nftables)? == RulesCondition::Intact
        && container_condition(nftables, record)? == RulesCondition::Intact)
}

/// Returns true if the kernel still holds the rules that were loaded, by this or another release.
pub fn is_active(nftables: &mut Nftables, record: &Record) -> Result<bool> {
    Ok(shared_condition(nftables)? != RulesCondition::Damaged
        && container_condition(nftables, record)? != RulesCondition::Damaged)
}
