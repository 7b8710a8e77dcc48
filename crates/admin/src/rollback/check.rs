//! Checks whether a container could start with the config that a rollback restores.

use agentguard_plan::command;
use agentguard_plan::judge::assess::Assessment;
use agentguard_plan::judge::facts::{Container, Node, StartFacts};
use agentguard_plan::judge::fixes;
use agentguard_plan::judge::identity::SectionOwner;
use agentguard_plan::model::facts::config_file;
use agentguard_plan::model::finding::{Finding, Id, Severity};
use agentguard_plan::model::fix::{Fix, FixStep};
use agentguard_pve::container::{ConfigEntry, ConfigSection};
use agentguard_pve::id::Vmid;

/// A planned rollback to the snapshot `name`.
pub struct Rollback<'a> {
    pub name: &'a str,
    /// The settings that the `rollback` command changes afterwards.
    pub changes: &'a [(String, Option<String>)],
    /// Whether `rollback` starts the container afterwards.
    pub restarts: bool,
    /// Whether HA would restart the container in the middle of a plain `pct rollback`.
    pub under_ha: bool,
}

fn after(container: &Container, rollback: &Rollback) -> Container {
    let mut after = container.clone();
    let mut section = container
        .config
        .snapshots
        .get(rollback.name)
        .cloned()
        .unwrap_or_default();
    section.keys.remove("lock");
    for (key, value) in rollback.changes {
        section.set(key, value.as_deref());
    }
    after.config.current = section;
    after.config.pending = ConfigSection::default();
    after
}

/// Returns the config entry on the line that a finding refers to.
fn entry_of<'a>(section: &'a ConfigSection, finding: &Finding) -> Option<&'a ConfigEntry> {
    section
        .entries()
        .find(|entry| Some(entry.line) == finding.line)
}

/// Rewrites a finding's fix for a setting in the snapshot. `pct set` changes the current config,
/// which the rollback discards, so only the policy commands of the original fix are kept.
fn fix_in_snapshot(
    vmid: Vmid,
    rollback: &Rollback,
    snapshot: &ConfigSection,
    finding: &Finding,
) -> Fix {
    let name = rollback.name;
    // These steps are worded to stand alone.
    let mut leading = Vec::new();
    if let Some(entry) = entry_of(snapshot, finding)
        && agentguard_plan::judge::stray_lines::can_delete(entry)
    {
        leading = Fix::run(
            "delete it from the snapshot",
            fixes::delete_line(vmid, entry, Some(name)),
        )
        .steps;
    }
    let changes_policy = |step: &&FixStep| {
        step.commands
            .iter()
            .any(|command| command.starts_with(&["agentguard", "set"]))
    };
    let mut original = finding.fix.iter().flat_map(|fix| &fix.steps);
    leading.extend(original.next().filter(changes_policy).cloned());
    // The later steps of a fix are already worded as alternatives, so they cannot come first.
    let alternatives = original.filter(changes_policy).cloned();

    let mut commands = Vec::new();
    if rollback.under_ha {
        commands.push(command!["pct", "stop", vmid]);
        commands.push(command!["lxc-wait", "-n", vmid, "-s", "STOPPED", "-t", 180]);
    }
    commands.push(command!["pct", "rollback", vmid, name]);
    let mut last = Fix::run_all("roll back anyway, and correct it before a start", commands).steps;
    if leading.is_empty() {
        leading.append(&mut last);
    }
    let mut leading = leading.into_iter();
    let steps = leading
        .next()
        .into_iter()
        .chain(leading.map(as_alternative))
        .chain(alternatives)
        .chain(last.into_iter().map(as_alternative));
    Fix {
        steps: steps.collect(),
    }
}

/// Words a step as an alternative to the one before it.
fn as_alternative(step: FixStep) -> FixStep {
    let label = if step.label.is_empty() {
        "or".into()
    } else {
        format!("or {}", step.label)
    };
    FixStep { label, ..step }
}

