//! The `set defaults` and `set profile.NAME` commands, which change settings that several
//! containers share.

use anyhow::{Result, bail, ensure};

use agentguard_guard::gather;
use agentguard_guard::node::proxmox::pmxcfs::{self, require_quorum};
use agentguard_guard::node::proxmox::policy_store;
use agentguard_guard::permit::{Facts, LockedContainer};
use agentguard_guard::reconcile::reconcile;
use agentguard_plan::command;
use agentguard_plan::judge::assess::invalidates_plan;
use agentguard_plan::judge::identity::Identity;
use agentguard_plan::model::event::refusal_reasons;
use agentguard_plan::model::facts::POLICY_FILE;
use agentguard_plan::model::finding::{Finding, Severity};
use agentguard_plan::model::profile::ProfileName;
use agentguard_plan::model::text::join;
use agentguard_plan::policy::secrets::clash;
use agentguard_plan::policy::{KeyChange, MaskedPolicy, Policy, TrackedPolicy};
use agentguard_pve::id::Vmid;

use super::result::{SetOutcome, SetResult, SetTarget};
use crate::change::section::cannot_edit;
use crate::change::steps::Steps;

fn changed(
    old: Option<&[u8]>,
    profile: Option<&ProfileName>,
    changes: &[KeyChange],
) -> Result<Option<Vec<u8>>> {
    let original = old.unwrap_or_default();
    if MaskedPolicy::of(original).readable != original {
        bail!(cannot_edit(refusal_reasons(
            Policy::parse(original).global_errors()
        )));
    }
    let mut file = original.to_vec();
    for change in changes {
        let edited = match profile {
            Some(name) => change.apply_to_profile(&file, name),
            None => change.apply_to_defaults(&file),
        };
        file = edited.map_err(cannot_edit)?;
    }
    Ok(if file == original {
        old.map(Vec::from)
    } else {
        Some(file)
    })
}

/// Applies the policy to one container. Returns the errors that make it keep its last valid rules.
fn apply(vmid: Vmid) -> Result<Vec<Finding>> {
    let locked = LockedContainer::take(vmid)?;
    let facts = Facts::gather(&locked)?;
    if !facts.container().is_guarded() {
        return Ok(Vec::new());
    }
    Ok(reconcile(&facts, &[])?
        .findings
        .into_iter()
        .filter(invalidates_plan)
        .collect())
}

/// Runs the step that applies a shared change to one container.
pub(crate) fn apply_to(steps: &mut Steps, vmid: Vmid) {
    let mut errors = Vec::new();
    steps.try_run(
        format!("apply it to CT {vmid}"),
        command!["agentguard", "enable", vmid],
        || {
            errors = apply(vmid)?;
            Ok(())
        },
    );
    for error in errors {
        let message = format!("CT {vmid} keeps its old rules: {}", error.message);
        steps.findings.push(Finding {
            severity: Severity::Warn,
            message,
            ..error
        });
    }
}

/// Changes a profile or, without one, `[defaults]` and the top-level keys. Applies the change on
/// this node. On other nodes, the service applies it.
pub fn set_shared(
    steps: &mut Steps,
    profile: Option<&ProfileName>,
    changes: &[KeyChange],
) -> Result<SetResult> {
    let node = pmxcfs::node_name()?;
    require_quorum()?;
    let sets_profile = |change: &KeyChange| matches!(change, KeyChange::Value("profile", _));
    ensure!(
        !changes.iter().any(sets_profile),
        "--profile is for one container; name its VMID"
    );
    for change in changes {
        if let KeyChange::List("secrets", names) = change {
            let names: Vec<_> = names.iter().filter_map(|name| name.parse().ok()).collect();
            let secrets = pmxcfs::secrets().map(|store| store.without_values());
            clash::check(&secrets.unwrap_or_default(), &names).map_err(cannot_edit)?;
        }
    }
    let target = SetTarget::Shared(profile.cloned());
    let change = |policy: &TrackedPolicy| policy.edit(|file| changed(file, profile, changes));
    let old = policy_store::read()?;
    let new = change(&old)?;
    let policy = new.parse();
    steps.findings.extend_from_slice(policy.global_errors());
    steps.findings.extend_from_slice(
        profile
            .and_then(|name| policy.profile_errors(name))
            .unwrap_or_default(),
    );
    let is_valid = steps.findings.is_empty();
    steps.findings.extend(policy.warnings(None, profile));
    if new == old {
        return Ok(SetResult::checked(steps, SetOutcome::Unchanged(target)));
    }
    steps.run(format!("{} in {POLICY_FILE}", join(changes)), || {
        policy_store::update(change)
    })?;

    let concerns_rules = !changes.iter().all(KeyChange::sets_top_level_key);
    if concerns_rules && is_valid {
        for container in gather::guarded_on(&node)? {
            let vmid = container.vmid;
            if profile.is_some()
                && Identity::of(&container, &policy).policy.profile.as_ref() != profile
            {
                continue;
            }
            apply_to(steps, vmid);
        }
    }
    Ok(SetResult::checked(steps, SetOutcome::Changed(target)))
}

/// `set defaults --restore`: writes the settings that a truncation has removed back into the policy file.
pub fn restore(steps: &mut Steps) -> Result<SetResult> {
    let node = pmxcfs::node_name()?;
    require_quorum()?;
    let change = |policy: &TrackedPolicy| {
        let file = policy
            .restored()
            .map_err(|_| cannot_edit(refusal_reasons(policy.parse().global_errors())))?;
        Ok(TrackedPolicy::new(Some(file), &policy.history))
    };
    let old = policy_store::read_with_history()?;
    change(&old)?;
    if old.lost().is_empty() {
        return Ok(SetOutcome::Restored { settings: 0 }.into());
    }
    steps.run(
        format!("put back {} in {POLICY_FILE}", join(old.lost())),
        || policy_store::update(change),
    )?;
    for container in gather::guarded_on(&node)? {
        apply_to(steps, container.vmid);
    }
    Ok(SetOutcome::Restored {
        settings: old.lost().len(),
    }
    .into())
}
