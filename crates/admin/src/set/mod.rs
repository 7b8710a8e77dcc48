//! The `set` command. Changes keys in a container's policy section, or adopts, resets or copies the
//! section.

pub mod result;
pub mod shared;

use anyhow::{Result, ensure};

use agentguard_guard::held_lock::HeldLock;
use agentguard_guard::permit::Facts;
use agentguard_plan::command;
use agentguard_plan::judge::approve::unaccepted_mark;
use agentguard_plan::judge::assess::{Assessment, invalidates_plan};
use agentguard_plan::judge::identity::{Identity, SectionOwner};
use agentguard_plan::model::facts::POLICY_FILE;
use agentguard_plan::model::finding::{Finding, Id};
use agentguard_plan::model::fix::Fix;
use agentguard_plan::model::text::{join, join_commas};
use agentguard_plan::policy::secrets::clash;
use agentguard_plan::policy::{Editor, EffectivePolicy, KeyChange, Policy};
use agentguard_pve::id::Vmid;
use agentguard_sys::clock;

use crate::access::allow::apply_edit;
use crate::change::section::{
    EditPurpose, SectionEdit, bind_to_hostname, drop_section, remove_section,
    write_inherited_profile,
};
use crate::change::steps::Steps;
use crate::labels::update_notes;
use crate::platform::Platform;
use result::{SetOutcome, SetResult, SetTarget};

/// The change that `set` makes to a container's section.
pub enum SectionChange {
    Adopt,
    Reset,
    CopyFrom(Vmid),
    Keys(Vec<KeyChange>),
}

/// Returns the findings that suggest the section belongs to another container. Only `--adopt` or
/// `--reset` resolves them.
fn ownership_findings(facts: &Facts<impl HeldLock>) -> Vec<Finding> {
    let vmid = facts.container().vmid;
    let (mut findings, _) = facts.judge_change(&[]);
    let global_errors = facts.node().policy.global_errors();
    findings.retain(|finding| match finding.id {
        Id::Hostname | Id::UnknownOwner => true,
        Id::Policy => finding.key.as_deref() == Some("id") && !global_errors.contains(finding),
        _ => false,
    });
    // If the file is not valid TOML, its sections are unknown, so report the syntax errors.
    if !facts.node().policy.has_section(vmid) {
        findings.extend(
            global_errors
                .iter()
                .filter(|error| error.key.is_none())
                .cloned(),
        );
    }
    findings
}

