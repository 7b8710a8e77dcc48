//! The `enable` command.

use std::time::Duration;

use anyhow::Result;
use serde::Serialize;

use agentguard_guard::held_lock::HeldLock;
use agentguard_guard::permit::Facts;
use agentguard_guard::reconcile::reconcile;
use agentguard_plan::command;
use agentguard_plan::judge::assess::Assessment;
use agentguard_plan::judge::facts::{Node, has_hookscript};
use agentguard_plan::judge::identity::Identity;
use agentguard_plan::judge::network::with_firewall;
use agentguard_plan::judge::snapshots::{BASE, is_complete, skipped_finding, unsupported_mount};
use agentguard_plan::model::facts::{HOOKSCRIPT, InitProcess, firewall_file};
use agentguard_plan::model::finding::{Finding, Id, Severity};
use agentguard_plan::model::plan::NetworkPlan;
use agentguard_plan::policy::{KeyChange, SnapshotMode};
use agentguard_plan::render::firewall::with_guard;
use agentguard_pve::container::ConfigSection;
use agentguard_pve::id::Vmid;
use agentguard_pve::property::Nic;

use crate::access::closed_ports;
use crate::change::lock::require_changeable;
use crate::change::settings::{
    self, ConfigChanges, breaks_nat, broken_nat, hookscript_to_keep, keep_hookscript,
};
use crate::change::steps::Steps;
use crate::change::summary::Summary;
use crate::labels::{add_to_notes, render};
use crate::platform::Platform;
use crate::set::{self, SectionChange};
use crate::snapshots;

/// Whether `enable` guarded the container.
pub enum EnableOutcome {
    Guarded(Box<NetworkPlan>),
    Refused { has_changed: bool },
}

/// The result of `enable`.
#[derive(Serialize)]
pub struct EnableResult {
    #[serde(skip)]
    pub vmid: Vmid,
    pub snapshot: Option<&'static str>,
    #[serde(skip)]
    pub outcome: EnableOutcome,
}

impl Summary for EnableResult {
    fn summary(&self) -> String {
        let vmid = self.vmid;
        match &self.outcome {
            EnableOutcome::Guarded(plan) => format!("CT {vmid} is guarded: {}", plan.summary()),
            EnableOutcome::Refused { has_changed: true } => {
                format!("CT {vmid} cannot be guarded as it is")
            }
            EnableOutcome::Refused { has_changed: false } => {
                format!("CT {vmid} cannot be guarded as it is, and was not changed")
            }
        }
    }
}

/// Returns the config changes that `pct set` must make to guard the container.
fn changes(
    steps: &mut Steps<impl Platform>,
    node: &Node,
    section: &ConfigSection,
) -> ConfigChanges {
    let mut changes = ConfigChanges::new();
    if !has_hookscript(section) {
        changes.push(("hookscript".into(), Some(HOOKSCRIPT.into())));
    }
    if let Some(tags) = render::tags(section.get("tags").unwrap_or_default(), true) {
        changes.push(("tags".into(), Some(tags)));
    }
    for entry in section.numbered("net") {
        if Nic::parse(entry)
            .is_ok_and(|nic| !nic.firewall && !breaks_nat(steps, node, &nic.bridge, nic.gateway))
        {
            changes.push((entry.key.clone(), Some(with_firewall(&entry.value))));
        }
    }
    changes
}

