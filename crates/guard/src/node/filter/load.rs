//! Loads and removes the nftables rules, and maintains their records. Only `guard::apply` calls
//! this module.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};

use agentguard_plan::judge::approve::Approved;
use agentguard_plan::model::event::EventKind;
use agentguard_plan::model::net::InboundSession;
use agentguard_plan::model::plan::NetworkPlan;
use agentguard_plan::render::nft::{self, GuestSet, LoadTransaction, LoadedObjects};
use agentguard_pve::id::Vmid;
use agentguard_sys::run;

use super::inspect::{self, RulesCondition, present};
use super::records::{self, Record, RulesetLock};
use super::{activation, learned};
use crate::node::container::lock::ContainerLock;
use crate::node::container::lxc::Init;
use crate::node::container::veths::{self, DUMP_THRESHOLD};
use crate::node::host::sessions::TcpSockets;
use crate::node::kernel;
use crate::node::log::mail;
use crate::node::netlink::nftables::Nftables;
use crate::node::netlink::set_key::SetKey;
use crate::node::netlink::shutter::Shutter;

const MAX_ADOPTED: usize = 64;
const NFT_TIMEOUT: Duration = Duration::from_secs(10);

fn open_for_reading(containers: usize) -> Result<Nftables> {
    if containers <= DUMP_THRESHOLD {
        Nftables::open()
    } else {
        inspect::open_cached()
    }
}

/// Runs the script that `render` builds from the kernel's state. Retries if that state changed in
/// between, for example through a flush or a deleted veth.
fn transact(mut render: impl FnMut() -> Result<String>) -> Result<()> {
    let mut script = render()?;
    for _ in 0..2 {
        let output = run::capture(run::system("nft").args(["-f", "-"]), &script, NFT_TIMEOUT)?;
        if output.status.success() {
            return Ok(());
        }
        let again = render()?;
        ensure!(again != script, "nft failed: {}", output.error_summary());
        script = again;
    }
    run::check_output(run::system("nft").args(["-f", "-"]), &script, NFT_TIMEOUT).map(drop)
}

/// One container's part of a transaction.
struct LoadJob {
    /// The record to save. Its fingerprint, text and veths are filled in after the load.
    record: Record,
    /// The running container's previous plan. The state that its rules have learned is kept.
    previous_plan: Option<NetworkPlan>,
    /// False for a container that is blocked only because its record is lost. The service then
    /// creates a new plan for that container.
    is_recorded: bool,
}

impl LoadJob {
    fn new(plan: NetworkPlan) -> Self {
        let record = Record {
            id: None,
            plan,
            fingerprint: None,
            text: 0,
            init: None,
            chain: None,
            veths: Vec::new(),
            unplanned_nics: Vec::new(),
        };
        Self {
            record,
            previous_plan: None,
            is_recorded: true,
        }
    }

    fn from_record(record: Record) -> Self {
        Self {
            previous_plan: Some(record.plan.clone()),
            record,
            is_recorded: true,
        }
    }

    fn for_lost_record(vmid: Vmid) -> Self {
        Self {
            is_recorded: false,
            ..Self::new(NetworkPlan::block_all(vmid))
        }
    }

    fn vmid(&self) -> Vmid {
        self.record.plan.vmid
    }
}

