//! Decides when to plan for a container again. pmxcfs has no events, so it is asked once a second.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use super::Complaints;
use super::upkeep::{self, Visit};
use crate::guard::gather::Node;
use crate::guard::reconcile::spoils_plan;
use crate::model::event::{Kind, reasons};
use crate::model::facts::Surroundings;
use crate::model::finding::Finding;
use crate::node::container::lxc;
use crate::node::filter::inspect;
use crate::node::filter::records::{self, is_starting, running};
use crate::node::log::mail;
use crate::node::netlink::nftables::Nftables;
use crate::node::proxmox::pmxcfs::{self, PolicyFile};
use crate::pve::id::Vmid;

const TICK: Duration = Duration::from_secs(1);
/// An editor empties a file before it fills it, and an empty policy is a looser one.
const SETTLE: Duration = Duration::from_millis(500);
/// Events come in bunches.
const GATHER: Duration = Duration::from_millis(200);
const RETRY: Duration = Duration::from_secs(5);
/// For what nothing tells of, such as a new resolver or an edited `VMID.fw`.
const SWEEP: Duration = Duration::from_secs(300);
/// How long `post-stop` gets to remove the rules itself, and a start to follow its `pre-start`.
const STOP_PATIENCE: Duration = Duration::from_secs(3);
const START_PATIENCE: Duration = Duration::from_secs(60);

pub enum Cue {
    Container(Vmid),
    Surroundings,
}

#[derive(Default)]
struct Planner {
    policy: Option<PolicyFile>,
    versions: BTreeMap<Vmid, u64>,
    /// As they were when they last moved.
    around: Option<Surroundings>,
    /// The node's addresses or routes may have changed.
    moved: bool,
    due: BTreeMap<Vmid, Instant>,
    stopped_since: BTreeMap<Vmid, Instant>,
    /// What the admin was last told is wrong with each.
    told: BTreeMap<Vmid, String>,
    complaints: Complaints,
}

impl Planner {
    fn schedule(&mut self, vmids: impl IntoIterator<Item = Vmid>, delay: Duration) {
        let time = Instant::now() + delay;
        for vmid in vmids {
            self.due.entry(vmid).and_modify(|due| *due = time.min(*due)).or_insert(time);
        }
    }

    fn schedule_all(&mut self) {
        let loaded =
            Nftables::open().and_then(|mut nftables| inspect::loaded(&mut nftables)).unwrap_or_default();
        self.schedule(records::recorded().into_iter().chain(lxc::running()).chain(loaded), Duration::ZERO);
    }

    fn poll(&mut self) -> Result<()> {
        let versions =
            BTreeMap::from_iter(pmxcfs::guests()?.into_iter().map(|(vmid, guest)| (vmid, guest.version)));
        let old = std::mem::replace(&mut self.versions, versions);
        let changed = self.versions.iter().filter(|(vmid, version)| old.get(vmid) != Some(version));
        self.schedule(Vec::from_iter(changed.map(|(vmid, _)| *vmid)), Duration::ZERO);
        let policy = Some(PolicyFile::read());
        if policy != self.policy {
            std::thread::sleep(SETTLE);
            if policy == Some(PolicyFile::read()) && pmxcfs::node_name().is_ok() {
                self.policy = policy;
                self.schedule_all();
            }
        }
        Ok(())
    }

    fn retire(&mut self, vmid: Vmid) {
        let since = *self.stopped_since.entry(vmid).or_insert_with(Instant::now);
        let patience = if is_starting(vmid) { START_PATIENCE } else { STOP_PATIENCE };
        let what = format!("remove the rules of CT {vmid}");
        if since.elapsed() < patience || self.complaints.about(&what, upkeep::retire(vmid)) != Some(true) {
            self.schedule([vmid], STOP_PATIENCE);
        }
    }