/// Performs the steps that do not need `pct`. Returns the remaining config changes and the plan, or
/// `None` if the container is refused.
fn confine(
    steps: &mut Steps<impl Platform>,
    vmid: Vmid,
) -> Result<Option<(ConfigChanges, NetworkPlan)>> {
    let platform = steps.platform;
    let locked = platform.lock_container(vmid)?;
    let facts = Facts::gather(&locked)?;
    let container = facts.container();
    let changes = changes(steps, facts.node(), &container.config.current);
    let mut attached = container.config.current.clone();
    for (key, value) in &changes {
        attached
            .keys
            .entry(key.clone())
            .and_modify(|entry| entry.value = value.clone().unwrap_or_default());
    }
    // Ignore the container's veths, because `pct set` is about to reconnect them.
    let process = locked
        .init()
        .map(|init| platform.inspect_init(vmid, init))
        .transpose()?;
    let process = process.map(|process| InitProcess {
        outside: Vec::new(),
        ..process
    });
    let (findings, permit) = facts.judge_enable(attached, process.as_ref());
    let Some(permit) = permit else {
        steps
            .findings
            .extend(findings.into_iter().filter(Finding::refuses));
        return Ok(None);
    };
    let script = hookscript_to_keep(&container.config.current, permit.identity())?;

    let plan = permit.approved().network().clone();
    if locked.init().is_some() && !platform.is_plan_loaded(&plan)? {
        if let Some(init) = locked.init()
            && container.active_rules.is_none()
        {
            steps
                .findings
                .extend(closed_ports(&plan, &platform.listening_ports(init)));
        }
        steps.run("confine the running container", || {
            HeldLock::enforce(&permit)
        })?;
    }
    let old = container.firewall.as_deref();
    if permit
        .approved()
        .mark()
        .is_some_and(|mark| old != Some(&with_guard(old, &plan, mark)))
    {
        steps.run(format!("write {}", firewall_file(vmid)), || {
            HeldLock::write_firewall(&permit)
        })?;
    }
    if let Some(script) = script {
        keep_hookscript(steps, Facts::gather(&locked)?, &script)?;
    }
    Ok(Some((changes, plan)))
}

/// Takes the base snapshot if the container needs one, and returns its name.
fn take_first_snapshot(
    steps: &mut Steps<impl Platform>,
    vmid: Vmid,
) -> Result<Option<&'static str>> {
    let platform = steps.platform;
    let node = platform.node()?;
    let container = platform.container(vmid)?;
    let identity = Identity::of(&container, &node.policy);
    if container.is_template() {
        let mut message =
            "the container is a template: each clone is guarded, and takes its own snapshots"
                .to_owned();
        if node.policy.has_section(vmid) {
            message += &match identity.policy.profile {
                Some(name) => {
                    format!(
                        "; a clone gets the profile {name}, and no other key of [container.{vmid}]"
                    )
                }
                None => format!("; a clone does not get [container.{vmid}]"),
            };
        }
        steps.findings.push(Finding::note(Id::Template, message));
        return Ok(None);
    }
    let has_base = container
        .config
        .snapshots
        .get(BASE)
        .is_some_and(is_complete);
    let can_snapshot =
        unsupported_mount(vmid, &container.config.current, &node.name, &node.storages).is_none();
    // The state of a quarantined container is not a safe base to roll back to.
    if identity.policy.snapshots != SnapshotMode::Off
        && !has_base
        && can_snapshot
        && !container.is_quarantined
    {
        match snapshots::reclaim_space(steps, &container)? {
            None => return snapshots::take_base(steps, &container).map(|()| Some(BASE)),
            Some(shortage) => {
                let mode = identity.policy.snapshots;
                let finding = skipped_finding(
                    vmid,
                    &container.config,
                    mode,
                    &shortage.reason(),
                    shortage.fix(vmid),
                    true,
                );
                let effect = if finding.refuses() {
                    ", and its next start will be refused"
                } else {
                    ""
                };
                let message = format!("the container has no base snapshot{effect}");
                steps.findings.push(Finding {
                    severity: Severity::Warn,
                    message,
                    ..finding
                });
            }
        }
    }
    Ok(None)
}

/// Sets the container's profile. This runs before the guard is attached, so that looser rules are
/// never loaded. Returns false if the change is refused.
fn set_profile(steps: &mut Steps, vmid: Vmid, name: &str) -> Result<bool> {
    set::set(
        steps,
        vmid,
        &SectionChange::Keys(vec![KeyChange::Value("profile", name.trim().into())]),
    )?;
    // Drop the warnings, because the final check reports them again.
    steps.findings.retain(Finding::refuses);
    Ok(steps.findings.is_empty())
}

