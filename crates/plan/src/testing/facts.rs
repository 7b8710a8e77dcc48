//! Test fixtures for the facts that agentguard gathers.

use time::macros::datetime;

use agentguard_pve::container::Config;
use agentguard_pve::firewall::{Inputs, NodeFirewall};
use agentguard_pve::storage::Storages;

use super::samples::{STATIC, home, id, plan, vmid};
use crate::judge::facts::{ActiveRules, Container, LockoutFacts, Node, StartFacts};
use crate::judge::lockout::Admins;
use crate::model::facts::ProxmoxRules;
use crate::model::mark::Mark;
use crate::policy::Policy;

pub const GUARDED: &str = "hookscript: local:snippets/agentguard\nunprivileged: 1\nrootfs: tank:subvol-101-disk-0\n\
    net0: name=eth0,bridge=vmbr0,hwaddr=BC:24:11:00:01:01,ip=192.168.1.51/24,gw=192.168.1.1\n";
pub const OWN_MARK: &str = "v1 vmid=101 id=101-000000000001 egress=internet";

pub fn node(policy: &str) -> Node {
    Node {
        name: "pve1".into(),
        policy: Policy::parse(policy.as_bytes()),
        storages: Storages::parse("zfspool: tank\n"),
        environment: home(),
        service_is_up: true,
    }
}

/// Returns a stopped CT 101. It has no mark if `mark` is empty.
pub fn container(config: &str, mark: &str) -> Container {
    let firewall = format!("[RULES]\nOUT DROP # [agentguard] {mark}\n").into_bytes();
    Container {
        vmid: vmid(),
        config: Config::parse(config.as_bytes()),
        mark: Mark::find(&firewall),
        firewall: Some(firewall),
        is_quarantined: false,
        active_rules: None,
        ovs_bridges: Default::default(),
        leases: Vec::new(),
        spare_id: id(99),
    }
}

/// Returns CT 101, running with this policy.
pub fn running(policy: &str) -> Container {
    let rules = ActiveRules {
        id: Some(id(1)),
        plan: plan(STATIC, policy),
        chain: None,
    };
    Container {
        active_rules: Some(rules),
        ..container(GUARDED, OWN_MARK)
    }
}

/// Returns the facts for a node on which nothing prevents a start.
pub fn start_facts() -> StartFacts {
    let firewall = NodeFirewall::read(&Inputs::default());
    StartFacts {
        missing_hook_file: None,
        has_quorum: true,
        chain_exists: true,
        lockout: Ok(LockoutFacts {
            firewall,
            admins: Admins::Nobody,
            ssh_ports: vec![22],
            rules: ProxmoxRules::Absent,
        }),
        just_rolled_back: false,
        now: datetime!(2026-03-10 12:00:00 UTC),
    }
}
