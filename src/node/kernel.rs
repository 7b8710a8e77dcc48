//! A container's rules in the kernel: loading them, removing them, and reading what they are.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use anyhow::{Context, Result};

use super::files::{Lock, private_dir};
use super::netlink::nftables::{Family, Nftables, interface_key};
use super::netlink::route::Rtnetlink;
use super::{run, state};
use crate::model::facts::Link;
use crate::model::plan::NetworkPlan;
use crate::pve::id::Vmid;
use crate::render::nft::{self, BASE_CHAINS, Dropped, MAPS, Present, UNBRIDGED, VETHS};

const NFT_PATIENCE: Duration = Duration::from_secs(10);

/// Loads share this lock. A removal has it alone, because the last one deletes the tables.
fn lock_tables(shared: bool) -> Result<Lock> {
    let lock = Lock::take(&private_dir(state::RUN)?.join("tables.lock"), shared, NFT_PATIENCE * 3)?;
    lock.context("another agentguard has been changing the rules for 30 s; see `ps aux | grep nft`")
}

/// The node's ends of the container's veths, by NIC number.
pub fn veths(vmid: Vmid) -> Result<Vec<(u8, Link)>> {
    let mut links = Rtnetlink::open()?;
    let found = (0..).zip(vmid.veths()).map(|(nic, name)| Ok(links.link(&name)?.map(|link| (nic, link))));
    found.filter_map(Result::transpose).collect()
}

pub fn veth_indexes(vmid: Vmid) -> Result<Vec<u32>> {
    Ok(veths(vmid)?.into_iter().map(|(_, link)| link.index).collect())
}

/// The containers that have chains in the kernel.
pub fn loaded(nftables: &mut Nftables) -> Result<BTreeSet<Vmid>> {
    Ok(nftables.chain_names(Family::Bridge)?.iter().filter_map(|chain| nft::owner(chain)).collect())
}

fn present(nftables: &mut Nftables, vmid: Vmid) -> Result<Present> {
    // Names go back into a script, and someone else may have made one.
    let is_own = |name: &String| {
        nft::owner(name) == Some(vmid) && name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_')
    };
    let own = |names: Vec<String>| names.into_iter().filter(is_own).collect();
    let mut present = Present {
        chains: own(nftables.chain_names(Family::Bridge)?),
        sets: own(nftables.set_names()?),
        ingress_chains: own(nftables.chain_names(Family::Netdev)?),
        ..Present::default()
    };
    for veth in vmid.veths() {
        let mut holds = |family, set| {
            nftables.element(family, set, &interface_key(&veth)).map(|found| found.map(|_| veth.clone()))
        };
        for (map, mapped) in MAPS.iter().zip(&mut present.mapped) {
            mapped.extend(holds(Family::Bridge, map)?);
        }
        present.in_veths.extend(holds(Family::Inet, VETHS)?);
        for why in Dropped::ALL {
            present.counted.extend(holds(Family::Bridge, why.set())?.map(|veth| (why, veth)));
        }
    }
    Ok(present)
}

/// Runs the script that `render` makes from the kernel's state, again if a flush or a vanishing veth came between.
fn transact(render: impl Fn() -> Result<String>) -> Result<()> {
    let mut script = render()?;
    for _ in 0..2 {
        let output = run::capture(run::system("nft").args(["-f", "-"]), &script, NFT_PATIENCE)?;
        if output.status.success() {
            return Ok(());
        }
        let again = render()?;
        anyhow::ensure!(again != script, "nft failed: {}", output.complaint());
        script = again;
    }
    run::succeed(run::system("nft").args(["-f", "-"]), &script, NFT_PATIENCE).map(drop)
}

/// Puts the plan in force at once. See [`nft::load`] for `earlier`.
pub fn load(plan: &NetworkPlan, earlier: Option<&NetworkPlan>) -> Result<()> {
    let _lock = lock_tables(true)?;
    transact(|| {
        let plugged: Vec<_> = veths(plan.vmid)?.into_iter().map(|(nic, _)| nic).collect();
        Ok(nft::load(plan, &present(&mut Nftables::open()?, plan.vmid)?, earlier, &plugged))
    })
}

pub fn remove(vmid: Vmid) -> Result<()> {
    let _lock = lock_tables(false)?;
    let mut nftables = Nftables::open()?;
    if present(&mut nftables, vmid)? == Present::default() {
        return Ok(());
    }
    transact(|| {
        let mut nftables = Nftables::open()?;
        let is_last = loaded(&mut nftables)?.iter().all(|other| *other == vmid);
        Ok(if is_last { nft::remove_tables() } else { nft::remove(&present(&mut nftables, vmid)?) })
    })
}

/// A digest of everything in the kernel that confines the container. None if the tables are gone or dormant.
pub fn fingerprint(nftables: &mut Nftables, plan: &NetworkPlan) -> Result<Option<u64>> {
    let (vmid, mut digest) = (plan.vmid, DefaultHasher::new());
    for family in [Family::Bridge, Family::Inet, Family::Netdev] {
        if !nftables.table_is_active(family)? {
            return Ok(None);
        }
    }
    let ingress = plan.nics.iter().map(|nic| (Family::Netdev, nft::ingress_chain(vmid, nic.index)));
    let shared = BASE_CHAINS
        .map(|chain| (Family::Bridge, chain.to_owned()))
        .into_iter()
        .chain([(Family::Inet, UNBRIDGED.into())]);
    for (family, chain) in shared.chain(ingress) {
        (nftables.hook(family, &chain)?, nftables.rules(family, &chain)?).hash(&mut digest);
    }
    for chain in nft::chain_names(plan) {
        nftables.rules(Family::Bridge, &chain)?.hash(&mut digest);
    }
    let private: BTreeSet<_> = nftables.elements("private")?.into_iter().map(|element| element.key).collect();
    private.hash(&mut digest);
    for key in vmid.veths().map(|veth| interface_key(&veth)) {
        for (family, set) in MAPS.map(|map| (Family::Bridge, map)).into_iter().chain([(Family::Inet, VETHS)])
        {
            nftables.element(family, set, &key)?.map(|element| element.data).hash(&mut digest);
        }
    }
    Ok(Some(digest.finish()))
}
