//! What happens at each moment of a guarded container's life.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::apply::{is_in_force, load_rules, remove_rules, write_firewall};
use super::assess::Assessment;
use super::chain;
use super::gather::{Container, Node};
use super::reconcile::await_dns;
use crate::judge::{process, snapshots as retention};
use crate::model::event::Kind;
use crate::model::finding::{Finding, Id, Verdict};
use crate::model::plan::NetworkPlan;
use crate::model::text::join;
use crate::node::container::lxc::{self, Init};
use crate::node::container::{frames, veths};
use crate::node::filter::denial_log;
use crate::node::filter::load::{self, Job};
use crate::node::filter::records::{self, ContainerLock, is_starting, running};
use crate::node::host::service;
use crate::node::log::journal;
use crate::node::netlink::nftables::Nftables;
use crate::node::netlink::route::Rtnetlink;
use crate::node::proxmox::snapshots;
use crate::pve::id::Vmid;
use crate::sys::files;

/// Mounting a volume that was not cleanly unmounted can take a minute.
const SLOWEST_START: Duration = Duration::from_secs(300);

fn refuses(findings: &[Finding]) -> bool {
    Verdict::of(findings) == Verdict::Refuse
}

/// Judges, and unless it refuses: runs the chained script, snapshots, writes `VMID.fw` and loads the rules.
pub fn pre_start(vmid: Vmid) -> Result<Vec<Finding>> {
    let assess = || {
        let mut container = Container::gather(vmid)?;
        let mut assessment = Assessment::of_start(&Node::gather()?, &container, &container.config.current)?;
        // Being called is proof enough, under whatever name the admin linked or wrapped us.
        assessment.findings.retain(|finding| !matches!(finding.id, Id::Unguarded | Id::MarkOnly));
        anyhow::Ok((assessment, std::mem::take(&mut container.config)))
    };
    let (mut assessment, mut config) = assess()?;
    if assessment.policy.chain.is_some() && !refuses(&assessment.findings) {
        // Outside our lock, as it may call agentguard's commands; and what it changed is judged too.
        chain::run(vmid, "pre-start")?;
        (assessment, config) = assess()?;
    }
    let Assessment { mut findings, policy, network, snapshots: plan } = assessment;
    if refuses(&findings) {
        return Ok(findings);
    }
    let held = ContainerLock::take(vmid)?;
    ensure!(running(vmid).is_none(), "it is already running; this phase is for Proxmox to call");
    if let Some(name) = &plan.take {
        let description =
            if name == retention::BASE { retention::BASE_DESCRIPTION } else { "agentguard: before a start" };
        let outcome = snapshots::take(vmid, name, description, &plan);
        findings.push(match outcome.missed {
            Some(missed) => {
                let fix = if missed.why.contains("already exists") {
                    format!("the storage has a snapshot {name} that the config lacks; remove it there, as with `zfs destroy`")
                } else {
                    format!("check the storage with `pvesm status` and `pct snapshot {vmid} test`")
                };
                retention::missed(vmid, &config, policy.snapshots, &missed.why, &fix, missed.passing)
            }
            None if outcome.pruned.is_empty() => {
                Finding::note(Id::SnapshotTaken, format!("took snapshot {name}"))
            }
            None => Finding::note(
                Id::SnapshotTaken,
                format!("took snapshot {name}, and deleted {}", join(&outcome.pruned)),
            ),
        });
        let kept = |error| {
            Finding::warn(Id::Prune, format!("could not delete {error}")).fix("the next start tries again")
        };
        findings.extend(outcome.prune_errors.iter().map(kept));
    }
    if !refuses(&findings) {
        write_firewall(&network)?;
        load_rules(&held, Job::fresh(network, policy.chain))?;
    }
    Ok(findings)
}

