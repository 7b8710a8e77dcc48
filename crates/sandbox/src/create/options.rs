//! What the admin asks of `create`.

use std::net::Ipv4Addr;
use std::path::PathBuf;

use ipnetwork::Ipv4Network;

use agentguard_admin::verify::Targets;
use agentguard_pve::id::Vmid;

use super::agent::Agent;

/// A field left as None is chosen automatically.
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
    /// None for DHCP.
    pub address: Option<Ipv4Network>,
    pub gateway: Option<Ipv4Addr>,
    pub nameserver: Option<Ipv4Addr>,
    pub firewall: Option<bool>,
    pub ssh_keys: Option<PathBuf>,
    pub verify: Option<Targets>,
    pub profile: Option<String>,
    pub agent: Option<Agent>,
    /// The text of the admin's script.
    pub setup: Option<String>,
}

impl CreateOptions {
    pub fn profile(&self) -> Option<&str> {
        self.profile
            .as_deref()
            .map(str::trim)
            .or(self.agent.map(Agent::name))
    }

    pub fn installs(&self) -> bool {
        self.agent.is_some() || self.setup.is_some()
    }
}
