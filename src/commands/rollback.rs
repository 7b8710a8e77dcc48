//! `rollback`.

use anyhow::{Context, Result};

use super::labels::{has_block, update_notes};
use super::section::{Edit, Purpose, edit_section};
use super::settings::{self, Changes, hookscript_to_keep, keep_hookscript};
use super::snapshots;
use super::steps::Steps;
use super::turn::{require_changeable, take_turn};
use crate::guard::gather;
use crate::guard::permit::{Facts, Locked};
use crate::guard::reconcile::reconcile;
use crate::judge::facts::{Container, Node, has_hookscript};
use crate::judge::identity::{Identity, Owner};
use crate::judge::network::with_firewall;
use crate::judge::rollback::{self, Rollback};
use crate::judge::snapshots::{Role, in_the_way, is_complete};
use crate::model::event::Kind;
use crate::model::facts::HOOKSCRIPT;
use crate::model::finding::{Finding, Id};
use crate::model::text::join;
use crate::node::container::lxc;
use crate::node::log::journal;
use crate::node::proxmox::pct::pct;
use crate::node::proxmox::zfs;
use crate::pve::container::{Entry, Section};
use crate::pve::id::Vmid;
use crate::pve::property::Nic;
use crate::render::labels;

/// What the snapshot's config lacks of the guard. The tag and `firewall=1` come back only where `enable` or
/// `create` put them, and the admin has left them.
fn settings_to_keep(container: &Container, target: &Section) -> Changes {
    let now = &container.config.current;
    let mut changes = Changes::new();
    if !has_hookscript(target) {
        changes.push(("hookscript".into(), Some(HOOKSCRIPT.into())));
    }
    let has_tag = labels::has_tag(now.get("tags").unwrap_or_default());
    if has_tag && let Some(tags) = labels::tags(target.get("tags").unwrap_or_default(), true) {
        changes.push(("tags".into(), Some(tags)));
    }
    if has_tag || has_block(container) {
        let has_firewall = |entry: &Entry| Nic::parse(entry).is_ok_and(|nic| nic.firewall);
        for entry in target.numbered("net") {
            if !has_firewall(entry) && now.keys.get(&entry.key).is_some_and(has_firewall) {
                changes.push((entry.key.clone(), Some(with_firewall(&entry.value))));
            }
        }
    }
    changes
}

/// Our newer snapshots that ZFS needs deleted. None if someone else's are in the way too.
fn snapshots_to_delete(
    steps: &mut Steps,
    node: &Node,
    container: &Container,
    name: &str,
    target: &Section,
) -> Result<Option<Vec<String>>> {
    let vmid = container.vmid;
    let newer = in_the_way(name, &zfs::snapshots(target, &node.storages)?);
    let is_ours =
        |name: &String| container.config.snapshots.contains_key(name) && Role::of(name).is_deletable();
    let (ours, others): (Vec<_>, Vec<_>) = newer.into_iter().partition(is_ours);
    if others.is_empty() {
        return Ok(Some(ours));
    }
    let message =
        format!("ZFS rolls back only to its newest snapshot, and these are newer: {}", join(&others));
    let (known, foreign): (Vec<_>, Vec<_>) =
        others.iter().partition(|name| container.config.snapshots.contains_key(*name));
    let mut ways = Vec::new();
    if !known.is_empty() {
        let commands: Vec<_> = known.iter().map(|name| format!("pct delsnapshot {vmid} {name}")).collect();
        ways.push(format!("if you can spare them: {}", commands.join(" && ")));
    }
    if !foreign.is_empty() {
        ways.push(format!("Proxmox does not know {}, which only `zfs destroy` can delete", join(foreign)));
    }
    let copy = format!("pct clone {vmid} $(pvesh get /cluster/nextid) --snapname {name}");
    ways.push(format!("or copy the old state instead: {copy}"));
    steps.findings.push(Finding::refuse(Id::NewerSnapshots, message).fix(ways.join("\n")));
    Ok(None)
}

/// The snapshot's own hookscript becomes `chain`, without which no start succeeds.
fn missing_script(node: &Node, name: &str, script: Option<&str>) -> Option<Finding> {
    let script = script.filter(|script| !gather::script_exists(node, script))?;
    let message = format!("the snapshot {name} has the hookscript {script}, which does not exist");
    Some(Finding::refuse(Id::Chain, message).key("hookscript").fix("put it back"))
}

/// The snapshot's config comes back too. It may have another hookscript or hostname, or none of the guard.
fn prepare_policy(steps: &mut Steps, vmid: Vmid, target: &Section, script: Option<String>) -> Result<()> {
    let locked = Locked::take(vmid)?;
    let facts = Facts::gather(&locked)?;
    if !steps.dry_run && facts.container().mark == Ok(None) {
        // Between the rollback and `pct set`, only the mark guards it.
        reconcile(&facts, &[])?;
    }
    let facts = Facts::gather(&locked)?;
    let identity = facts.identity();
    let named = facts.node().policy.section_hostname(vmid);
    if let Some(script) = script {
        keep_hookscript(steps, facts, &script)?;
    } else if identity.owner == Owner::This && named.is_some_and(|name| Some(name) != target.get("hostname"))
    {
        let adopt: Edit = Box::new(|editor, _| {
            editor.adopt(identity.id);
            Ok(())
        });
        edit_section(steps, facts, "replace `hostname` with its id", Purpose::Close, vec![adopt])?;
    }
    Ok(())
}

pub fn rollback(steps: &mut Steps, vmid: Vmid, name: &str) -> Result<String> {
    let _turn = take_turn(vmid)?;
    let container = gather::guarded_container(vmid)?;
    let node = gather::node()?;
    require_changeable(&container)?;
    let target = container.config.snapshots.get(name).filter(|snapshot| is_complete(snapshot));
    let target = target.with_context(|| {
        format!("CT {vmid} has no complete snapshot `{name}`; `agentguard snapshots {vmid}` lists them")
    })?;
    let script = hookscript_to_keep(target, &Identity::of(&container, &node.policy))?;
    let changes = settings_to_keep(&container, target);
    let restarts = lxc::running().contains(&vmid);
    let mut findings = rollback::judge(
        &node,
        &container,
        &gather::start_facts(&node, &container),
        &Rollback { name, changes: &changes, restarts },
    );
    findings.extend(missing_script(&node, name, script.as_deref()));
    let is_refused = findings.iter().any(Finding::refuses);
    steps.findings.extend(findings);
    if is_refused {
        return Ok(format!("CT {vmid} was not rolled back"));
    }
    let Some(to_delete) = snapshots_to_delete(steps, &node, &container, name, target)? else {
        return Ok(format!("CT {vmid} was not rolled back"));
    };
    let mut question = format!("Everything in CT {vmid} since {name} will be lost.");
    if !to_delete.is_empty() {
        question += &format!(" ZFS also needs these newer snapshots deleted: {}.", join(&to_delete));
    }
    steps.confirm(&format!("{question} Roll back?"))?;

    prepare_policy(steps, vmid, target, script)?;
    for name in &to_delete {
        snapshots::delete(steps, &container, name)?;
    }
    let was_running = lxc::running().contains(&vmid);
    steps.run(format!("roll back to {name}"), || {
        pct("rollback", vmid, &[name])?;
        journal::record(vmid, Kind::Snapshot, &format!("rolled back to {name}"));
        Ok(())
    })?;
    settings::set(steps, vmid, &changes)?;
    update_notes(steps, vmid);
    if was_running {
        steps.run("start it again", || pct("start", vmid, &[]))?;
    }
    Ok(format!("CT {vmid} is back at {name}, and guarded"))
}
