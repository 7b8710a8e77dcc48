//! Could the container start with the config that a rollback brings back?

use agentguard_plan::judge::assess::Assessment;
use agentguard_plan::judge::facts::{Container, Node, StartFacts};
use agentguard_plan::judge::fixes;
use agentguard_plan::judge::identity::Owner;
use agentguard_plan::model::facts::config_file;
use agentguard_plan::model::finding::{Finding, Id, Severity};
use agentguard_pve::container::Section;
use agentguard_pve::id::Vmid;

pub struct Rollback<'a> {
    pub name: &'a str,
    /// What `rollback` sets afterwards.
    pub changes: &'a [(String, Option<String>)],
    /// Whether `rollback` starts the container afterwards.
    pub restarts: bool,
    /// Whether HA would start it again in the middle of a bare `pct rollback`.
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
    after.config.pending = Section::default();
    after
}

/// `pct set` changes the present config, which the rollback discards. So only the policy's part of a fix stays.
fn fix_in_snapshot(
    vmid: Vmid,
    rollback: &Rollback,
    snapshot: &Section,
    finding: &Finding,
) -> String {
    let name = rollback.name;
    let entry = snapshot
        .entries()
        .find(|entry| Some(entry.line) == finding.line);
    let mut ways = Vec::new();
    if let Some(entry) = entry
        && agentguard_plan::judge::stray_lines::can_delete(entry)
    {
        ways.push(format!(
            "delete it from the snapshot: {}",
            fixes::delete_line(vmid, entry, Some(name))
        ));
    }
    let in_policy = finding
        .fix
        .iter()
        .flat_map(|fix| fix.lines())
        .filter(|way| way.contains("agentguard set"));
    ways.extend(in_policy.map(|way| way.trim_start_matches("or ").to_owned()));
    let mut command = format!("pct rollback {vmid} {name}");
    if rollback.under_ha {
        command = format!("pct stop {vmid} && lxc-wait -n {vmid} -s STOPPED -t 180 && {command}");
    }
    ways.push(format!(
        "roll back all the same, and correct it before a start: {command}"
    ));
    ways.join("\nor ")
}

/// What would refuse the start after this rollback. For a container that stays stopped, what refuses it already
/// is only a warning, because the rollback makes it no worse.
pub fn judge(
    node: &Node,
    container: &Container,
    start: &StartFacts,
    rollback: &Rollback,
) -> Vec<Finding> {
    let vmid = container.vmid;
    let name = rollback.name;
    let now = Assessment::of_start(node, container, &container.config.next_start(), start);
    let after = after(container, rollback);
    let section = &after.config.current;
    let mut findings = Assessment::of_start(node, &after, section, start).findings;
    findings.retain(Finding::refuses);
    if now.identity.owner == Owner::This {
        // `rollback` replaces the section's `hostname` with the container's id.
        findings.retain(|finding| finding.id != Id::Hostname);
    }
    for finding in &mut findings {
        let is_same = |old: &Finding| old.refuses() && old.message == finding.message;
        if !rollback.restarts && now.findings.iter().any(is_same) {
            finding.severity = Severity::Warn;
        }
        if finding.file == Some(config_file(vmid)) {
            finding.fix = Some(fix_in_snapshot(vmid, rollback, section, finding));
        }
        finding.message = format!(
            "after a rollback to {name} it could not start: {}",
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
    fn what_the_rollback_discards_or_puts_right_does_not_count() {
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
