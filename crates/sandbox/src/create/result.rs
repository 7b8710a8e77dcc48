//! The result of the `create` command.

use std::net::Ipv4Addr;

use anyhow::{Result, bail};
use serde::Serialize;

use agentguard_admin::change::summary::Summary;
use agentguard_admin::verify::Verification;
use agentguard_guestfs::job::AGENT;
use agentguard_plan::command;
use agentguard_plan::model::finding::Finding;
use agentguard_plan::model::fix::Fix;
use agentguard_plan::model::secret::SecretName;
use agentguard_plan::model::text::join_commas;
use agentguard_pve::id::Vmid;

use super::options::{CreateOptions, SettingsSource};
use crate::agents::Agent;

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
    /// What the administrator is likely to do next with each agent.
    pub next: Vec<Fix>,
}

impl CreateResult {
    /// Returns the result for a container that does not exist.
    pub(super) fn refused(vmid: Vmid) -> Self {
        Self {
            vmid,
            started: false,
            is_refused: true,
            container: None,
            address: None,
            ssh: None,
            verification: Verification::default(),
            next: Vec::new(),
        }
    }

    /// Fails if one of the command's findings is a refusal, or if a probe failed.
    pub(super) fn require_working(&self, findings: &[Finding]) -> Result<()> {
        let mut findings = findings.iter().chain(&self.verification.findings);
        if let Some(refusal) = findings.find(|finding| finding.refuses()) {
            bail!("{}", refusal.message);
        }
        match self.verification.probes.iter().find(|it| !it.passed()) {
            Some(probe) => bail!("the probe of {} failed: {}", probe.target, probe.detail),
            None => Ok(()),
        }
    }

    /// Adds the commands with which the new container is used. `secrets` are those that it has.
    pub(super) fn describe_access(&mut self, options: &CreateOptions, secrets: &[SecretName]) {
        let hostname = options.hostname_for(self.vmid);
        let agents = &options.agents;
        let user = if agents.is_empty() { "root" } else { AGENT };
        self.ssh = self.address.map(|address| format!("ssh {user}@{address}"));
        if self.is_refused || !self.verification.passed() {
            return;
        }
        let for_agents = agents
            .iter()
            .flat_map(|it| next_steps(it, &hostname, secrets));
        self.next = for_agents.collect();
        let is_static =
            matches!(&options.settings, SettingsSource::Requested(it) if it.address.is_some());
        if is_static && !agents.is_empty() {
            let advice = "the copy of a run uses DHCP; if the bridge has none, give `run` a free address with --ip";
            self.next.push(Fix::advice(advice));
        }
    }
}

/// Returns how to give the agent a task or, if it has no credentials yet, how to provide them.
fn next_steps(agent: &Agent, hostname: &str, secrets: &[SecretName]) -> Vec<Fix> {
    let title = &agent.title;
    let granted: Vec<_> = secrets.iter().map(ToString::to_string).collect();
    let exec = command!["agentguard", "exec", hostname, "--"];
    let mut steps = Vec::new();
    let Some(secret) = agent.secret.as_ref().filter(|it| !granted.contains(it)) else {
        steps.push(Fix::run(
            format!("to start {title}"),
            exec.args([&agent.command]),
        ));
        if !agent.example.is_empty() {
            let paths = [
                "--copy",
                "./app:/srv/app",
                "--out",
                "/srv/app:./result",
                "--",
            ];
            let run = command!["agentguard", "run", hostname].args(paths);
            let label = "to give it a task in a temporary copy";
            steps.push(Fix::run(label, run.args(&agent.example)));
        }
        return steps;
    };
    let all = join_commas(granted.iter().chain([secret]));
    steps.push(Fix::run_all(
        format!("to give {title} an API key"),
        [
            command!["agentguard", "secret", "set", secret],
            command!["agentguard", "set", hostname, "--secrets", all],
        ],
    ));
    if !agent.sign_in.is_empty() {
        let label = "or to sign in with a subscription";
        steps.push(Fix::run(label, exec.args(&agent.sign_in)));
    }
    steps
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
