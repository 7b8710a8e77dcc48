//! Runs all checks of a container, and computes the plan that it would get.

use time::OffsetDateTime;

use agentguard_pve::container::ConfigSection;
use agentguard_pve::firewall::GuestFirewall;
use agentguard_sys::files::MAX_SIZE;

use super::facts::{Container, LockoutFacts, Node, StartFacts};
use super::free_space::{self, StorageUsages};
use super::identity::{self, Identity};
use super::{
    fixes, guest_firewall, health, isolation, lints, lockout, network, snapshots, stray_lines,
    truncation,
};
use crate::command;
use crate::model::facts::{SERVICE, firewall_file};
use crate::model::finding::{Finding, Id};
use crate::model::fix::Fix;
use crate::model::net::Net;
use crate::model::plan::{NetworkPlan, SnapshotPlan};
use crate::render::firewall::with_guard;

/// The findings and plans for a container, for display only. Applying a plan requires a
/// [`super::approve::Approved`].
pub struct Assessment {
    pub findings: Vec<Finding>,
    pub identity: Identity,
    pub network: NetworkPlan,
    pub snapshots: SnapshotPlan,
}

/// Returns whether this finding means that the plan itself cannot be trusted. A refused NIC does
/// not, because it is simply left out of the plan.
pub fn invalidates_plan(finding: &Finding) -> bool {
    finding.refuses()
        && matches!(
            finding.id,
            Id::Policy
                | Id::PolicyTruncated
                | Id::Hostname
                | Id::UnknownOwner
                | Id::Clone
                | Id::Mark
        )
}

impl Assessment {
    /// Returns whether any finding means that the plan cannot be trusted.
    pub fn is_untrusted(&self) -> bool {
        self.findings.iter().any(invalidates_plan)
    }

    /// Returns the contents of `VMID.fw` as this plan would write them.
    pub fn firewall_file(&self, container: &Container) -> Vec<u8> {
        with_guard(
            container.firewall.as_deref(),
            &self.network,
            &self.identity.mark(&self.network),
        )
    }

    /// Checks only what determines the network rules: the policy, the container's identity and its
    /// NICs.
    pub fn of_network(node: &Node, container: &Container, section: &ConfigSection) -> Self {
        let vmid = container.vmid;
        let identity = Identity::of(container, &node.policy);
        let mut findings = identity.errors.clone();
        findings.extend(truncation::judge(container, &identity, &node.policy));
        findings.extend(identity::judge(container, section, &identity, &node.policy));

        let (mut network, mut network_findings) = network::plan(&network::NetworkInput {
            vmid,
            section,
            policy: &identity.policy,
            environment: &node.environment,
            ovs_bridges: &container.ovs_bridges,
            // Without the service, nothing would update a stale lease from an earlier start.
            leases: if node.service_is_up || container.active_rules.is_some() {
                &container.leases
            } else {
                &[]
            },
            follows_leases: node.service_is_up,
        });
        if !identity.errors.is_empty() {
            // The list may be empty only because one of its entries could not be parsed.
            network_findings.retain(|finding| finding.id != Id::NoDomains);
        }
        findings.extend(network_findings);
        findings.extend(lints::judge(node, &identity, section));

        // A temporary failure to resolve a name or read a file must not make the servers in
        // question reachable from a running container.
        if let Some(rules) = &container.active_rules
            && node.environment.is_incomplete()
        {
            network.local =
                Net::remove_nested(network.local.iter().chain(&rules.plan.local).copied());
        }
        if container.is_quarantined {
            network = NetworkPlan {
                quarantined: true,
                ..network.without_nics()
            };
            let finding = Finding::warn(
                Id::Quarantined,
                "the container is quarantined, so it has no network",
            );
            findings.push(finding.fix(command!["agentguard", "release", vmid]));
        }
        Self {
            findings,
            identity,
            network,
            snapshots: SnapshotPlan::default(),
        }
    }

