//! Judges a container and plans for it. Changes nothing.

use std::path::Path;

use anyhow::Result;
use time::OffsetDateTime;

use super::admins::AdminAccess;
use super::gather::{Container, Node, ovs_bridges};
use crate::judge::{guest_firewall, identity, isolation, lockout, network, snapshots};
use crate::model::facts::firewall_file;
use crate::model::finding::{Finding, Id, Verdict};
use crate::model::net::Net;
use crate::model::plan::{NetworkPlan, SnapshotPlan};
use crate::node;
use crate::node::container::lxc;
use crate::node::filter::records::running;
use crate::node::host::service;
use crate::node::proxmox::pmxcfs;
use crate::policy::Effective;
use crate::pve::container::Section;
use crate::pve::firewall::GuestFirewall;
use crate::render::firewall::with_guard;
use crate::sys::files;

pub struct Assessment {
    pub findings: Vec<Finding>,
    pub policy: Effective,
    pub network: NetworkPlan,
    pub snapshots: SnapshotPlan,
}

impl Assessment {
    pub fn verdict(&self) -> Verdict {
        Verdict::of(&self.findings)
    }

    /// Only what decides the rules: the policy, whose container this is, and its NICs.
    pub fn of_network(node: &Node, container: &Container, section: &Section) -> Result<Self> {
        let vmid = container.vmid;
        let (policy, mut findings) = (node.policy.effective(vmid), node.policy.errors(vmid));
        let mark = container.mark.clone().unwrap_or_else(|problem| {
            let fix =
                format!("upgrade agentguard on this node, or write the mark anew: agentguard enable {vmid}");
            findings.push(Finding::refuse(Id::Mark, problem).at(firewall_file(vmid), None).fix(fix));
            None
        });
        findings.extend(identity::judge(vmid, section, mark.as_ref(), &node.policy));
        let input = network::Input {
            vmid,
            section,
            policy: &policy,
            around: &node.around,
            ovs_bridges: &ovs_bridges(section)?,
        };
        let (mut network, about_network) = network::plan(&input);
        // An entry that could not be read is why the list is empty.
        let is_sound = findings.iter().all(|finding| finding.id != Id::Policy);
        findings.extend(about_network.into_iter().filter(|finding| is_sound || finding.id != Id::NoDomains));
        // A name that fails to resolve for a moment must not open its server to a running container.
        if let Some(applied) = running(vmid).filter(|_| !node.around.unresolved.is_empty()) {
            network.local = Net::outermost(network.local.into_iter().chain(applied.plan.local));
        }
        if container.is_quarantined() {
            network = NetworkPlan { quarantined: true, ..network.without_nics() };
            let finding = Finding::warn(Id::Quarantined, "it is quarantined, so it has no network");
            findings.push(finding.fix(format!("agentguard release {vmid}")));
        }
        Ok(Self { findings, policy, network, snapshots: SnapshotPlan::default() })
    }

    /// What must hold on every kind of start. A pending change is one reboot from inside away, so it counts too.
    pub fn of_isolation(node: &Node, container: &Container, section: &Section) -> Result<Self> {
        let (vmid, mut assessment) = (container.vmid, Self::of_network(node, container, section)?);
        let next = container.config.next_start();
        let mut more = isolation::judge(vmid, section, &assessment.policy.waive);
        if next != *section {
            more.extend(isolation::judge(vmid, &next, &assessment.policy.waive));
            more.extend(
                Self::of_network(node, container, &next)?.findings.into_iter().filter(Finding::refuses),
            );
        }
        more.extend(isolation::unreadable_lines(vmid, &container.config));
        more.extend(service_down(&assessment.network));
        for finding in more {
            if !assessment.findings.contains(&finding) {
                assessment.findings.push(finding);
            }
        }
        Ok(assessment)
    }

    /// Everything that `pre-start` checks and plans.
    pub fn of_start(node: &Node, container: &Container, section: &Section) -> Result<Self> {
        let (vmid, mut assessment) = (container.vmid, Self::of_isolation(node, container, section)?);
        let Self { findings, policy, network, .. } = &mut assessment;
        findings.extend(obstacles(node, policy));

        let rendered = with_guard(container.firewall.as_deref(), network);
        if rendered.len() > files::MAX_SIZE {
            let finding = Finding::refuse(
                Id::FirewallSize,
                "with agentguard's rules its firewall file would be larger than 1 MiB",
            );
            findings.push(
                finding
                    .at(firewall_file(vmid), None)
                    .fix("remove rules from it, or entries from `allow` and `inbound`"),
            );
        }
        match node.firewall().and_then(|firewall| Ok((AdminAccess::discover(node, &[])?, firewall))) {
            Ok((admins, firewall)) => {
                let (who, refuses) = (&admins.who, !node.policy.lockout_only_warns);
                findings.extend(lockout::judge(&firewall, who, &admins.ssh_ports, refuses));
                for lockout in findings.iter_mut().filter(|f| f.id == Id::Lockout && !firewall.enabled()) {
                    lockout
                        .because
                        .iter_mut()
                        .for_each(|why| *why += " (it is off now, and judged as if it were on)");
                }
                let guest = GuestFirewall::read_at(&firewall_file(vmid), &rendered, &firewall);
                findings.extend(guest_firewall::judge(network, section, &guest, &firewall));
            }
            Err(error) => {
                let finding = if node.policy.lockout_only_warns { Finding::warn } else { Finding::refuse };
                let finding = finding(
                    Id::LockoutUnchecked,
                    "cannot tell whether the datacenter firewall would lock you out",
                );
                findings.push(finding.because(format!("{error:#}")).fix("repair that file"));
            }
        }

        let (plan, finding) = snapshots::plan(&snapshots::Input {
            vmid,
            config: &container.config,
            section,
            policy,
            storages: &node.storages,
            just_rolled_back: node::proxmox::snapshots::fresh_rollback(vmid).is_some(),
            now: OffsetDateTime::now_utc(),
        });
        findings.extend(finding);
        assessment.snapshots = plan;
        Ok(assessment)
    }
}

/// What is wrong with the node rather than the container.
fn obstacles(node: &Node, policy: &Effective) -> Vec<Finding> {
    let mut findings = Vec::from_iter(missing_lxc_hook());
    findings.extend(pmxcfs::no_quorum());
    if let Some(chain) = &policy.chain
        && node
            .storages
            .snippet(chain)
            .is_none_or(|path| files::bounded(&path, |path| path.metadata()).is_err())
    {
        let finding = Finding::refuse(Id::Chain, format!("the chained hookscript {chain} does not exist"));
        findings.push(finding.key("chain").fix("put it back, or remove `chain` from the policy"));
    }
    findings
}

pub fn service_down(plan: &NetworkPlan) -> Option<Finding> {
    (plan.is_served() && !service::is_up()).then(|| {
        Finding::warn(Id::ServiceDown, "no name will resolve, and it will reach nothing new on the internet")
            .because(format!("egress = \"{}\" needs {}, which is not running", plan.egress, service::UNIT))
            .fix(format!("systemctl start {}", service::UNIT))
    })
}

pub fn missing_lxc_hook() -> Option<Finding> {
    let missing = [lxc::DROP_IN, lxc::SHIM].into_iter().find(|path| !Path::new(path).exists())?;
    let finding = Finding::refuse(
        Id::LxcHook,
        format!("{missing} is missing, so a reboot from inside would go unchecked"),
    );
    Some(finding.fix("install the agentguard package again"))
}