/// Runs on every kind of start, when the process and its NICs exist and init has not run.
/// None for a container that is not guarded after all.
pub fn start_host(vmid: Vmid, init: Init) -> Result<Option<Vec<Finding>>> {
    let held = ContainerLock::take(vmid)?;
    let container = Container::gather(vmid)?;
    if !container.is_guarded() {
        return remove_rules(&held).map(|()| None);
    }
    let Assessment { mut findings, policy, network, .. } =
        Assessment::of_isolation(&Node::gather()?, &container, &container.config.current)?;
    let process = init.inspect_with_links(vmid)?;
    if !refuses(&findings) {
        findings.extend(process::judge(vmid, &process, &policy.waive));
        findings.extend(process::judge_links(&network, &process));
    }
    if refuses(&findings) {
        return Ok(Some(findings));
    }
    // `pre-start` has said the rest, if it ran.
    if is_starting(vmid) {
        findings.clear();
    } else {
        // No `post-stop` comes before a reboot from inside, and the counts are about to be reset.
        findings.extend(
            records::applied(vmid)
                .and_then(|_| denial_log::sum_up(vmid).ok())
                .map(|summary| Finding::note(Id::Blocked, summary)),
        );
        if let Err(error) = write_firewall(&network) {
            findings.push(
                Finding::warn(Id::FirewallFile, format!("{error:#}")).fix("the next `pct start` writes it"),
            );
        }
    }
    load_rules(&held, Job::fresh(network.clone(), policy.chain.clone()))?;
    prove(&network, init)?;
    if let Some(task) = snapshots::fresh_rollback(vmid) {
        // At worst a full disk costs one snapshot, which is no reason to refuse.
        let _ = records::spend_rollback(vmid, &task);
    }
    held.annotate(Some(init), policy.chain)?;
    if !await_dns(&network, init) && service::is_up() {
        let finding = Finding::warn(
            Id::Dns,
            "agentguard's service has not taken over its DNS yet, so no name resolves",
        );
        findings.push(finding.fix(format!("see `journalctl -u {}`", service::UNIT)));
    }
    journal::record(vmid, Kind::Start, &network.summary());
    Ok(Some(findings))
}

fn prove(plan: &NetworkPlan, init: Init) -> Result<()> {
    let mut links = Rtnetlink::open()?;
    for (index, veth) in veths::of(plan.vmid)? {
        let nic = plan.nics.iter().find(|nic| nic.index == index);
        let bridge = veth.master.map(|master| links.link_at(master)).transpose()?.flatten();
        // A disconnected NIC carries no frame, nor does a port while the spanning tree makes it wait.
        if let Some(nic) = nic.filter(|_| veth.up && !bridge.is_some_and(|bridge| bridge.stp)) {
            frames::prove(init, &veth, nic.mac)?;
        }
    }
    Ok(())
}

/// What is enforced on the running container, or None if it has stopped again. An error means "not confined".
fn confirm(vmid: Vmid, found: Result<Option<Init>>) -> Result<Option<NetworkPlan>> {
    let Some(applied) = running(vmid) else {
        ensure!(
            !found?.is_some_and(Init::is_alive),
            "agentguard's LXC hook did not check this start; look for lxc.include or lxc.hook lines"
        );
        return Ok(None);
    };
    ensure!(
        is_in_force(&mut Nftables::open()?, &applied)?,
        "its kernel rules were changed or removed during the start"
    );
    Ok(Some(applied.plan))
}

/// Proxmox ignores this phase's exit status, so a container that is not confined is stopped here.
pub fn post_start(vmid: Vmid) -> Result<Option<NetworkPlan>> {
    // Proxmox does not wait for a start whose monitor it cannot hear, so `start-host` may yet need the lock.
    let found = if running(vmid).is_some() { Ok(None) } else { Init::find_within(vmid, SLOWEST_START) };
    // After a reboot from inside, `start-host` may be at work again: the lock waits for it.
    let held = ContainerLock::take(vmid);
    let error = match confirm(vmid, found) {
        Ok(plan) => return Ok(plan),
        Err(error) => error,
    };
    let cut_off = load::load(Job::fresh(NetworkPlan::cut_off(vmid), None));
    drop(held);
    journal::record(vmid, Kind::Refusal, &format!("stopped after its start: {error:#}"));
    Err(error.context(match (lxc::kill(vmid), cut_off) {
        (Ok(()), _) => "it was not confined, so it was stopped".to_owned(),
        (Err(kill), Ok(())) => {
            format!("it was not confined, and is cut off, but still runs ({kill:#}); run `pct stop {vmid}`")
        }
        (Err(kill), Err(_)) => {
            format!("it is NOT CONFINED and still runs ({kill:#}); run `pct stop {vmid}` now")
        }
    }))
}

/// Removes the rules, and returns what they blocked. Needs no config.
pub fn post_stop(vmid: Vmid) -> Result<String> {
    tear_down(&ContainerLock::take(vmid)?)
}

pub fn tear_down(held: &ContainerLock) -> Result<String> {
    let vmid = held.vmid;
    // The kernel takes a moment to tear a namespace down. A veth that stays can still carry frames.
    let gone = files::poll(Duration::from_secs(2), || Ok(veths::of(vmid)?.is_empty().then_some(())))?;
    ensure!(gone.is_some(), "its network interfaces still exist, so its rules stay");
    let summary =
        denial_log::sum_up(vmid).unwrap_or_else(|error| format!("cannot tell what was blocked: {error:#}"));
    if records::applied(vmid).is_some_and(|applied| applied.init.is_some()) {
        journal::record(vmid, Kind::Stop, &summary);
    }
    remove_rules(held).map(|()| summary)
}
