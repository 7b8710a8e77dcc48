//! The options of the `create` command.

use std::net::Ipv4Addr;
use std::path::PathBuf;

use ipnetwork::Ipv4Network;

use agentguard_admin::verify::Targets;
use agentguard_pve::id::Vmid;

use super::agent::Agent;

/// Options for a new container. Fields that are `None` are chosen automatically.
pub struct CreateOptions {
    pub vmid: Option<Vmid>,
    pub hostname: Option<String>,
    pub template: Option<String>,
    pub storage: Option<String>,
    pub disk: u32,
    pub cores: u32,
    pub memory: u32,
    pub features: String,
    pub bridge: Option<String>,
    /// The static address, or `None` for DHCP.
    pub address: Option<Ipv4Network>,
    pub gateway: Option<Ipv4Addr>,
    pub nameserver: Option<Ipv4Addr>,
    pub firewall: Option<bool>,
    pub ssh_keys: Option<PathBuf>,
    pub verify: Option<Targets>,
    pub profile: Option<String>,
    pub agent: Option<Agent>,
    /// The contents of the setup script.
    pub setup: Option<String>,
}

impl CreateOptions {
    /// Returns the requested profile, which defaults to the agent's name.
    pub fn profile(&self) -> Option<&str> {
        self.profile
            .as_deref()
            .map(str::trim)
            .or(self.agent.map(Agent::name))
    }

    /// Returns whether there is an agent to install or a setup script to run.
    pub fn installs(&self) -> bool {
        self.agent.is_some() || self.setup.is_some()
    }
}