    /// Checks what must hold on every kind of start. Pending changes are checked too, because a
    /// reboot from inside the container applies them.
    pub fn of_isolation(node: &Node, container: &Container, section: &ConfigSection) -> Self {
        let vmid = container.vmid;
        let mut assessment = Self::of_network(node, container, section);
        let waivers = &assessment.identity.policy.waive;
        let mut more = isolation::judge(node, vmid, section, waivers);
        let next = container.config.next_start();
        if next != *section {
            more.extend(isolation::judge(node, vmid, &next, waivers));
            more.extend(
                Self::of_network(node, container, &next)
                    .findings
                    .into_iter()
                    .filter(Finding::refuses),
            );
        }
        more.extend(isolation::unreadable_lines(vmid, &container.config));
        more.extend(service_down(node, &assessment.network));
        for finding in more {
            if !assessment.findings.contains(&finding) {
                assessment.findings.push(finding);
            }
        }
        assessment
    }

    /// Runs all checks of the `pre-start` phase, and plans the snapshots.
    pub fn of_start(
        node: &Node,
        container: &Container,
        section: &ConfigSection,
        start: &StartFacts,
    ) -> Self {
        let vmid = container.vmid;
        let mut assessment = Self::of_isolation(node, container, section);
        let file = assessment.firewall_file(container);
        let Self {
            findings,
            identity,
            network,
            ..
        } = &mut assessment;
        findings.extend(node_findings(start, identity));
        findings.extend(stray_lines::judge(
            vmid,
            &container.config,
            &identity.policy.waive,
        ));
        if file.len() > MAX_SIZE {
            let message =
                "with agentguard's rules, the container's firewall file would be larger than 1 MiB";
            let finding = Finding::refuse(Id::FirewallSize, message).at(firewall_file(vmid), None);
            findings.push(
                finding.fix("remove rules from that file, or entries from `allow` and `inbound`"),
            );
        }
        findings.extend(judge_lockout(
            &start.lockout,
            node.policy.lockout_only_warns,
        ));
        if let Ok(LockoutFacts {
            firewall, rules, ..
        }) = &start.lockout
        {
            let guest = GuestFirewall::read_at(&firewall_file(vmid), &file, firewall);
            findings.extend(guest_firewall::judge(
                &network.widest(),
                section,
                &guest,
                firewall,
            ));
            findings.extend(guest_firewall::layer_off(network, section, firewall, rules));
        }

        let (plan, finding) = snapshots::plan(&snapshots::SnapshotInput {
            vmid,
            config: &container.config,
            section,
            policy: &identity.policy,
            node: &node.name,
            storages: &node.storages,
            just_rolled_back: start.just_rolled_back,
            now: start.now,
        });
        findings.extend(finding);
        assessment.snapshots = plan;
        assessment
    }

    /// Predicts the result of the free space check, which a real start performs only just before it
    /// takes its snapshot.
    pub fn predict_free_space(
        &mut self,
        container: &Container,
        section: &ConfigSection,
        usages: &StorageUsages,
        now: OffsetDateTime,
    ) {
        if self.snapshots.take.is_none() {
            return;
        }
        let Some(shortage) = free_space::shortage(section, usages) else {
            return;
        };
        let mode = self.identity.policy.snapshots;
        let finding =
            health::free_space_forecast(container.vmid, &container.config, mode, &shortage, now);
        if finding.id == Id::Snapshot {
            self.snapshots = SnapshotPlan::default();
        }
        self.findings.push(finding);
    }
}

/// Returns the findings about the node, as opposed to the container.
fn node_findings(start: &StartFacts, identity: &Identity) -> Vec<Finding> {
    let mut findings = Vec::new();
    findings.extend(start.missing_hook_file.map(health::missing_hook_file));
    if !start.has_quorum {
        findings.push(health::no_quorum());
    }
    if let Some(chain) = &identity.policy.chain
        && !start.chain_exists
    {
        let finding = Finding::refuse(
            Id::Chain,
            format!("the chained hookscript {chain} does not exist"),
        );
        let command = match identity.own_chain {
            Some(_) => fixes::set(identity.id.vmid, ["--delete", "chain"]),
            None => command!["agentguard", "set", "defaults", "--delete", "chain"],
        };
        findings.push(
            finding
                .key("chain")
                .fix(Fix::run("restore the file, or remove the setting", command)),
        );
    }
    findings
}