/// Returns the findings that would refuse a start after this rollback. If the container stays
/// stopped, a finding that already applies is only a warning, because the rollback does not make it
/// worse.
pub fn judge(
    node: &Node,
    container: &Container,
    start: &StartFacts,
    rollback: &Rollback,
) -> Vec<Finding> {
    let vmid = container.vmid;
    let name = rollback.name;
    let current = container.config.next_start();
    let now = Assessment::of_start(node, container, &current, start);
    let after = after(container, rollback);
    let section = &after.config.current;
    let mut findings = Assessment::of_start(node, &after, section, start).findings;
    findings.retain(Finding::refuses);
    if now.identity.owner == SectionOwner::This {
        // `rollback` replaces the section's `hostname` with the container's id.
        findings.retain(|finding| finding.id != Id::Hostname);
    }
    for finding in &mut findings {
        let is_same = |old: &Finding| old.refuses() && old.has_same_cause(finding);
        if !rollback.restarts && now.findings.iter().any(is_same) {
            finding.severity = Severity::Warn;
        }
        if finding.file == Some(config_file(vmid)) {
            finding.fix = Some(fix_in_snapshot(vmid, rollback, section, finding));
        }
        finding.message = format!(
            "after a rollback to {name}, the container could not start: {}",
            finding.message
        );
    }
    findings
}

#[cfg(test)]
mod tests {
    use agentguard_plan::testing::facts::{GUARDED, OWN_MARK, container, node, start_facts};

    use super::*;

    fn judged(now: &str, then: &str, policy: &str, restarts: bool) -> Vec<(Id, Severity)> {
        let container = container(&format!("{GUARDED}{now}[old]\n{GUARDED}{then}"), OWN_MARK);
        let rollback = Rollback {
            name: "old",
            changes: &[],
            restarts,
            under_ha: false,
        };
        let findings = judge(&node(policy), &container, &start_facts(), &rollback);
        findings
            .into_iter()
            .map(|finding| (finding.id, finding.severity))
            .collect()
    }

    #[test]
    fn a_stopped_container_is_refused_only_what_the_snapshot_adds() {
        let device = "dev0: /dev/kvm\n";
        assert_eq!(
            judged("", device, "", false),
            [(Id::Device, Severity::Refuse)]
        );
        assert_eq!(
            judged(device, device, "", false),
            [(Id::Device, Severity::Warn)]
        );
        assert_eq!(
            judged(device, device, "", true),
            [(Id::Device, Severity::Refuse)]
        );
    }

    #[test]
    fn only_the_later_steps_of_a_fix_are_alternatives() {
        let container = container(
            &format!("{GUARDED}[old]\n{GUARDED}dev0: /dev/kvm\n"),
            OWN_MARK,
        );
        let rollback = Rollback {
            name: "old",
            changes: &[],
            restarts: false,
            under_ha: false,
        };
        let labels =
            |fix: Fix| -> Vec<_> { fix.steps.into_iter().map(|step| step.label).collect() };
        let mut finding = judge(&node(""), &container, &start_facts(), &rollback).remove(0);
        assert_eq!(
            labels(finding.fix.take().unwrap()),
            [
                "delete it from the snapshot",
                "or accept the risk",
                "or roll back anyway, and correct it before a start"
            ]
        );

        let waive = Fix::run("or waive it", command!["agentguard", "set", 101]);
        let finding = finding.fix(Fix::from(command!["pct", "set", 101]).and(waive));
        let fix = fix_in_snapshot(
            container.vmid,
            &rollback,
            &ConfigSection::default(),
            &finding,
        );
        assert_eq!(
            labels(fix),
            [
                "roll back anyway, and correct it before a start",
                "or waive it"
            ]
        );
    }

    #[test]
    fn what_the_rollback_discards_or_corrects_does_not_count() {
        assert_eq!(
            judged(
                "dev0: /dev/kvm\n[pve:pending]\ndev1: /dev/kvm\n",
                "",
                "",
                true
            ),
            []
        );
        assert_eq!(
            judged(
                "hostname: new\n",
                "hostname: old\n",
                "[container.101]\nhostname = 'new'",
                true
            ),
            []
        );
    }
}
