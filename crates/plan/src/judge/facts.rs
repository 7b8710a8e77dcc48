//! The input of all checks, as collected by `guard::gather`.

use std::collections::BTreeSet;

use time::OffsetDateTime;

use agentguard_pve::container::{Config, ConfigSection};
use agentguard_pve::firewall::NodeFirewall;
use agentguard_pve::id::Vmid;
use agentguard_pve::storage::Storages;

use super::lockout::Admins;
use crate::model::container_id::ContainerId;
use crate::model::facts::{NodeNetwork, ProxmoxRules, is_agentguard_hookscript};
use crate::model::lease::Lease;
use crate::model::mark::Mark;
use crate::model::plan::NetworkPlan;
use crate::policy::Policy;

/// The facts that are the same for every container on the node.
#[derive(Clone)]
pub struct Node {
    pub name: String,
    pub policy: Policy,
    pub storages: Storages,
    pub environment: NodeNetwork,
    pub service_is_up: bool,
}

/// The rules that are currently loaded for a running container.
#[derive(Clone)]
pub struct ActiveRules {
    /// None if version 0.1.0 loaded the rules.
    pub id: Option<ContainerId>,
    pub plan: NetworkPlan,
    pub chain: Option<String>,
}

/// The facts about one container.
#[derive(Clone)]
pub struct Container {
    pub vmid: Vmid,
    pub config: Config,
    /// The contents of the container's `VMID.fw`.
    pub firewall: Option<Vec<u8>>,
    /// An error means that the container has a mark that cannot be parsed.
    pub mark: Result<Option<Mark>, String>,
    pub is_quarantined: bool,
    pub active_rules: Option<ActiveRules>,
    /// The container's bridges that are Open vSwitch bridges.
    pub ovs_bridges: BTreeSet<String>,
    pub leases: Vec<Lease>,
    /// A random id, which is assigned to the container if it has none yet.
    pub spare_id: ContainerId,
}

/// Returns whether agentguard is the hookscript in this config section.
pub fn has_hookscript(section: &ConfigSection) -> bool {
    section
        .get("hookscript")
        .is_some_and(is_agentguard_hookscript)
}

impl Container {
    /// Returns whether the container has a mark, or agentguard as its current or pending
    /// hookscript.
    ///
    /// `hooks/start-host` must give the same result. Both are tested against
    /// `tests/fixtures/guarded.tsv`.
    pub fn is_guarded(&self) -> bool {
        self.mark != Ok(None)
            || has_hookscript(&self.config.current)
            || has_hookscript(&self.config.pending)
    }

    pub fn readable_mark(&self) -> Option<&Mark> {
        self.mark.as_ref().ok()?.as_ref()
    }

    pub fn is_template(&self) -> bool {
        self.config.current.flag("template")
    }
}

/// The facts needed for the lockout check.
pub struct LockoutFacts {
    pub firewall: NodeFirewall,
    pub admins: Admins,
    pub ssh_ports: Vec<u16>,
    pub rules: ProxmoxRules,
}

/// The facts that only the `pre-start` checks need.
pub struct StartFacts {
    /// The path of a missing file of agentguard's LXC hook, if any.
    pub missing_hook_file: Option<&'static str>,
    pub has_quorum: bool,
    /// False if the policy chains a hookscript that does not exist.
    pub chain_exists: bool,
    /// The facts for the lockout check, or the reason why they could not be read.
    pub lockout: Result<LockoutFacts, String>,
    pub just_rolled_back: bool,
    pub now: OffsetDateTime,
}
