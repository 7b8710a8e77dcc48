//! Determines a container's identity, and whether the policy section for its VMID belongs to it.
//!
//! VMIDs are reused and hostnames change, so the id in the mark decides. The id is also stored in
//! the record of a running container and in the descriptions of its snapshots, neither of which a
//! copy inherits. A container whose mark was deleted or edited is therefore still recognized, and
//! keeps the restrictions of its section.

use agentguard_pve::container::ConfigSection;
use agentguard_pve::id::Vmid;

use super::facts::{Container, has_hookscript};
use super::fixes;
use super::snapshots::{self, id_in};
use crate::command;
use crate::model::container_id::ContainerId;
use crate::model::credentials::{self, Confidence};
use crate::model::facts::{HOOKSCRIPT, POLICY_FILE, config_file, firewall_file};
use crate::model::finding::{Finding, Id};
use crate::model::fix::Fix;
use crate::model::mark::Mark;
use crate::model::plan::NetworkPlan;
use crate::model::profile::ProfileName;
use crate::policy::{EffectivePolicy, Policy};

/// The container that the policy section `[container.VMID]` belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SectionOwner {
    /// The section belongs to this container, applies to any container, or does not exist.
    This,
    /// The section belongs to an earlier container with this VMID, and is ignored.
    Earlier,
    /// The section applies, but starts are refused until the administrator adopts or resets it.
    /// Either it has no id and names a different hostname, or it has an id and the container has
    /// none, as after the restore of a backup from before ids existed.
    Uncertain,
}

/// A container's id, and the policy that applies to it.
#[derive(Clone, Debug)]
pub struct Identity {
    pub id: ContainerId,
    /// False if the id is newly generated. The container has it only once its mark is written.
    pub is_known: bool,
    /// Whether version 0.1.0 guarded the container, and it has not been given an id since.
    pub predates_ids: bool,
    pub owner: SectionOwner,
    /// The profile, if it is named only in the container's mark.
    pub inherited: Option<ProfileName>,
    /// The effective policy of the container.
    pub policy: EffectivePolicy,
    /// The errors in the policy file that affect the container.
    pub errors: Vec<Finding>,
    /// The hookscript that the container had before it was guarded.
    pub own_chain: Option<String>,
}

/// Returns every id recorded for this container (not for the source of a copy), most recent first.
pub fn known_ids(container: &Container) -> Vec<ContainerId> {
    let in_mark = container.readable_mark().and_then(|mark| mark.id);
    let in_record = container.active_rules.as_ref().and_then(|rules| rules.id);
    let in_snapshots = container.config.snapshots.values().rev().filter_map(id_in);
    let all = in_record.into_iter().chain(in_mark).chain(in_snapshots);
    all.filter(|id| id.vmid == container.vmid).collect()
}

/// Returns the profile inherited through the mark. A copy keeps its source's profile until its own
/// section overrides it.
///
/// Anyone who may edit the container's firewall can edit its mark, so a section with the
/// container's id takes precedence.
fn inherited_profile(
    container: &Container,
    section: Option<Vmid>,
    policy: &Policy,
) -> Option<ProfileName> {
    let mark = container.readable_mark()?;
    if let Some(vmid) = section {
        let was_in_section = mark.vmid == vmid && !mark.is_inherited;
        if was_in_section
            || policy.section_id(vmid).is_some()
            || policy.section_profile(vmid).is_some()
        {
            return None;
        }
    }
    mark.profile.clone()
}