/// Edits the section and binds it to the container. Returns the resulting policy.
pub fn write(
    steps: &mut Steps<impl Platform>,
    facts: &Facts<impl HeldLock>,
    change: &SectionChange,
) -> Result<Policy> {
    let platform = steps.platform;
    let container = facts.container();
    let vmid = container.vmid;
    let permit = facts.judge_id_assignment();
    // A new id needs a mark, and a mark would guard the container. So an unguarded container is
    // bound by hostname instead.
    let owner = if container.is_guarded() {
        Some(permit.identity().id)
    } else {
        facts.identity().known_id()
    };
    let bind = move |editor: &mut Editor| {
        let Some(id) = owner else {
            return bind_to_hostname(editor, container);
        };
        editor.adopt(id);
        Ok(())
    };

    let inherited = facts.identity().inherited;
    let mut edit = SectionEdit {
        vmid,
        owner,
        replaces: false,
        inherited,
        purpose: EditPurpose::Close,
        edits: Vec::new(),
    };
    let what = match change {
        SectionChange::Reset => return drop_section(steps, vmid),
        SectionChange::Adopt => {
            ensure!(
                facts.node().policy.has_section(vmid),
                "{POLICY_FILE} has no section [container.{vmid}]"
            );
            edit.edits.push(Box::new(move |editor, _| bind(editor)));
            format!("bind [container.{vmid}] to it")
        }
        &SectionChange::CopyFrom(source) => {
            ensure!(
                source != vmid,
                "cannot copy the policy of CT {vmid} to itself; name a different container"
            );
            edit.purpose = EditPurpose::Open;
            let policy = &facts.node().policy;
            let inherited = platform
                .container(source)
                .ok()
                .and_then(|it| Identity::of(&it, policy).inherited);
            let has_section = policy.has_section(source);
            edit.edits.push(remove_section());
            edit.edits.push(Box::new(move |editor, _| {
                if has_section || inherited.is_none() {
                    editor.copy_section(source)?;
                }
                if let Some(name) = &inherited {
                    write_inherited_profile(editor, name, policy)?;
                }
                bind(editor)
            }));
            format!("copy [container.{source}] to [container.{vmid}]")
        }
        SectionChange::Keys(changes) => {
            edit.replaces = facts.identity().owner == SectionOwner::Earlier;
            for change in changes {
                edit.edits.push(Box::new(move |editor, _| {
                    let is_removal = matches!(change, KeyChange::Delete(_));
                    if owner.is_none() && !is_removal {
                        bind(editor)?;
                    }
                    change.apply(editor)
                }));
            }
            if changes
                .iter()
                .any(|change| ["secrets", "profile"].contains(&change.key()))
            {
                let secrets = platform.secrets().unwrap_or_default();
                edit.edits.push(Box::new(move |_, policy| {
                    clash::check(&secrets, &policy.listed_secrets())
                }));
            }
            join(changes)
        }
    };
    let store_id = || {
        if container.is_guarded() {
            HeldLock::write_firewall(&permit)
        } else {
            Ok(())
        }
    };
    Ok(edit.run(steps, &what, store_id)?.parse())
}

fn require_container_keys(vmid: Vmid, changes: &[KeyChange]) -> Result<()> {
    for change in changes {
        let key = change.key();
        ensure!(
            !change.sets_top_level_key(),
            "`{key}` applies to every container; use: agentguard set defaults --{key}"
        );
        ensure!(
            key != "id",
            "`id` identifies the container that owns the section; use `agentguard set {vmid}` with --adopt or --reset"
        );
    }
    Ok(())
}

/// Returns whether a finding is about the policy, and should be reported after a change.
fn concerns_policy(finding: &Finding) -> bool {
    invalidates_plan(finding)
        || matches!(
            finding.id,
            Id::DoubtfulEntry
                | Id::DomainsIdle
                | Id::NoDomains
                | Id::DoorToNode
                | Id::NoSecret
                | Id::SecretClash
                | Id::SecretsIdle
        )
}

/// Warns if adding a secret removed others, because the user may not expect `--secrets` to replace
/// the list.
fn replaced_secrets(before: &Identity, after: &EffectivePolicy) -> Option<Finding> {
    let old = before.policy.listed_secrets();
    let new = after.listed_secrets();
    let lost: Vec<_> = old.iter().filter(|name| !new.contains(name)).collect();
    if lost.is_empty() || new.iter().all(|name| old.contains(name)) {
        return None;
    }
    let all = join_commas(lost.iter().copied().chain(&new));
    let finding = Finding::warn(
        Id::NoSecret,
        format!("it no longer has these secrets: {}", join(lost)),
    );
    Some(finding.key("secrets").fix(Fix::run(
        "to keep them too",
        command!["agentguard", "set", before.id.vmid, "--secrets", all],
    )))
}

/// Points out the temporary entries of the lists that were replaced, because they still apply.
fn remaining_temporary_entries(
    vmid: Vmid,
    changes: &[KeyChange],
    policy: &EffectivePolicy,
) -> Option<Finding> {
    let is_replaced = |key| changes.iter().any(|change| change.key() == key);
    let remaining: Vec<_> = policy
        .temporary
        .iter()
        .filter(|grant| grant.applies_at(clock::now()) && is_replaced(grant.entry().key()))
        .filter(|grant| policy.expiry_of(grant.entry()).is_some())
        .map(|grant| &grant.source)
        .collect();
    if remaining.is_empty() {
        return None;
    }
    let message = format!("these temporary entries still apply: {}", join(remaining));
    let fix = Fix::run(
        "to end all temporary entries now",
        command!["agentguard", "set", vmid, "--delete", "temporary"],
    );
    Some(
        Finding::note(Id::StillOpen, message)
            .key("temporary")
            .fix(fix),
    )
}

