//! The result of the `create` command.

use serde::Serialize;

use std::net::Ipv4Addr;

use agentguard_admin::change::summary::Summary;
use agentguard_admin::verify::Verification;
use agentguard_pve::id::Vmid;

/// The result of `create`.
#[derive(Serialize)]
pub struct CreateResult {
    pub vmid: Vmid,
    /// False if the start was refused, or in a dry run.
    #[serde(skip)]
    pub started: bool,
    #[serde(skip)]
    pub is_refused: bool,
    /// `None` if the start was refused.
    #[serde(flatten)]
    pub container: Option<CreatedContainer>,
    pub address: Option<Ipv4Addr>,
    pub ssh: Option<String>,
    #[serde(rename = "probes", serialize_with = "probes")]
    pub verification: Verification,
}

impl Summary for CreateResult {
    fn summary(&self) -> String {
        let vmid = self.vmid;
        match (self.is_refused, self.started) {
            (false, true) => format!("CT {vmid} is running, and guarded"),
            (false, false) => format!("CT {vmid} can be created"),
            (true, true) => format!("CT {vmid} is guarded, but not ready"),
            (true, false) => format!("CT {vmid} was refused, and does not exist"),
        }
    }
}

/// The properties of a container that was created, or that a dry run would create.
#[derive(Serialize)]
pub struct CreatedContainer {
    pub hostname: String,
    pub storage: String,
    pub template: String,
    pub snapshot: Option<String>,
    /// The names that the installation used, if there was one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub learned: Option<Vec<String>>,
}

/// Serializes only the probes, because the findings are reported with those of the command.
fn probes<S: serde::Serializer>(
    verification: &Verification,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    verification.probes.serialize(serializer)
}