impl Identity {
    /// Determines the container's identity and resolves its policy.
    pub fn of(container: &Container, policy: &Policy) -> Self {
        let vmid = container.vmid;
        let known = known_ids(container);
        let has_old_snapshots = container
            .config
            .snapshots
            .iter()
            .any(|(name, snapshot)| snapshots::predates_ids(name, snapshot));
        let has_old_mark = container
            .readable_mark()
            .is_some_and(|mark| mark.vmid == vmid && mark.id.is_none());
        let predates_ids = known.is_empty() && (has_old_mark || has_old_snapshots);
        let hostname = container.config.current.get("hostname").unwrap_or_default();

        let owner = match policy.section_id(vmid) {
            Some(id) if known.contains(&id) => SectionOwner::This,
            // The snapshots prove that the container already had this VMID before sections had ids.
            Some(_) if predates_ids && has_old_snapshots => SectionOwner::This,

            Some(_) if predates_ids => SectionOwner::Uncertain,
            Some(_) => SectionOwner::Earlier,
            None if policy
                .section_hostname(vmid)
                .is_some_and(|name| name != hostname) =>
            {
                SectionOwner::Uncertain
            }
            None => SectionOwner::This,
        };
        let id = match policy.section_id(vmid) {
            Some(id) if owner == SectionOwner::This => Some(id),
            _ => known.first().copied(),
        };
        let section = (owner != SectionOwner::Earlier && policy.has_section(vmid)).then_some(vmid);
        let inherited = inherited_profile(container, section, policy);
        let mut errors =
            section.map_or(policy.global_errors().to_vec(), |vmid| policy.errors(vmid));
        errors.extend(
            inherited
                .iter()
                .flat_map(|name| policy.inherited_errors(vmid, name)),
        );
        let effective = policy.resolve(section, inherited.as_ref());
        if let Some(error) = policy
            .secrets_error
            .as_ref()
            .filter(|_| !effective.missing_secrets.is_empty())
        {
            errors.push(
                Finding::refuse(Id::Policy, error)
                    .key("secrets")
                    .fix(Fix::run(
                        "or remove its secrets",
                        fixes::set(vmid, ["--secrets", ""]),
                    )),
            );
        }
        Self {
            id: id.unwrap_or(container.spare_id),
            is_known: id.is_some(),
            predates_ids,
            owner,
            policy: effective,
            inherited,
            errors,
            own_chain: section
                .and_then(|vmid| policy.own_chain(vmid))
                .map(String::from),
        }
    }

    /// Returns the VMID whose policy section applies, or None if that section belongs to an earlier
    /// container.
    pub fn section(&self) -> Option<Vmid> {
        (self.owner != SectionOwner::Earlier).then_some(self.id.vmid)
    }

    /// Builds the mark to write for this plan.
    pub fn mark(&self, plan: &NetworkPlan) -> Mark {
        let profile = self.policy.profile.clone();
        Mark {
            profile,
            is_inherited: self.inherited.is_some(),
            ..Mark::new(self.id, plan)
        }
    }

    pub fn known_id(&self) -> Option<ContainerId> {
        self.is_known.then_some(self.id)
    }
}

fn adopt_or_reset(vmid: Vmid) -> Fix {
    Fix::run(
        "if the section is this container's",
        fixes::set(vmid, ["--adopt"]),
    )
    .and(Fix::run(
        "if it is an earlier container's",
        fixes::set(vmid, ["--reset"]),
    ))
}

/// Refuses a section that has no id and was written for a different hostname.
pub fn other_hostname(vmid: Vmid, hostname: &str, policy: &Policy) -> Option<Finding> {
    let expected = policy.section_hostname(vmid)?;
    if expected == hostname || policy.section_id(vmid).is_some() {
        return None;
    }
    let expected = credentials::redact(expected, Confidence::Possible);
    let message = format!(
        "[container.{vmid}] was written for `{expected}`, but this container is `{hostname}`"
    );
    Some(
        Finding::refuse(Id::Hostname, message)
            .key("hostname")
            .at(POLICY_FILE, None)
            .fix(adopt_or_reset(vmid)),
    )
}