fn judge_lockout(facts: &Result<LockoutFacts, String>, only_warns: bool) -> Vec<Finding> {
    let LockoutFacts {
        firewall,
        admins,
        ssh_ports,
        ..
    } = match facts {
        Ok(facts) => facts,
        Err(reason) => {
            let new = if only_warns {
                Finding::warn
            } else {
                Finding::refuse
            };
            let finding = new(
                Id::LockoutUnchecked,
                "cannot tell whether the datacenter firewall would lock you out",
            );
            return vec![finding.because(reason).fix("repair that file")];
        }
    };
    let mut findings = lockout::judge(firewall, admins, ssh_ports, !only_warns);
    for finding in &mut findings {
        if let Some(because) = &mut finding.because
            && finding.id == Id::Lockout
            && !firewall.enabled()
        {
            *because += " (it is off now, and judged as if it were on)";
        }
    }
    findings
}

pub fn service_down(node: &Node, plan: &NetworkPlan) -> Option<Finding> {
    if node.service_is_up || !plan.uses_service_dns() {
        return None;
    }
    let finding = Finding::warn(
        Id::ServiceDown,
        "no name will resolve, and the container cannot reach any new internet address",
    )
    .because(format!(
        "egress = \"{}\" needs {SERVICE}, which is not running",
        plan.egress
    ));
    Some(finding.fix(command!["systemctl", "start", SERVICE]))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::facts::{GUARDED, OWN_MARK, container, node, running, start_facts};
    use crate::testing::samples::ids;

    fn refusals(config: &str, policy: &str, start: &StartFacts) -> Vec<String> {
        let container = container(&format!("{GUARDED}{config}"), "");
        let mut assessment =
            Assessment::of_start(&node(policy), &container, &container.config.current, start);
        assessment.findings.retain(Finding::refuses);
        ids(&assessment.findings)
    }

    #[test]
    fn each_obstacle_on_the_node_refuses() {
        let chain = "[defaults]\nchain = 'local:snippets/mine.sh'";
        let unreadable = || StartFacts {
            lockout: Err("no such file".into()),
            ..start_facts()
        };
        assert!(refusals("", chain, &start_facts()).is_empty());
        assert_eq!(
            refusals(
                "",
                chain,
                &StartFacts {
                    chain_exists: false,
                    ..start_facts()
                }
            ),
            ["chain"]
        );
        assert_eq!(
            refusals(
                "",
                "",
                &StartFacts {
                    has_quorum: false,
                    ..start_facts()
                }
            ),
            ["no-quorum"]
        );
        assert_eq!(
            refusals(
                "",
                "",
                &StartFacts {
                    missing_hook_file: Some("x"),
                    ..start_facts()
                }
            ),
            ["lxc-hook"]
        );
        assert_eq!(refusals("", "", &unreadable()), ["lockout-unchecked"]);
        assert!(refusals("", "lockout = 'warn'", &unreadable()).is_empty());
    }

    #[test]
    fn a_pending_change_refuses_once() {
        let config = "mp0: /srv,mp=/srv\n[pve:pending]\nnet1: name=eth1,bridge=vmbr0\n";
        assert_eq!(
            refusals(config, "[defaults]\nsnapshots = 'off'", &start_facts()),
            ["bind-mount", "nic"]
        );
    }

    #[test]
    fn egress_by_name_warns_while_the_service_is_down() {
        let container = container(GUARDED, OWN_MARK);
        let node = Node {
            service_is_up: false,
            ..node("[defaults]\negress = 'learn'")
        };
        let assessment = Assessment::of_isolation(&node, &container, &container.config.current);
        assert_eq!(ids(&assessment.findings), ["service-down"]);
    }

    #[test]
    fn a_server_whose_name_stops_resolving_stays_local() {
        let container = running("[defaults]\ndeny = ['203.0.113.7']");
        let mut node = node("");
        let local = |node: &Node| {
            Assessment::of_network(node, &container, &container.config.current)
                .network
                .local
        };
        assert_eq!(local(&node), []);
        node.environment.unresolved.push("nas".into());
        assert_eq!(local(&node), ["203.0.113.7".parse().unwrap()]);
    }
}