/// Loads the jobs in one transaction and records them. With `recreate`, the tables are recreated.
fn install(ruleset: &RulesetLock, jobs: &[LoadJob], recreate: bool) -> Result<()> {
    let vmids: Vec<_> = jobs.iter().map(LoadJob::vmid).collect();
    let layout = kernel::layout()?;
    let mut plugged = BTreeMap::new();
    transact(|| {
        plugged = veths::of_all(&vmids)?;
        let mut present = if recreate {
            BTreeMap::new()
        } else {
            present(&mut open_for_reading(vmids.len())?, &vmids)?
        };
        let mut script = if !recreate {
            String::new()
        } else if inspect::has_any_table()? {
            nft::shared(layout)
        } else {
            nft::shared_if_absent(layout)
        };
        for job in jobs {
            let load = LoadTransaction {
                layout,
                plan: &job.record.plan,
                present: present.remove(&job.vmid()).unwrap_or_default(),
                previous_plan: job.previous_plan.as_ref(),
                plugged: plugged
                    .get(&job.vmid())
                    .into_iter()
                    .flatten()
                    .map(|(nic, _)| *nic)
                    .collect(),
                remembered: learned::load(job.vmid()),
            };
            script += &load.script();
        }
        Ok(script)
    })?;

    let mut nftables = open_for_reading(vmids.len())?;
    // An error for one container must not leave the records of the others outdated.
    let mut saved = if recreate {
        inspect::record_shared(ruleset, &mut nftables)
    } else {
        Ok(())
    };
    for job in jobs {
        let veths = plugged.remove(&job.vmid()).unwrap_or_default();
        let mut record = job.record.clone();
        record.text = inspect::script_digest(layout, &record.plan);
        record.veths = veths::indexes(&veths);
        record.unplanned_nics = veths.iter().map(|(nic, _)| *nic).collect();
        record
            .unplanned_nics
            .retain(|&nic| record.plan.nics.iter().all(|planned| planned.index != nic));
        record.fingerprint = inspect::fingerprint(&mut nftables, &record)?;
        if record.fingerprint.is_none() {
            saved = Err(anyhow!(
                "nft reported no error, but the kernel does not have the rules"
            ));
            continue;
        }
        saved = saved.and(activation::activate(ruleset, &record, &veths));
        if job.is_recorded {
            saved = saved.and(ruleset.save(&record));
        }
    }
    saved
}

/// Recreates the tables with `first` and every other container that needs rules. Returns the
/// records of the other running containers.
fn rebuild(ruleset: &RulesetLock, first: Option<LoadJob>) -> Result<Vec<Record>> {
    let mut nftables = Nftables::open_as_loaded()?;
    let loaded = inspect::loaded(&mut nftables)?;
    let mut others = &records::recorded() | &loaded;
    if let Some(job) = &first {
        others.remove(&job.vmid());
    }
    let mut jobs = Vec::new();
    let mut running = Vec::new();
    for vmid in others {
        if let Some(record) =
            records::readable(vmid).filter(|record| record.init.is_none() || record.is_running())
        {
            if loaded.contains(&vmid) {
                let _ = learned::save_from_kernel(ruleset, &mut nftables, &record.plan);
            }
            if record.init.is_some() {
                running.push(record.clone());
            }
            jobs.push(LoadJob::from_record(record));
        } else if (records::is_damaged(vmid) || inspect::is_mapped(&mut nftables, &vmid.veth(0))?)
            && !veths::of(vmid)?.is_empty()
        {
            jobs.push(LoadJob::for_lost_record(vmid));
        }
    }
    jobs.extend(first);
    install(ruleset, &jobs, true)?;
    Ok(running)
}

fn report_repair(repaired: &[Record]) {
    let vmids: Vec<_> = repaired.iter().map(|record| record.plan.vmid).collect();
    let text = "the container's kernel rules were changed or removed, for example by `nft flush ruleset`, and have been restored";
    mail::alert("repair", &vmids, EventKind::Repair, text);
}

fn load_rules(ruleset: &RulesetLock, job: LoadJob) -> Result<()> {
    let mut nftables = Nftables::open()?;
    match &job.previous_plan {
        Some(earlier) => drop(learned::save_from_kernel(
            ruleset,
            &mut Nftables::open_as_loaded()?,
            earlier,
        )),
        None => learned::remove(ruleset, job.vmid()),
    }
    match inspect::shared_condition(&mut nftables)? {
        RulesCondition::Intact => install(ruleset, &[job], false),
        RulesCondition::Outdated => rebuild(ruleset, Some(job)).map(drop),
        RulesCondition::Damaged => rebuild(ruleset, Some(job)).map(|others| report_repair(&others)),
    }
}

fn approved_job(lock: &ContainerLock, approved: &Approved) -> Result<LoadJob> {
    ensure!(
        lock.vmid == approved.network().vmid,
        "this plan is not for CT {}",
        lock.vmid
    );
    let mut job = LoadJob::new(approved.network().clone());
    job.record.id = approved.id();
    job.record.chain = approved.chain().map(String::from);
    Ok(job)
}