fn judge_section(container: &Container, identity: &Identity, policy: &Policy) -> Option<Finding> {
    let vmid = container.vmid;
    let was_stricter = |mark: &Mark| mark.vmid == vmid && mark.egress < identity.policy.egress;
    let finding = match identity.owner {
        SectionOwner::This => return None,
        SectionOwner::Uncertain if policy.section_id(vmid).is_none() => {
            return other_hostname(
                vmid,
                container.config.current.get("hostname").unwrap_or_default(),
                policy,
            );
        }
        SectionOwner::Uncertain => Finding::refuse(
            Id::UnknownOwner,
            format!("cannot tell whether [container.{vmid}] is this container's"),
        )
        .because("the mark in the container's firewall file has no id"),
        SectionOwner::Earlier if container.readable_mark().is_some_and(was_stricter) => {
            let message = format!(
                "[container.{vmid}] has another container's id, and the defaults allow more"
            );
            Finding::refuse(Id::UnknownOwner, message)
                .because("the container last ran with a stricter `egress`")
        }
        SectionOwner::Earlier => {
            let message =
                format!("[container.{vmid}] is ignored: it has the id of an earlier container");
            Finding::warn(Id::EarlierSection, message)
        }
    };
    Some(
        finding
            .key("id")
            .at(POLICY_FILE, None)
            .fix(adopt_or_reset(vmid)),
    )
}

fn judge_copy(
    vmid: Vmid,
    mark: &Mark,
    effective: &EffectivePolicy,
    policy: &Policy,
) -> Option<Finding> {
    let source = mark.vmid;
    // A copy of a copy may have the VMID of the original, but its mark has the id of the
    // intermediate copy.
    if source == vmid && mark.id.is_none_or(|id| id.vmid == vmid) {
        return None;
    }
    let key = looser_key(
        effective,
        mark,
        &policy.intact().resolve(Some(source), mark.profile.as_ref()),
    )?;
    let message = format!(
        "the container is a copy of CT {source}, and its `{key}` would be looser than the source's"
    );
    let mut fix = Fix::run("to accept that", command!["agentguard", "enable", vmid]);
    if policy.has_section(source) {
        let command = if source == vmid {
            fixes::set(vmid, ["--adopt"])
        } else {
            fixes::set(vmid, ["--copy-from"]).args([source])
        };
        fix = Fix::run("to give the copy the same policy", command).and(fix);
    }
    Some(
        Finding::refuse(Id::Clone, message)
            .key(key)
            .at(firewall_file(vmid), None)
            .fix(fix),
    )
}

fn judge_hookscript(vmid: Vmid, section: &ConfigSection, is_marked: bool) -> Option<Finding> {
    if has_hookscript(section) {
        return None;
    }
    let finding = if is_marked {
        let message = "the container stays confined, but without the hookscript it gets no snapshot and no lockout check";
        Finding::warn(Id::MarkOnly, message)
            .because(format!(
                "a rollback to an older snapshot removes the hookscript, but not {vmid}.fw"
            ))
            .fix(
                Fix::from(command!["agentguard", "enable", vmid]).and(Fix::run(
                    "or remove the guard",
                    command!["agentguard", "disable", vmid],
                )),
            )
    } else {
        // Unlike `pct set`, `enable` preserves an existing hookscript by chaining it.
        let fix = match section.get("hookscript") {
            Some(_) => command!["agentguard", "enable", vmid],
            None => fixes::set_config(vmid, "hookscript", HOOKSCRIPT),
        };
        Finding::note(
            Id::Unguarded,
            "the container is not guarded yet; this is what the guard would do",
        )
        .fix(fix)
    };
    Some(finding.key("hookscript").at(config_file(vmid), None))
}

/// Checks the container's mark, the ownership of its policy section, and its hookscript.
pub fn judge(
    container: &Container,
    section: &ConfigSection,
    identity: &Identity,
    policy: &Policy,
) -> Vec<Finding> {
    let vmid = container.vmid;
    let mut findings = Vec::new();
    if let Err(problem) = &container.mark {
        let fix = Fix::run(
            "upgrade agentguard on this node, or write its rules again",
            command!["agentguard", "enable", vmid],
        );
        findings.push(
            Finding::refuse(Id::Mark, problem)
                .at(firewall_file(vmid), None)
                .fix(fix),
        );
    }
    findings.extend(judge_section(container, identity, policy));
    if let Some(mark) = container.readable_mark() {
        findings.extend(judge_copy(vmid, mark, &identity.policy, policy));
    }
    findings.extend(judge_hookscript(
        vmid,
        section,
        container.readable_mark().is_some(),
    ));
    findings
}

