//! Everything that judging needs to know. `guard::gather` collects it.

use std::collections::BTreeSet;

use time::OffsetDateTime;

use agentguard_pve::container::{Config, Section};
use agentguard_pve::firewall::NodeFirewall;
use agentguard_pve::id::Vmid;
use agentguard_pve::storage::Storages;

use super::lockout::Admins;
use crate::model::container_id::ContainerId;
use crate::model::facts::{ProxmoxRules, Surroundings, is_our_hookscript};
use crate::model::lease::Lease;
use crate::model::mark::Mark;
use crate::model::plan::NetworkPlan;
use crate::policy::Policy;

/// What is the same for every container on the node.
#[derive(Clone)]
pub struct Node {
    pub name: String,
    pub policy: Policy,
    pub storages: Storages,
    pub around: Surroundings,
    pub service_is_up: bool,
}

/// The rules that a running container has now.
#[derive(Clone)]
pub struct InForce {
    /// None if 0.1.0 loaded them.
    pub id: Option<ContainerId>,
    pub plan: NetworkPlan,
    pub chain: Option<String>,
}

#[derive(Clone)]
pub struct Container {
    pub vmid: Vmid,
    pub config: Config,
    /// Its `VMID.fw`.
    pub firewall: Option<Vec<u8>>,
    /// An error means that it has a mark, but one that cannot be read.
    pub mark: Result<Option<Mark>, String>,
    pub is_quarantined: bool,
    pub in_force: Option<InForce>,
    /// Those of its bridges that are Open vSwitch's.
    pub ovs_bridges: BTreeSet<String>,
    pub leases: Vec<Lease>,
    /// A random id, which it gets if it has none yet.
    pub spare_id: ContainerId,
}

pub fn has_hookscript(section: &Section) -> bool {
    section.get("hookscript").is_some_and(is_our_hookscript)
}

impl Container {
    /// `hooks/start-host` must agree. `tests/fixtures/guarded.tsv` holds both to the same answers.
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

pub struct LockoutFacts {
    pub firewall: NodeFirewall,
    pub admins: Admins,
    pub ssh_ports: Vec<u16>,
    pub rules: ProxmoxRules,
}

/// What only the checks of `pre-start` need.
pub struct StartFacts {
    /// A file of agentguard's LXC hook that does not exist.
    pub missing_hook_file: Option<&'static str>,
    pub has_quorum: bool,
    /// False if the policy chains a hookscript that does not exist.
    pub chain_exists: bool,
    /// An error says why they could not be read.
    pub lockout: Result<LockoutFacts, String>,
    pub just_rolled_back: bool,
    pub now: OffsetDateTime,
}
