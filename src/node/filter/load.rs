//! Loads and removes the kernel's rules, and keeps the record of them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;

use super::inspect::{self, Condition, present};
use super::learned;
use super::records::{self, Record, RulesetLock};
use crate::model::event::Kind;
use crate::model::plan::NetworkPlan;
use crate::node::container::lxc::Init;
use crate::node::container::veths::{self, FEW};
use crate::node::log::mail;
use crate::node::netlink::nftables::Nftables;
use crate::pve::id::Vmid;
use crate::render::nft::{self, Load, Present};
use crate::sys::run;

const NFT_PATIENCE: Duration = Duration::from_secs(10);

fn reader(containers: usize) -> Result<Nftables> {
    if containers <= FEW { Nftables::open() } else { inspect::survey() }
}

/// Runs the script that `render` makes from the kernel's state, again if a flush or a vanishing veth came between.
fn transact(mut render: impl FnMut() -> Result<String>) -> Result<()> {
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

/// One container's part of a transaction.
pub struct Job {
    pub plan: NetworkPlan,
    /// The plan that the running container has had so far. What its rules learned stays.
    pub earlier: Option<NetworkPlan>,
    /// For its record.
    pub init: Option<Init>,
    pub chain: Option<String>,
}

impl Job {
    /// For a container whose process has not been checked.
    pub fn fresh(plan: NetworkPlan, chain: Option<String>) -> Self {
        Self { plan, earlier: None, init: None, chain }
    }

    fn again(applied: Record) -> Self {
        Self {
            earlier: Some(applied.plan.clone()),
            plan: applied.plan,
            init: applied.init,
            chain: applied.chain,
        }
    }
}

/// Loads the jobs in one transaction, into new tables if `anew`, and records all but the `unrecorded`.
fn install(ruleset: &RulesetLock, jobs: &[Job], anew: bool, unrecorded: &[Vmid]) -> Result<()> {
    let vmids = Vec::from_iter(jobs.iter().map(|job| job.plan.vmid));
    let mut plugged = BTreeMap::new();
    transact(|| {
        plugged = veths::of_all(&vmids)?;
        let mut present = if anew { BTreeMap::new() } else { present(&mut reader(vmids.len())?, &vmids)? };
        let loads = jobs.iter().map(|Job { plan, earlier, .. }| Load {
            plan,
            present: present.remove(&plan.vmid).unwrap_or_default(),
            earlier: earlier.as_ref(),
            plugged: plugged.get(&plan.vmid).into_iter().flatten().map(|(nic, _)| *nic).collect(),
            remembered: learned::recall(plan.vmid),
        });
        Ok(anew.then(nft::shared).into_iter().chain(loads.map(|load| load.script())).collect())
    })?;
    let mut nftables = reader(vmids.len())?;
    if anew {
        inspect::record_shared(ruleset, &mut nftables)?;
    }
    for Job { plan, init, chain, .. } in jobs.iter().filter(|job| !unrecorded.contains(&job.plan.vmid)) {
        let fingerprint = inspect::fingerprint(&mut nftables, plan)?;
        anyhow::ensure!(
            fingerprint.is_some(),
            "nft reported no error, but the kernel does not have the rules"
        );
        let veths = plugged.get(&plan.vmid).map(veths::indexes).unwrap_or_default();
        ruleset.save(&Record {
            plan: plan.clone(),
            fingerprint,
            text: inspect::text_of(plan),
            init: *init,
            chain: chain.clone(),
            veths,
        })?;
    }
    Ok(())
}

/// Makes the tables anew, with `first` and every other container that needs them. Returns the others that run.
fn rebuild(ruleset: &RulesetLock, first: Option<Job>) -> Result<Vec<Record>> {
    let is_other = |vmid: &Vmid| first.as_ref().is_none_or(|job| job.plan.vmid != *vmid);
    let mut records =
        Vec::from_iter(records::recorded().into_iter().filter(is_other).filter_map(records::applied));
    records.retain(|applied| applied.init.is_none() || applied.runs());
    let (mut nftables, mut jobs) =
        (Nftables::open()?, Vec::from_iter(records.iter().cloned().map(Job::again)));
    // A container whose record is lost is cut off, until the service has planned for it anew.
    let mut unrecorded = Vec::new();
    for vmid in inspect::loaded(&mut nftables)?.into_iter().filter(is_other) {
        match records.iter().find(|applied| applied.plan.vmid == vmid) {
            Some(applied) => drop(learned::copy_from_kernel(ruleset, &mut nftables, &applied.plan)),
            None if inspect::is_mapped(&mut nftables, &vmid.veth(0))? && !veths::of(vmid)?.is_empty() => {
                unrecorded.push(vmid);
                jobs.push(Job::fresh(NetworkPlan::cut_off(vmid), None));
            }
            None => {}
        }
    }
    jobs.extend(first);
    let vmids = Vec::from_iter(jobs.iter().map(|job| job.plan.vmid));
    let names = Vec::from_iter(veths::of_all(&vmids)?.into_values().flatten().map(|(_, link)| link.name));
    // The rules of many containers take a while to load, and until then nothing may pass.
    if names.len() > FEW {
        transact(|| Ok(nft::shared() + &nft::shut(&names)))?;
    }
    install(ruleset, &jobs, true, &unrecorded)?;
    records.retain(Record::runs);
    Ok(records)
}

fn announce(repaired: &[Record]) {
    let vmids = Vec::from_iter(repaired.iter().map(|applied| applied.plan.vmid));
    let text = "its kernel rules were changed or removed, as by `nft flush ruleset`, and are back";
    mail::alert("repair", &vmids, Kind::Repair, text);
}

fn put_in_force(ruleset: &RulesetLock, job: Job) -> Result<()> {
    let mut nftables = Nftables::open()?;
    match records::applied(job.plan.vmid).filter(|_| job.earlier.is_some()) {
        Some(old) => drop(learned::copy_from_kernel(ruleset, &mut nftables, &old.plan)),
        None => learned::forget(ruleset, job.plan.vmid),
    }
    match inspect::shared(&mut nftables)? {
        Condition::Intact => install(ruleset, &[job], false, &[]),
        Condition::Outdated => rebuild(ruleset, Some(job)).map(drop),
        Condition::Damaged => rebuild(ruleset, Some(job)).map(|others| announce(&others)),
    }
}

pub fn load(job: Job) -> Result<()> {
    put_in_force(&RulesetLock::take()?, job)
}

/// Replaces a running container's plan, and keeps the rest of its record. It needs no lock on the container.
pub fn swap(plan: &NetworkPlan) -> Result<()> {
    let ruleset = RulesetLock::take()?;
    let old = records::applied(plan.vmid).map_or_else(|| Job::fresh(plan.clone(), None), Job::again);
    put_in_force(&ruleset, Job { plan: plan.clone(), ..old })
}

/// Loads again the rules of those running containers that lack them, or have a new veth, and returns those.
/// It reads only the records, so it works without pmxcfs.
pub fn repair(suspects: &BTreeSet<Vmid>) -> Result<Vec<Record>> {
    let ruleset = RulesetLock::take()?;
    let shared = inspect::shared(&mut Nftables::open()?)?;
    if shared != Condition::Intact {
        let any_runs = records::recorded().into_iter().any(|vmid| records::running(vmid).is_some());
        let repaired = if any_runs { rebuild(&ruleset, None)? } else { Vec::new() };
        announce(if shared == Condition::Damaged { &repaired } else { &[] });
        return Ok(repaired);
    }
    let records = Vec::from_iter(suspects.iter().copied().filter_map(records::running));
    let (mut nftables, mut changed) = (reader(records.len())?, Vec::new());
    for applied in records {
        changed.push((inspect::own(&mut nftables, &applied)?, applied));
    }
    // After the rules: the kernel may take a chain away with its veth, and that is nobody's tampering.
    let plugged = veths::of_all(&Vec::from_iter(changed.iter().map(|(_, applied)| applied.plan.vmid)))?;
    let (mut damaged, mut outdated) = (Vec::new(), Vec::new());
    for (condition, applied) in changed {
        if condition == Condition::Outdated
            || plugged.get(&applied.plan.vmid).map(veths::indexes).as_ref() != Some(&applied.veths)
        {
            outdated.push(applied);
        } else if condition == Condition::Damaged {
            damaged.push(applied);
        }
    }
    let all = [&damaged[..], &outdated].concat();
    if !all.is_empty() {
        install(&ruleset, &Vec::from_iter(all.iter().cloned().map(Job::again)), false, &[])?;
    }
    announce(&damaged);
    Ok(all)
}

/// Removes the container's rules and its record. The last one takes the tables along.
pub fn remove(vmid: Vmid) -> Result<()> {
    let ruleset = RulesetLock::take()?;
    let own =
        |nftables: &mut Nftables| anyhow::Ok(present(nftables, &[vmid])?.remove(&vmid).unwrap_or_default());
    if own(&mut Nftables::open()?)? != Present::default() {
        transact(|| {
            let mut nftables = Nftables::open()?;
            let is_last = inspect::loaded(&mut nftables)?.iter().all(|other| *other == vmid);
            Ok(if is_last { nft::remove_tables() } else { nft::remove(&own(&mut nftables)?) })
        })?;
    }
    learned::forget(&ruleset, vmid);
    ruleset.forget(vmid)
}