/// Returns the policy key in which a copy would be less restricted than its source. The copy's own
/// `allow` and `waive` entries are ignored, because the admin chose them.
fn looser_key(
    copy: &EffectivePolicy,
    mark: &Mark,
    source: &EffectivePolicy,
) -> Option<&'static str> {
    if copy.egress > mark.egress.min(source.egress) {
        Some("egress")
    } else {
        copy.weaker_restriction(source)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::plan::Egress;
    use crate::testing::facts::{GUARDED, OWN_MARK, container};
    use crate::testing::samples::{id, ids};

    const SECTION: &str = "[container.101]\nid = '101-000000000001'\negress = 'none'\n";

    fn judged(config: &str, mark: &str, policy: &str) -> (Identity, Vec<Finding>) {
        let container = container(&format!("{GUARDED}{config}"), mark);
        let policy = Policy::parse(policy.as_bytes());
        let identity = Identity::of(&container, &policy);
        let findings = judge(&container, &container.config.current, &identity, &policy);
        (identity, findings)
    }

    #[test]
    fn a_rename_changes_nothing() {
        let (identity, findings) = judged(
            "hostname: new\n",
            OWN_MARK,
            &format!("{SECTION}hostname = 'old'"),
        );
        assert_eq!(
            (identity.id, identity.policy.egress, findings),
            (id(1), Egress::None, vec![])
        );
    }

    #[test]
    fn a_new_container_or_a_copy_inherits_nothing() {
        for mark in [
            "",
            "v1 vmid=100 id=100-000000000001 egress=internet",
            "v1 vmid=100 egress=internet",
        ] {
            let (identity, findings) = judged(
                "",
                mark,
                &format!("{SECTION}alow = 1\nchain = 'a:snippets/b'"),
            );
            assert_eq!(ids(&findings), ["earlier-section"], "{mark}");
            assert!(!identity.is_known && identity.id != id(1));
            assert_eq!(identity.policy, Policy::default().defaults());
            assert_eq!((identity.errors, identity.own_chain), (vec![], None));
        }
    }

    #[test]
    fn a_copy_of_a_copy_is_a_copy_under_its_first_vmid_too() {
        let mark = "v1 vmid=101 id=900-000000000002 egress=internet";
        let section = |key| format!("[container.101]\nid = '101-000000000001'\n{key}");
        assert_eq!(
            ids(&judged("", mark, &section("allow = ['10.0.0.1']")).1),
            ["earlier-section"]
        );
        assert_eq!(
            ids(&judged("", mark, &section("inbound = []")).1),
            ["earlier-section", "clone"]
        );
        assert_eq!(
            ids(&judged("", &mark.replace("internet", "none"), "").1),
            ["clone"]
        );
    }

    #[test]
    fn a_snapshot_before_the_first_start_claims_no_section() {
        for snapshot in [
            "[agentguard-base]\n",
            "[agentguard-base]\n#agentguard%3A base\n#id none\n",
        ] {
            assert_eq!(
                judged(snapshot, "", SECTION).0.owner,
                SectionOwner::Earlier,
                "{snapshot}"
            );
        }
    }

    #[test]
    fn a_section_without_an_id_goes_by_hostname_or_applies_to_anyone() {
        let ids_of = |section: &str| {
            ids(&judged("hostname: a\n", "", &format!("[container.101]\n{section}")).1)
        };
        assert_eq!(ids_of("hostname = 'b'"), ["hostname"]);
        assert!(ids_of("hostname = 'a'").is_empty() && ids_of("keep = 2").is_empty());
    }

    #[test]
    fn deleting_or_editing_the_mark_does_not_shed_the_section() {
        let snapshots = [
            "[agentguard-base]\n#base\n#id 101-000000000001\n",
            "[agentguard-base]\n#agentguard%3A base\n",
        ];
        let cases = [
            (snapshots[0], ""),
            (
                snapshots[0],
                "v1 vmid=101 id=101-000000000002 egress=internet",
            ),
            (snapshots[0], "v1 vmid=101 egress=internet"),
            (snapshots[1], ""),
        ];
        for (snapshot, mark) in cases {
            let (identity, findings) = judged(snapshot, mark, SECTION);
            assert_eq!(
                (identity.id, identity.policy.egress, findings),
                (id(1), Egress::None, vec![]),
                "{mark}"
            );
        }
    }

    #[test]
    fn an_uncertain_owner_refuses_the_start() {
        for mark in [
            "v1 vmid=101 egress=internet",
            "v1 vmid=101 id=101-000000000002 egress=allowlist",
        ] {
            assert_eq!(
                ids(&judged("", mark, SECTION).1),
                ["unknown-owner"],
                "{mark}"
            );
        }
    }

    #[test]
    fn a_copy_is_never_looser_than_its_source_or_its_mark() {
        let key = |egress: &str, policy: &str| {
            let (_, mut findings) = judged("", &format!("v1 vmid=100 egress={egress}"), policy);
            findings.pop().and_then(|finding| finding.key)
        };
        assert_eq!(
            key("internet", "[container.100]\nallow = ['10.0.0.1']"),
            None
        );
        assert_eq!(key("allowlist", "[defaults]\negress = 'allowlist'"), None);
        assert_eq!(key("allowlist", "").unwrap(), "egress");
        assert_eq!(
            key("internet", "[container.100]\negress = 'none'").unwrap(),
            "egress"
        );
        assert_eq!(
            key("internet", "[container.100]\ndeny = ['203.0.113.7']").unwrap(),
            "deny"
        );
        assert_eq!(
            key("internet", "[container.100]\ninbound = []").unwrap(),
            "inbound"
        );
        assert_eq!(
            key("internet", "[container.100]\ndns = ['10.0.0.1']").unwrap(),
            "dns"
        );
    }

    #[test]
    fn a_copy_keeps_its_sources_profile_until_its_own_section_overrides_it() {
        let profile = |mark: &str, policy: &str| {
            let (identity, findings) = judged(
                "",
                &format!("{mark} egress=allowlist profile=claude"),
                policy,
            );
            assert_eq!(findings, [], "{mark}");
            identity.policy.profile.map(|name| name.to_string())
        };
        let own = "vmid=101 id=101-000000000001";
        assert_eq!(
            profile("v1 vmid=100", "[container.100]\nprofile = 'claude'").unwrap(),
            "claude"
        );
        assert_eq!(
            profile(&format!("v2 {own}"), "[container.101]\nkeep = 2").unwrap(),
            "claude"
        );
        assert_eq!(
            profile(&format!("v2 {own}"), "[container.101]\nprofile = 'codex'").unwrap(),
            "codex"
        );
        // A backup that is restored after `destroy` has removed the section.
        assert_eq!(profile(&format!("v1 {own}"), "").unwrap(), "claude");
        assert_eq!(
            profile(&format!("v1 {own}"), "[container.101]\nkeep = 2"),
            None
        );
        assert_eq!(profile(&format!("v2 {own}"), SECTION), None);
    }

    #[test]
    fn a_missing_or_broken_profile_refuses_only_its_own_containers() {
        let mark = "v1 vmid=100 egress=internet profile=mine";
        assert_eq!(ids(&judged("", mark, "").0.errors), ["policy"]);
        assert_eq!(
            ids(&judged("", mark, "[profile.mine]\nalow = []").0.errors),
            ["policy"]
        );
        assert_eq!(
            judged("", OWN_MARK, "[profile.mine]\nalow = []").0.errors,
            []
        );
    }

    #[test]
    fn the_table_of_guarded_containers_holds() {
        let unescape = |text: &str| {
            text.replace("\\n", "\n")
                .replace("\\r", "\r")
                .replace("\\t", "\t")
        };
        let rows: Vec<_> = include_str!("../../../../tests/fixtures/guarded.tsv")
            .lines()
            .skip(1)
            .collect();
        assert!(rows.len() > 20);
        for row in rows {
            let [answer, config, firewall] = row.split('\t').collect::<Vec<_>>()[..] else {
                panic!("{row}")
            };
            let mark = Mark::find(unescape(firewall).as_bytes());
            let container = Container {
                mark,
                ..container(&unescape(config), "")
            };
            assert_eq!(container.is_guarded(), answer == "yes", "{row}");
        }
    }
}