/// Loads the rules for a container that is about to start, with empty learned state and counters.
pub fn for_start(lock: &ContainerLock, approved: &Approved) -> Result<()> {
    load_rules(&RulesetLock::take()?, approved_job(lock, approved)?)
}

/// Adds the init process to the record, after the process has been checked.
pub fn record_init(lock: &ContainerLock, init: Init) -> Result<()> {
    let ruleset = RulesetLock::take()?;
    let record = records::readable(lock.vmid).context("the record of its rules is gone")?;
    let record = Record {
        init: Some(init),
        ..record
    };
    // Only now can the interlock be attached to the container's ends of the veths.
    activation::activate(&ruleset, &record, &veths::of(lock.vmid)?)?;
    ruleset.save(&record)
}

/// What [`for_running`] had to load.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Loaded {
    Nothing,
    SamePlan,
    NewPlan,
}

/// Preserves the connections to `inbound` ports that were established before the container was
/// confined.
///
/// The only source for them is the guest's socket table. Trusting it is safe only here, because the
/// container was unconfined until now.
fn adopt_sessions(plan: &NetworkPlan, init: Init) -> Result<()> {
    let sockets = TcpSockets::of(init.pid);
    let sessions = sockets
        .established()
        .filter_map(|socket| match socket.remote {
            SocketAddr::V4(peer) if !peer.ip().is_loopback() => Some(InboundSession {
                peer,
                own_port: socket.local.port(),
            }),
            _ => None,
        });
    let admitted = sessions
        .filter(|session| plan.admits_session(*session))
        .take(MAX_ADOPTED);
    let keys: Vec<_> = admitted.map(SetKey::new).collect();
    Nftables::open()?.replace_elements(&GuestSet::Peers.set(plan.vmid), &[], &keys)
}

/// Loads the plan's rules for a running container, unless they are already active.
pub fn for_running(lock: &ContainerLock, approved: &Approved, init: Init) -> Result<Loaded> {
    let vmid = lock.vmid;
    let ruleset = RulesetLock::take()?;
    let mut job = approved_job(lock, approved)?;
    job.record.init = Some(init);
    let Some(old) = records::running(vmid) else {
        if records::is_damaged(vmid) {
            // The kernel's sets are still valid, and open connections depend on them.
            job.previous_plan = Some(job.record.plan.clone());
        }
        let was_unconfined = !inspect::is_mapped(&mut Nftables::open()?, &vmid.veth(0))?;
        load_rules(&ruleset, job)?;
        if was_unconfined {
            // On failure, a connection only stalls until its peer sends the next packet.
            let _ = adopt_sessions(&approved.network().widest(), init);
        }
        return Ok(Loaded::NewPlan);
    };
    job.record.plan.succeed(&old.plan);
    let is_same = old.plan == job.record.plan;
    let veths = veths::of(vmid)?;
    if is_same
        && inspect::is_current(&mut Nftables::open()?, &old)?
        && old.veths == veths::indexes(&veths)
    {
        activation::activate(&ruleset, &old, &veths)?;
        let new = Record {
            id: job.record.id,
            chain: job.record.chain,
            ..old.clone()
        };
        if new != old {
            ruleset.save(&new)?;
        }
        return Ok(Loaded::Nothing);
    }
    job.previous_plan = Some(old.plan);
    load_rules(&ruleset, job)?;
    Ok(if is_same {
        Loaded::SamePlan
    } else {
        Loaded::NewPlan
    })
}

/// Blocks all of a container's traffic. This only restricts, so it needs neither approval nor the
/// container's lock.
pub fn cut_off(vmid: Vmid, quarantined: bool) -> Result<()> {
    let ruleset = RulesetLock::take()?;
    let mut job = records::readable(vmid)
        .map_or_else(|| LoadJob::for_lost_record(vmid), LoadJob::from_record);
    job.record.plan = NetworkPlan {
        quarantined,
        ..job.record.plan.without_nics()
    };
    if let Some(old) = &job.previous_plan {
        job.record.plan.succeed(old);
    }
    load_rules(&ruleset, job)
}