/// Guards an existing container, optionally with a profile.
pub fn enable(steps: &mut Steps, vmid: Vmid, profile: Option<&str>) -> Result<EnableResult> {
    let set_profile = profile.map(|name| move |steps: &mut Steps| set_profile(steps, vmid, name));
    attach_guard(steps, vmid, set_profile)
}

/// Guards the container. `set_profile` runs before any rules are loaded, and returns false to
/// refuse.
pub(crate) fn attach_guard<P: Platform>(
    steps: &mut Steps<P>,
    vmid: Vmid,
    set_profile: Option<impl FnOnce(&mut Steps<P>) -> Result<bool>>,
) -> Result<EnableResult> {
    let platform = steps.platform;
    let _lock = platform.lock_command(vmid)?;

    let before = platform.container(vmid)?;
    require_changeable(platform, &before)?;
    let refusal = |steps: &Steps<P>| {
        Ok(EnableResult {
            vmid,
            snapshot: None,
            outcome: EnableOutcome::Refused {
                has_changed: !steps.done.is_empty(),
            },
        })
    };
    let has_profile = set_profile.is_some();
    if let Some(set_profile) = set_profile
        && !set_profile(steps)?
    {
        return refusal(steps);
    }
    let Some((changes, mut plan)) = confine(steps, vmid)? else {
        return refusal(steps);
    };
    let policy = platform.policy();
    let is_bound_to_hostname = policy.section_hostname(vmid).is_some() && !before.is_guarded();
    if (has_profile || is_bound_to_hostname) && !steps.dry_run && policy.section_id(vmid).is_none()
    {
        // The container has only just received its id, so bind the section to it now.
        set::write(
            steps,
            &Facts::gather(&platform.lock_container(vmid)?)?,
            &SectionChange::Adopt,
        )?;
    }
    settings::set(steps, vmid, &changes)?;
    add_to_notes(steps, vmid);
    let snapshot = take_first_snapshot(steps, vmid)?;
    let section = platform.container(vmid)?.config.next_start();
    steps
        .findings
        .extend(broken_nat(&platform.node()?, vmid, &section, || {
            platform.nat_needs_conntrack_zone()
        }));
    if !steps.dry_run {
        plan = check_result(steps, vmid)?;
    }
    Ok(EnableResult {
        vmid,
        snapshot,
        outcome: EnableOutcome::Guarded(Box::new(plan)),
    })
}

/// Reports anything that would still keep the container offline or prevent its next start. Returns
/// the active plan.
fn check_result(steps: &mut Steps<impl Platform>, vmid: Vmid) -> Result<NetworkPlan> {
    let platform = steps.platform;
    let locked = platform.lock_container(vmid)?;
    let facts = Facts::gather(&locked)?;
    // The container may have started in the meantime, and `pct set` has reconnected its NICs.
    let plan = reconcile(&facts, &[])?.plan;
    platform.record_policy_history()?;
    let node = facts.node().clone();
    let container = facts.container().clone();
    let init = locked.init();
    drop(locked);

    if let Some(init) = init
        && !platform.await_leases(&plan, init, Duration::from_secs(5))?
    {
        let message = "no DHCP server confirmed the container's address, so it is offline until its next lease";
        steps
            .findings
            .push(Finding::warn(Id::NoLease, message).fix(command!["pct", "reboot", vmid]));
    }
    let start = platform.start_facts(&node, &container);
    for finding in
        Assessment::of_start(&node, &container, &container.config.next_start(), &start).findings
    {
        match finding.severity {
            Severity::Refuse => {
                let message = format!(
                    "the container's next start would be refused: {}",
                    finding.message
                );
                steps.findings.push(Finding {
                    severity: Severity::Warn,
                    message,
                    ..finding
                });
            }
            Severity::Warn => steps.findings.push(finding),
            Severity::Note => {}
        }
    }
    Ok(plan)
}
