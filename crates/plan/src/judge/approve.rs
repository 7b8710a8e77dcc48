//! Approves plans. This module is the only source of plans that may be applied.

use super::assess::Assessment;
use super::facts::{Container, Node, StartFacts};
use super::process;
use crate::model::container_id::ContainerId;
use crate::model::facts::InitProcess;
use crate::model::finding::{Finding, Id};
use crate::model::mark::Mark;
use crate::model::plan::{Egress, NetworkPlan, SnapshotPlan};
use crate::policy::AccessEntry;

/// A plan that passed its checks. The fields are private, so a refused plan cannot be turned into
/// an approved one.
pub struct Approved {
    /// None if the container has no id. It is not assigned one while its policy cannot be trusted.
    id: Option<ContainerId>,
    network: NetworkPlan,
    snapshots: SnapshotPlan,
    chain: Option<String>,
    mark: Option<Mark>,
}

impl Approved {
    fn new(assessment: &Assessment) -> Self {
        let Assessment {
            identity,
            network,
            snapshots,
            ..
        } = assessment;
        Self {
            id: Some(identity.id),
            network: network.clone(),
            snapshots: snapshots.clone(),
            chain: identity.policy.chain.clone(),
            mark: Some(identity.mark(network)),
        }
    }

    pub fn id(&self) -> Option<ContainerId> {
        self.id
    }

    pub fn network(&self) -> &NetworkPlan {
        &self.network
    }

    pub fn snapshots(&self) -> &SnapshotPlan {
        &self.snapshots
    }

    pub fn chain(&self) -> Option<&str> {
        self.chain.as_deref()
    }

    /// Returns the mark to write, or None if `VMID.fw` must not be changed.
    pub fn mark(&self) -> Option<&Mark> {
        self.mark.as_ref()
    }
}

fn unless_refused(assessment: Assessment) -> (Vec<Finding>, Option<Approved>) {
    if assessment.findings.iter().any(Finding::refuses) {
        return (assessment.findings, None);
    }
    let approved = Approved::new(&assessment);
    (assessment.findings, Some(approved))
}

/// Checks a start in the `pre-start` phase. Returns no plan if any finding refuses the start.
pub fn start(
    node: &Node,
    container: &Container,
    start: &StartFacts,
) -> (Vec<Finding>, Option<Approved>) {
    let mut assessment = Assessment::of_start(node, container, &container.config.current, start);
    // The hook was called, so agentguard is the hookscript, even if the admin has linked or wrapped
    // it under another name.
    assessment
        .findings
        .retain(|finding| !matches!(finding.id, Id::Unguarded | Id::MarkOnly));
    unless_refused(assessment)
}

/// Checks a start in the `start-host` phase, when the container's process exists but init has not
/// run yet.
pub fn boot(
    node: &Node,
    container: &Container,
    process: &InitProcess,
) -> (Vec<Finding>, Option<Approved>) {
    let mut assessment = Assessment::of_isolation(node, container, &container.config.current);
    let Assessment {
        findings,
        identity,
        network,
        ..
    } = &mut assessment;
    if !findings.iter().any(Finding::refuses) {
        findings.extend(process::judge(
            container.vmid,
            process,
            &identity.policy.waive,
        ));
        findings.extend(process::judge_links(network, process));
    }
    unless_refused(assessment)
}

/// Checks a container for `agentguard enable`. `process` is given if the container is running.
pub fn enable(
    node: &Node,
    container: &Container,
    process: Option<&InitProcess>,
) -> (Vec<Finding>, Option<Approved>) {
    let mut assessment = Assessment::of_isolation(node, container, &container.config.current);
    let Assessment {
        findings, identity, ..
    } = &mut assessment;
    // `enable` is how the admin accepts a copy or replaces a damaged mark, so neither may refuse
    // it.
    findings.retain(|finding| !matches!(finding.id, Id::Clone | Id::Mark));
    if let Some(process) = process
        && !findings.iter().any(Finding::refuses)
    {
        findings.extend(process::judge(
            container.vmid,
            process,
            &identity.policy.waive,
        ));
    }
    unless_refused(assessment)
}

/// Approves an update of the rules between two starts.
///
/// This always returns a plan. If the policy cannot be trusted, it is the last valid plan without
/// the `revoked` entries or, if there is none, a plan that blocks all traffic.
pub fn change(
    node: &Node,
    container: &Container,
    revoked: &[AccessEntry],
) -> (Vec<Finding>, Approved) {
    let assessment = Assessment::of_network(node, container, &container.config.current);
    let mut approved = Approved::new(&assessment);
    if !assessment.is_untrusted() {
        return (assessment.findings, approved);
    }

    approved.id = assessment.identity.known_id();
    approved.chain = container
        .active_rules
        .as_ref()
        .and_then(|rules| rules.chain.clone());
    approved.network = match &container.active_rules {
        Some(rules) if !container.is_quarantined => rules.plan.clone(),
        _ => assessment.network.without_nics(),
    };
    for opening in revoked {
        let names = if let AccessEntry::Name(entry) = opening {
            node.policy.expand(entry)
        } else {
            Vec::new()
        };
        opening.remove_from_plan(&mut approved.network, &names);
    }

    let is_narrowed = container
        .active_rules
        .as_ref()
        .is_some_and(|rules| rules.plan != approved.network);
    let must_write = container.is_quarantined || (is_narrowed && container.mark.is_ok());
    approved.mark = must_write.then(|| unaccepted_mark(container, approved.id));
    (assessment.findings, approved)
}

