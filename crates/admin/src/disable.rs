//! The `disable` command. It works even if the policy file is invalid.

use anyhow::{Result, bail};
use serde::Serialize;

use agentguard_guard::held_lock::HeldLock;
use agentguard_plan::command;
use agentguard_plan::judge::facts::{Container, has_hookscript};
use agentguard_plan::judge::identity::{Identity, SectionOwner};
use agentguard_plan::judge::snapshots::id_in;
use agentguard_plan::model::event::EventKind;
use agentguard_plan::model::facts::{POLICY_FILE, firewall_file};
use agentguard_plan::model::finding::{Finding, Id};
use agentguard_plan::model::fix::Fix;
use agentguard_plan::policy::{MaskedPolicy, Policy};
use agentguard_pve::id::Vmid;

use crate::change::lock::require_changeable;
use crate::change::section::{Edit, SectionEdit, keep_section_without_id};
use crate::change::settings::{self, ConfigChanges};
use crate::change::steps::Steps;
use crate::change::summary::Summary;
use crate::labels::{render, update_notes};
use crate::platform::Platform;

/// Returns the hookscript that the container had before it was guarded. Adds a warning and returns
/// `None` if the policy file does not show this reliably.
fn previous_hookscript(steps: &mut Steps<impl Platform>, container: &Container) -> Option<String> {
    let platform = steps.platform;
    let vmid = container.vmid;
    let file = platform.policy_file();
    let masked = MaskedPolicy::of(
        file.as_ref()
            .ok()
            .and_then(Option::as_deref)
            .unwrap_or_default(),
    );
    let identity = Identity::of(container, &Policy::parse(&masked.readable));
    let is_unreadable = file.is_err()
        || masked.hides(vmid)
        || identity
            .errors
            .iter()
            .any(|error| error.key.as_deref() == Some("chain"));
    let is_in_doubt = identity.owner != SectionOwner::This && identity.own_chain.is_some();
    if is_unreadable || is_in_doubt {
        let last_good = container
            .active_rules
            .as_ref()
            .and_then(|rules| rules.chain.clone());
        let script = last_good.or(identity.own_chain).unwrap_or("SCRIPT".into());
        let finding = Finding::warn(
            Id::Chain,
            "cannot tell from the policy whether the container had a hookscript before",
        );
        steps
            .findings
            .push(finding.at(POLICY_FILE, None).fix(Fix::run(
                "if it had one",
                command!["pct", "set", vmid, "--hookscript", script],
            )));
        return None;
    }
    identity.own_chain
}

/// Removes the container's rules and mark. Returns false if the container was quarantined in the
/// meantime.
fn remove_rules(
    steps: &mut Steps<impl Platform>,
    vmid: Vmid,
    forget_chain: bool,
    was_guarded: bool,
) -> Result<bool> {
    let platform = steps.platform;
    let locked = platform.lock_container(vmid)?;
    let container = platform.container(vmid)?;
    if container.is_quarantined {
        return Ok(false);
    }
    if forget_chain {
        let unset: Edit = Box::new(|editor, _| {
            editor.unset("chain");
            Ok(())
        });
        let edit = SectionEdit::unbound(vmid, unset);
        edit.run(steps, "remove `chain`", || Ok(()))?;
    }
    if container
        .config
        .snapshots
        .values()
        .filter_map(id_in)
        .all(|id| id.vmid != vmid)
    {
        keep_section_without_id(steps, &container);
    }
    if was_guarded || container.is_guarded() || platform.has_rules(vmid) {
        steps.run(
            format!(
                "remove the container's rules from {} and from the kernel",
                firewall_file(vmid)
            ),
            || {
                locked.remove_guard()?;
                platform.log(vmid, EventKind::Policy, "the guard was removed");
                Ok(())
            },
        )?;
    }
    Ok(true)
}

/// The result of `disable`.
#[derive(Serialize)]
pub struct DisableResult {
    #[serde(skip)]
    pub vmid: Vmid,
}

impl Summary for DisableResult {
    fn summary(&self) -> String {
        let vmid = &self.vmid;
        format!("CT {vmid} is not guarded; its snapshots stay")
    }
}

/// Removes the guard from a container and restores its previous hookscript.
pub fn disable(steps: &mut Steps<impl Platform>, vmid: Vmid) -> Result<DisableResult> {
    let platform = steps.platform;
    let quarantined = || format!("CT {vmid} is quarantined; first run: agentguard release {vmid}");
    let _lock = platform.lock_command(vmid)?;
    let container = platform.container(vmid)?;
    require_changeable(platform, &container)?;
    if container.is_quarantined {
        bail!(quarantined());
    }
    let section = &container.config.current;
    let chain = if container.is_guarded() {
        previous_hookscript(steps, &container)
    } else {
        None
    };
    let mut changes = ConfigChanges::new();
    if has_hookscript(section) {
        changes.push(("hookscript".into(), chain.clone()));
    }
    if let Some(tags) = render::tags(section.get("tags").unwrap_or_default(), false) {
        changes.push(("tags".into(), Some(tags).filter(|tags| !tags.is_empty())));
    }
    // Change the hookscript first. Otherwise a start or the service would restore the rules.
    settings::set(steps, vmid, &changes)?;

    let is_chain_restored = chain.is_some()
        && (has_hookscript(section) || section.get("hookscript") == chain.as_deref());
    if !remove_rules(steps, vmid, is_chain_restored, container.is_guarded())? {
        let as_before = changes
            .into_iter()
            .map(|(key, _)| (key.clone(), section.get(&key).map(String::from)));
        settings::set(steps, vmid, &as_before.collect())?;
        bail!(quarantined());
    }
    update_notes(steps, vmid);
    Ok(DisableResult { vmid })
}