    /// The text of what is wrong, if the admin has not been told yet.
    fn news_of(&mut self, vmid: Vmid, findings: &[Finding]) -> Option<String> {
        let Some(first) = findings.first() else { return self.told.remove(&vmid).and(None) };
        let effect = if findings.iter().any(spoils_plan) {
            "keeps its last good rules"
        } else {
            "has a NIC that passes nothing"
        };
        let place = first.file.iter().zip(first.line).map(|(file, line)| format!(" ({file}:{line})"));
        let text = format!(
            "it {effect}: {}{}; see `agentguard check`",
            reasons(findings),
            place.collect::<String>()
        );
        (self.told.insert(vmid, text.clone()).as_ref() != Some(&text)).then_some(text)
    }

    fn visit(&mut self, vmids: &[Vmid], loaded: &BTreeSet<Vmid>) -> Result<()> {
        let Some(policy) = self.policy.clone() else { bail!("the policy has not been read yet") };
        let node = Node { policy: policy.parse(), ..Node::gather()? };
        if std::mem::take(&mut self.moved)
            && self.around.replace(node.around.clone()).as_ref() != Some(&node.around)
        {
            self.schedule_all();
        }
        let mut news: BTreeMap<String, Vec<Vmid>> = BTreeMap::new();
        for &vmid in vmids {
            let outcome = upkeep::visit(vmid, &node, &policy, loaded.contains(&vmid));
            match self.complaints.about(&format!("bring CT {vmid} in line with the policy"), outcome) {
                Some(Visit::Done(findings)) => {
                    self.news_of(vmid, &findings)
                        .into_iter()
                        .for_each(|text| news.entry(text).or_default().push(vmid));
                }
                Some(Visit::Later) => self.schedule([vmid], SETTLE),
                None => self.schedule([vmid], RETRY),
            }
        }
        news.iter().for_each(|(text, vmids)| mail::alert("policy", vmids, Kind::Policy, text));
        Ok(())
    }

    fn work(&mut self) -> Result<()> {
        let now = Instant::now();
        let due = Vec::from_iter(self.due.iter().filter(|(_, time)| **time <= now).map(|(vmid, _)| *vmid));
        if due.is_empty() && !self.moved {
            return Ok(());
        }
        self.due.retain(|_, time| *time > now);
        let loaded = Nftables::open().and_then(|mut nftables| inspect::loaded(&mut nftables));
        let loaded = loaded.inspect_err(|_| self.schedule(due.iter().copied(), RETRY))?;
        let (monitored, mut up) = (lxc::running(), Vec::new());
        for vmid in due {
            if monitored.contains(&vmid) || running(vmid).is_some() {
                up.push(vmid);
            } else if loaded.contains(&vmid) || records::applied(vmid).is_some() {
                self.retire(vmid);
                continue;
            } else {
                self.told.remove(&vmid);
            }
            self.stopped_since.remove(&vmid);
        }
        if up.is_empty() && !self.moved {
            return Ok(());
        }
        self.visit(&up, &loaded).inspect_err(|_| self.schedule(up, TICK))
    }
}

pub fn run(cues: &Receiver<Cue>) -> Result<Infallible> {
    let mut planner = Planner::default();
    let mut swept = Instant::now();
    planner.schedule_all();
    loop {
        let outcome = planner.poll().and(planner.work());
        planner.complaints.about("follow the policy for now, and the rules stay as they are", outcome);
        if swept.elapsed() >= SWEEP {
            planner.schedule_all();
            swept = Instant::now();
        }
        let soonest = planner.due.values().min().map(|time| time.saturating_duration_since(Instant::now()));
        let first = match cues.recv_timeout(soonest.map_or(TICK, |soonest| soonest.min(TICK))) {
            Ok(cue) => cue,
            Err(RecvTimeoutError::Timeout) => continue,
            Err(RecvTimeoutError::Disconnected) => bail!("the repairer has stopped"),
        };
        std::thread::sleep(GATHER);
        for cue in [first].into_iter().chain(cues.try_iter()) {
            match cue {
                Cue::Container(vmid) => {
                    planner.stopped_since.remove(&vmid);
                    planner.schedule([vmid], Duration::ZERO);
                }
                Cue::Surroundings => planner.moved = !records::recorded().is_empty(),
            }
        }
    }
}