/// Like [`change`], but writes an id into the container's mark even if its policy cannot be
/// trusted.
pub fn assign_id(node: &Node, container: &Container) -> Approved {
    let (_, mut approved) = change(node, container, &[]);
    if approved.id.is_none() {
        approved.id = Some(container.spare_id);
        approved.mark = Some(unaccepted_mark(container, approved.id));
    }
    approved
}

/// Assigns an id to a copy that has not started yet, without accepting the copy. Its first start
/// still compares its policy with that of its source.
pub fn assign_id_only(node: &Node, container: &Container) -> Approved {
    let approved = assign_id(node, container);
    Approved {
        mark: Some(unaccepted_mark(container, approved.id)),
        ..approved
    }
}

/// Builds a mark that keeps the VMID, egress mode and profile of the old mark, so that a copy is
/// still recognized as a copy.
pub fn unaccepted_mark(container: &Container, id: Option<ContainerId>) -> Mark {
    let old = container.readable_mark();
    Mark {
        vmid: old.map_or(container.vmid, |old| old.vmid),
        id,
        egress: old.map_or(Egress::None, |old| old.egress),
        profile: old.and_then(|old| old.profile.clone()),
        is_inherited: old.is_some_and(|old| old.is_inherited),
        quarantined: container.is_quarantined,
        added: Default::default(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::text::join;
    use crate::testing::facts::{GUARDED, OWN_MARK, container, node, running, start_facts};
    use crate::testing::samples::{id, ids};

    const BROKEN: &str = "[container.101]\nalow = []\nallow = ['10.0.0.9']";
    const COPY: &str = "v1 vmid=100 id=100-000000000001 egress=none";

    #[test]
    fn a_refused_start_has_no_plan() {
        let approves = |config: &str, policy: &str| {
            start(
                &node(policy),
                &container(&format!("{GUARDED}{config}"), ""),
                &start_facts(),
            )
            .1
            .is_some()
        };
        assert!(approves("", ""));
        assert!(!approves("unprivileged: 0\n", "") && !approves("", BROKEN));
    }

    #[test]
    fn a_process_that_differs_from_the_config_has_no_plan() {
        let (findings, approved) = boot(
            &node(""),
            &container(GUARDED, OWN_MARK),
            &InitProcess::default(),
        );
        assert_eq!(ids(&findings), ["privileged"]);
        assert!(approved.is_none());
    }

    #[test]
    fn enable_accepts_a_copy_and_gives_it_an_id_of_its_own() {
        let copy = container(GUARDED, COPY);
        assert!(start(&node(""), &copy, &start_facts()).1.is_none());
        let mark = enable(&node(""), &copy, None).1.unwrap().mark.unwrap();
        assert_eq!((mark.vmid, mark.id), (copy.vmid, Some(copy.spare_id)));
    }

    #[test]
    fn a_broken_policy_keeps_the_last_good_plan_without_what_is_revoked() {
        let policy = "[defaults]\negress = 'allowlist'\nallow = ['10.0.0.1', '10.0.0.2']\ndomains = ['@codex', 'a.example']";
        let container = running(policy);
        let (_, kept) = change(&node(BROKEN), &container, &[]);
        assert_eq!(
            (kept.network, kept.mark),
            (container.active_rules.clone().unwrap().plan, None)
        );

        let revoked = [
            "10.0.0.1".parse().unwrap(),
            "@codex".parse().unwrap(),
            AccessEntry::Inbound("22".parse().unwrap()),
        ];
        let (_, Approved { network, mark, .. }) = change(&node(BROKEN), &container, &revoked);
        assert_eq!(
            [
                join(network.allow),
                join(network.domains),
                join(network.inbound)
            ],
            ["10.0.0.2", "a.example", ""]
        );
        assert_eq!(mark.unwrap().id, Some(id(1)));
    }

    #[test]
    fn a_quarantine_blocks_all_traffic_regardless_of_the_policy() {
        for policy in ["", BROKEN, "not TOML"] {
            let (_, approved) = change(
                &node(policy),
                &Container {
                    is_quarantined: true,
                    ..running("")
                },
                &[],
            );
            assert!(
                approved.network.nics.is_empty() && approved.mark.unwrap().quarantined,
                "{policy}"
            );
        }
    }

    #[test]
    fn a_quarantine_does_not_accept_a_copy() {
        let copy = Container {
            is_quarantined: true,
            ..container(GUARDED, COPY)
        };
        let mark = change(&node(""), &copy, &[]).1.mark.unwrap();
        assert_eq!(
            (mark.vmid.to_string(), mark.egress),
            ("100".into(), Egress::None)
        );
    }
}
