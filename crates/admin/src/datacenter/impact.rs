//! Checks what enabling the datacenter firewall would break, other than the admin's access.

use std::net::IpAddr;

use agentguard_plan::model::finding::{Finding, Id};
use agentguard_plan::model::text::join;
use agentguard_pve::firewall::{CLUSTER_FW, NodeFirewall, Probe, ProbeProtocol, ReachState};
use agentguard_pve::id::Vmid;

/// The input of [`judge`].
pub struct FirewallEnableInput<'a> {
    pub firewall: &'a NodeFirewall,
    /// The other nodes.
    pub peers: &'a [IpAddr],
    pub runs_ceph: bool,
    pub serves_nfs: bool,
    pub mounts_nfs: bool,
    /// Unguarded guests whose own firewall is enabled, and would start to apply.
    pub affected_guests: &'a [Vmid],
}

/// Warns about Ceph, NFS and guests that enabling the datacenter firewall would affect.
pub fn judge(input: &FirewallEnableInput) -> Vec<Finding> {
    let is_open = |peer: &IpAddr, port| {
        let probe = Probe {
            source: (*peer).into(),
            destination: None,
            interface: None,
            protocol: ProbeProtocol::Tcp,
            port,
        };
        input.firewall.reach(&probe).state == ReachState::Open
    };
    let rule = |macro_name: &str, who: &str| {
        format!("add 'IN {macro_name} -source {who}' under [RULES] in {CLUSTER_FW}")
    };
    let mut findings = Vec::new();
    let ceph_passes = !input.peers.is_empty()
        && input.peers.iter().all(|peer| {
            [3300, 6789, 6800]
                .into_iter()
                .all(|port| is_open(peer, port))
        });
    if input.runs_ceph && !ceph_passes {
        let finding = Finding::warn(
            Id::Ceph,
            "this node runs Ceph, and no default rule allows its ports",
        );
        findings.push(finding.fix(rule("Ceph(ACCEPT)", "CEPH-NETWORK")));
    }
    if input.serves_nfs {
        let finding = Finding::warn(Id::Nfs, "this node serves NFS, and its clients need a rule");
        findings.push(finding.fix(rule("ACCEPT -p tcp -dport 111,2049", "CLIENTS")));
    } else if input.mounts_nfs {
        let finding = Finding::warn(
            Id::Nfs,
            "this node mounts NFS, and the server connects back for locks and delegations",
        );
        findings.push(finding.fix(format!(
            "use NFS 4.1 or later, or {}",
            rule("ACCEPT", "SERVER")
        )));
    }
    if !input.affected_guests.is_empty() {
        let message = format!(
            "the firewall rules of these guests begin to apply: {}",
            join(input.affected_guests)
        );
        findings.push(
            Finding::warn(Id::GuestRules, message)
                .fix("review the rules under Firewall in the web UI"),
        );
    }
    findings
}

#[cfg(test)]
mod tests {
    use agentguard_plan::model::finding::{Finding, Severity};
    use agentguard_plan::testing::samples::vmid;
    use agentguard_pve::firewall::{Inputs, NodeFirewall};

    use super::{FirewallEnableInput, judge};

    fn with_rules(rules: &str) -> NodeFirewall {
        NodeFirewall::read(&Inputs {
            cluster_fw: Some(format!("[RULES]\n{rules}\n").into()),
            ..Inputs::default()
        })
    }

    fn plain(firewall: &NodeFirewall) -> FirewallEnableInput<'_> {
        FirewallEnableInput {
            firewall,
            peers: &[],
            runs_ceph: false,
            serves_nfs: false,
            mounts_nfs: false,
            affected_guests: &[],
        }
    }

    /// Returns the rule quoted in a finding's fix.
    fn suggested(finding: &Finding) -> &str {
        finding.fix.as_ref().unwrap().steps[0]
            .label
            .split('\'')
            .nth(1)
            .unwrap()
    }

    #[test]
    fn a_plain_node_gets_no_warning() {
        assert_eq!(judge(&plain(&with_rules(""))), []);
    }

    #[test]
    fn the_rule_suggested_for_ceph_ends_the_warning_once_it_covers_every_peer() {
        let peers = ["10.0.0.2", "10.0.1.2"].map(|peer| peer.parse().unwrap());
        let findings = |rules: &str| {
            judge(&FirewallEnableInput {
                runs_ceph: true,
                peers: &peers,
                ..plain(&with_rules(rules))
            })
        };
        let rule = |network| suggested(&findings("")[0]).replace("CEPH-NETWORK", network);
        assert_eq!(findings(&rule("10.0.0.0/24"))[0].id, super::Id::Ceph);
        assert_eq!(findings(&rule("10.0.0.0/16")), []);
    }

    #[test]
    fn nfs_and_waiting_guests_only_warn() {
        let firewall = with_rules("");
        let only = |input| {
            let [finding] = <[Finding; 1]>::try_from(judge(&input)).unwrap();
            assert_eq!(finding.severity, Severity::Warn);
            finding.message
        };
        assert!(
            only(FirewallEnableInput {
                serves_nfs: true,
                ..plain(&firewall)
            })
            .contains("serves NFS")
        );
        assert!(
            only(FirewallEnableInput {
                mounts_nfs: true,
                ..plain(&firewall)
            })
            .contains("mounts NFS")
        );
        let guests = [vmid()];
        assert!(
            only(FirewallEnableInput {
                affected_guests: &guests,
                ..plain(&firewall)
            })
            .ends_with("101")
        );
    }
}
