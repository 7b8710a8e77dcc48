//! The options of the `create` command.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use ipnetwork::Ipv4Network;

use agentguard_admin::verify::Targets;
use agentguard_plan::judge::facts::Container;
use agentguard_plan::model::secret::SecretName;
use agentguard_pve::id::Vmid;

use crate::agents::Agent;

/// Options for a new container. Fields that are `None` are chosen automatically.
pub struct CreateOptions {
    pub vmid: Option<Vmid>,
    pub hostname: Option<String>,
    pub template: Option<String>,
    pub storage: Option<String>,
    /// The size of the root disk in GiB.
    pub disk: u32,
    /// The public SSH keys, one per line.
    pub ssh_keys: Option<String>,
    pub verify: Option<Targets>,
    pub agents: Vec<Agent>,
    /// The contents of the setup script.
    pub setup: Option<String>,
    pub settings: SettingsSource,
}

/// Where the config and the policy of a new container come from.
pub enum SettingsSource {
    Requested(RequestedSettings),
    /// The container takes the place of an existing one.
    Inherited(Box<Predecessor>),
}

/// The config and the policy that the administrator asked for.
#[cfg_attr(test, derive(Default))]
pub struct RequestedSettings {
    pub cores: u32,
    pub memory: u32,
    pub features: String,
    pub bridge: Option<String>,
    pub vlan: Option<u16>,
    /// The static address, or `None` for DHCP.
    pub address: Option<Ipv4Network>,
    pub gateway: Option<Ipv4Addr>,
    pub nameserver: Option<Ipv4Addr>,
    pub firewall: Option<bool>,
    pub profile: Option<String>,
    pub secrets: Vec<SecretName>,
}

/// The sandbox that `rebuild` replaces.
pub struct Predecessor {
    pub container: Container,
    /// The options of `pct create` that reproduce its config.
    pub config: BTreeMap<String, String>,
}

impl CreateOptions {
    /// Returns whether there is an agent to install or a setup script to run.
    pub fn installs(&self) -> bool {
        !self.agents.is_empty() || self.setup.is_some()
    }

    pub fn predecessor(&self) -> Option<&Predecessor> {
        match &self.settings {
            SettingsSource::Requested(_) => None,
            SettingsSource::Inherited(predecessor) => Some(predecessor),
        }
    }

    pub(super) fn hostname_for(&self, vmid: Vmid) -> String {
        self.hostname.clone().unwrap_or(format!("agent-{vmid}"))
    }
}