/// Removes the profile from the container's mark. Without a section, the container would otherwise
/// inherit it.
fn drop_profile<P: Platform>(steps: &mut Steps<P>, locked: &P::ContainerLock) -> Result<()> {
    let facts = Facts::gather(locked)?;
    if let Some(name) = facts
        .container()
        .readable_mark()
        .and_then(|mark| mark.profile.clone())
    {
        let permit = facts.without_profile().judge_change(&[]).1;
        steps.run(format!("remove the profile {name} from its mark"), || {
            HeldLock::write_firewall(&permit)
        })?;
    }
    Ok(())
}

/// Changes a container's policy section, and applies the result if the container is guarded.
pub fn set(
    steps: &mut Steps<impl Platform>,
    vmid: Vmid,
    change: &SectionChange,
) -> Result<SetResult> {
    let platform = steps.platform;
    platform.node_name()?;
    platform.require_quorum()?;
    let exists = platform
        .guests()?
        .get(&vmid)
        .is_some_and(|guest| guest.kind == "lxc");
    if matches!(change, SectionChange::Reset) && !(exists && platform.container(vmid)?.is_guarded())
    {
        drop_section(steps, vmid)?;
        return Ok(SetOutcome::SectionRemoved(vmid).into());
    }

    platform.container(vmid)?;
    let locked = platform.lock_container(vmid)?;
    let facts = Facts::gather(&locked)?;
    if let SectionChange::Keys(changes) = change {
        require_container_keys(vmid, changes)?;
        if steps.refused_by(ownership_findings(&facts)) {
            return Ok(SetOutcome::Refused(vmid).into());
        }
    }
    let mut node = facts.node().clone();
    node.policy = write(steps, &facts, change)?;
    node.policy.secrets = platform.secrets().unwrap_or_default();
    steps.findings.extend(replaced_secrets(
        &facts.identity(),
        &node.policy.effective(vmid),
    ));
    if let SectionChange::Keys(changes) = change {
        let policy = node.policy.effective(vmid);
        steps
            .findings
            .extend(remaining_temporary_entries(vmid, changes, &policy));
    }
    let is_changed = !steps.done.is_empty();
    let is_guarded = facts.container().is_guarded();
    if is_guarded {
        if matches!(change, SectionChange::Reset) {
            drop_profile(steps, &locked)?;
        }
        apply_edit(steps, &locked, &[])?;
    } else {
        let note = Finding::note(
            Id::Unguarded,
            "the container is not guarded yet, so its policy has no effect",
        );
        steps
            .findings
            .push(note.fix(command!["agentguard", "enable", vmid]));
    }
    let mut container = platform.container(vmid)?;
    drop(locked);
    if is_guarded {
        update_notes(steps, vmid);
    }

    // A dry run has not stored the id that the section names, so simulate the mark.
    if steps.dry_run
        && is_changed
        && let Some(id) = node.policy.section_id(vmid)
    {
        container.mark = Ok(Some(unaccepted_mark(&container, Some(id))));
    }
    let findings = Assessment::of_network(&node, &container, &container.config.current).findings;
    steps
        .findings
        .extend(findings.into_iter().filter(concerns_policy));
    let outcome = match *change {
        SectionChange::Reset => SetOutcome::Reset(vmid),
        SectionChange::Adopt => SetOutcome::Adopted(vmid),
        SectionChange::CopyFrom(source) => SetOutcome::Copied { vmid, source },
        SectionChange::Keys(_) if is_changed => SetOutcome::Changed(SetTarget::Container(vmid)),
        SectionChange::Keys(_) => SetOutcome::Unchanged(SetTarget::Container(vmid)),
    };
    Ok(SetResult::checked(steps, outcome))
}