/// Reloads the rules of running containers whose rules are missing or that have a new veth, and
/// returns their records.
///
/// This reads only the records, so it works without pmxcfs.
pub fn repair(suspects: &BTreeSet<Vmid>) -> Result<Vec<Record>> {
    let ruleset = RulesetLock::take()?;
    let shared = inspect::shared_condition(&mut Nftables::open()?)?;
    if shared != RulesCondition::Intact {
        let needs_rules = |vmid| records::running(vmid).is_some() || records::is_damaged(vmid);
        if !records::recorded().into_iter().any(needs_rules) {
            return open_shutter(&ruleset).map(|()| Vec::new());
        }
        let repaired = rebuild(&ruleset, None)?;
        if shared == RulesCondition::Damaged {
            report_repair(&repaired);
        }
        return Ok(repaired);
    }

    let mut nftables = open_for_reading(suspects.len())?;
    let mut jobs = Vec::new();
    let mut inspected = Vec::new();
    for &vmid in suspects {
        if let Some(record) = records::running(vmid) {
            inspected.push((
                inspect::container_condition(&mut nftables, &record)?,
                record,
            ));
        } else if records::is_damaged(vmid)
            && !inspect::is_mapped(&mut nftables, &vmid.veth(0))?
            && !veths::of(vmid)?.is_empty()
        {
            jobs.push(LoadJob::for_lost_record(vmid));
        }
    }
    // Read the veths after the rules, because the kernel may delete a chain together with its veth,
    // which is not tampering.
    let vmids: Vec<_> = inspected
        .iter()
        .map(|(_, record)| record.plan.vmid)
        .collect();
    let mut plugged = veths::of_all(&vmids)?;
    let mut activated = Ok(());
    let mut damaged = Vec::new();
    let mut repaired = Vec::new();
    for (condition, record) in inspected {
        let veths = plugged.remove(&record.plan.vmid).unwrap_or_default();
        let has_same_veths = veths::indexes(&veths) == record.veths;
        if condition == RulesCondition::Damaged && has_same_veths {
            damaged.push(record.clone());
        }
        if condition != RulesCondition::Intact || !has_same_veths {
            repaired.push(record);
        } else {
            activated = activated.and(activation::activate(&ruleset, &record, &veths));
        }
    }
    jobs.extend(repaired.iter().cloned().map(LoadJob::from_record));
    if !jobs.is_empty() {
        install(&ruleset, &jobs, false)?;
    }
    report_repair(&damaged);
    activated.map(|()| repaired)
}

/// Removes the container's rules and record. The tables are removed with the last container.
pub fn remove(lock: &ContainerLock) -> Result<()> {
    let vmid = lock.vmid;
    let ruleset = RulesetLock::take()?;
    // Without its rules, the interlock would drop all traffic of a container that is still running.
    activation::deactivate(&ruleset, vmid)?;
    // Remove the record first, or the service would mistake the missing rules for a flush.
    learned::remove(&ruleset, vmid);
    ruleset.remove_record(vmid)?;
    let own_objects = |nftables: &mut Nftables| {
        anyhow::Ok(
            present(nftables, &[vmid])?
                .remove(&vmid)
                .unwrap_or_default(),
        )
    };
    if own_objects(&mut Nftables::open()?)? != LoadedObjects::default() {
        transact(|| {
            let mut nftables = Nftables::open()?;
            let is_last = inspect::loaded(&mut nftables)?
                .iter()
                .all(|other| *other == vmid)
                && !Shutter::open()?.is_closed()?;
            Ok(if is_last {
                nft::remove_tables()
            } else {
                nft::remove(nftables.layout(), &own_objects(&mut nftables)?)
            })
        })?;
    }
    open_shutter(&ruleset)
}

/// Removes the shutter, the table that blocks guarded traffic after a flush. It may otherwise block
/// containers that are no longer guarded.
fn open_shutter(ruleset: &RulesetLock) -> Result<()> {
    if !Shutter::open()?.is_closed()? {
        Ok(())
    } else if records::recorded().is_empty() {
        transact(|| Ok(nft::remove_tables()))
    } else {
        rebuild(ruleset, None).map(|others| report_repair(&others))
    }
}
