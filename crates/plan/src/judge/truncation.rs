//! Refuses a policy that protects a container less only because the end of the file is missing.

use std::collections::BTreeMap;

use super::facts::Container;
use super::identity::{Identity, SectionOwner};
use crate::command;
use crate::model::facts::POLICY_FILE;
use crate::model::finding::{Finding, Id};
use crate::model::fix::{CommandLine, Fix};
use crate::model::text::{join, join_commas};
use crate::policy::{DomainEntry, Policy, SectionPath, Setting};

/// Returns whether the setting applied to the container, given its identity `before` the
/// truncation.
fn applied_to(setting: &Setting, before: &Identity) -> bool {
    match &setting.place {
        SectionPath::Top => false,
        SectionPath::Defaults => true,
        SectionPath::Presets => {
            let preset = DomainEntry::Preset(setting.key.clone());
            before
                .policy
                .domains
                .iter()
                .any(|(entry, _)| *entry == preset)
        }
        SectionPath::Profile(name) => before.policy.profile.as_ref() == Some(name),
        SectionPath::Container(vmid) => {
            *vmid == before.id.vmid
                && setting.identifies_owner() != (before.owner == SectionOwner::This)
        }
    }
}

/// Returns the commands that confirm the removal of these settings.
fn confirming_commands(settings: &[&Setting]) -> Vec<CommandLine> {
    let mut commands = Vec::new();
    let mut keys: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for setting in settings {
        let set = setting.place.set_command();
        match setting.place {
            _ if setting.identifies_owner() => commands.push(set.args(["--adopt"])),
            SectionPath::Presets => keys
                .entry(set)
                .or_default()
                .push(format!("presets.{}", setting.key)),
            _ => keys.entry(set).or_default().push(setting.key.clone()),
        }
    }
    commands.extend(
        keys.into_iter()
            .map(|(set, keys)| set.args(["--delete", &join_commas(keys)])),
    );
    commands
}

/// Refuses if settings lost from the policy file would leave the container less restricted.
pub fn judge(container: &Container, identity: &Identity, policy: &Policy) -> Option<Finding> {
    let lost = policy.lost.as_ref()?;
    let before = Identity::of(container, &lost.before);
    // The profile in the mark must not stand in for a lost section, which would hide the loss.
    let now = policy.resolve(identity.section(), before.inherited.as_ref());
    let has_section = policy.has_section(container.vmid);
    let lost_hostname_check = before.owner == SectionOwner::Uncertain
        && lost.before.section_id(container.vmid).is_none()
        && has_section;
    if !lost_hostname_check && !now.is_looser_than(&before.policy) {
        return None;
    }
    let is_cause = |setting: &&Setting| {
        setting.can_restrict()
            && applied_to(setting, &before)
            && (has_section || !setting.identifies_owner())
    };
    let causes: Vec<_> = lost.settings.iter().filter(is_cause).collect();
    let key = &causes.first()?.key;
    let message = format!(
        "the policy file was emptied or truncated, and has lost {}",
        join(&causes)
    );
    let restore = command!["agentguard", "set", "defaults", "--restore"];
    let fix = Fix::run("to put back all lost settings", restore).and(Fix::run_each(
        "if you removed them on purpose",
        confirming_commands(&causes),
    ));
    let finding = Finding::refuse(Id::PolicyTruncated, message)
        .key(key)
        .at(POLICY_FILE, None);
    Some(
        finding
            .because("without them the container would get more access, or lose snapshots or its hookscript")
            .fix(fix),
    )
}

#[cfg(test)]
mod tests;
