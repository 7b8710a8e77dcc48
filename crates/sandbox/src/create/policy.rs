//! Chooses and writes the policy of a new container, during and after its installation.

use anyhow::{Result, anyhow, bail, ensure};

use agentguard_admin::change::steps::Steps;
use agentguard_admin::platform::FactSource;
use agentguard_admin::set::{SectionChange, set};
use agentguard_guard::admins::AdminAccess;
use agentguard_guard::gather;
use agentguard_guard::node::proxmox::policy_store;
use agentguard_plan::command;
use agentguard_plan::judge::facts::Node;
use agentguard_plan::judge::identity::Identity;
use agentguard_plan::judge::{identity, lockout};
use agentguard_plan::model::facts::POLICY_FILE;
use agentguard_plan::model::finding::{Finding, Id};
use agentguard_plan::model::fix::Fix;
use agentguard_plan::model::name::Domain;
use agentguard_plan::model::plan::Egress;
use agentguard_plan::model::profile::ProfileName;
use agentguard_plan::model::secret::Secrets;
use agentguard_plan::model::text::join;
use agentguard_plan::policy::{DomainEntry, EffectivePolicy, KeyChange, Policy};
use agentguard_pve::id::Vmid;

use super::options::{CreateOptions, RequestedSettings, SettingsSource};
use crate::agents::Agent;
use crate::copies::platform::CopyPlatform;

/// The policy that a new container gets.
pub struct NewPolicy {
    /// The policy after the installation. It lacks the domains and secrets of `keys`.
    pub effective: EffectivePolicy,
    /// The keys of the container's section.
    keys: Vec<KeyChange>,
    /// The container whose section is copied.
    source: Option<Vmid>,
}

/// Returns the requested profile, or else the first one that is named after an agent.
fn chosen_profile(
    policy: &Policy,
    requested: Option<&str>,
    agents: &[Agent],
) -> Result<Option<ProfileName>> {
    let exists = |name: &ProfileName| policy.profile_errors(name).is_some();
    let Some(name) = requested else {
        let mut names = agents.iter().filter_map(|agent| agent.name.parse().ok());
        return Ok(names.find(exists));
    };
    let name = name.trim().parse();
    let name = name.map_err(|problem: String| anyhow!(problem))?;
    ensure!(
        exists(&name) || !policy.global_errors().is_empty(),
        "there is no profile `{name}`; there are {}",
        join(policy.profile_names())
    );
    Ok(Some(name))
}

/// Returns the section's keys. Unless a profile was requested, they add what the agents need.
fn section_keys(
    profile: Option<&ProfileName>,
    requested: &RequestedSettings,
    agents: &[Agent],
) -> Vec<KeyChange> {
    let profile = profile.map(ToString::to_string);
    let mut keys = Vec::from_iter(profile.clone().map(|it| KeyChange::Value("profile", it)));
    if profile.is_none() && !agents.is_empty() {
        keys.push(KeyChange::Value("egress", "strict".into()));
        keys.push(KeyChange::Value("blocked", "reject".into()));
    }
    // The profile that is named after an agent stands for the preset of that name.
    let preset = profile.map(|name| format!("@{name}"));
    let mut domains: Vec<_> = agents.iter().flat_map(|it| it.domains.clone()).collect();
    domains.retain(|domain| Some(domain) != preset.as_ref());
    if requested.profile.is_none() && !domains.is_empty() {
        keys.push(KeyChange::AddDomains(domains));
    }
    if !requested.secrets.is_empty() {
        let names = requested.secrets.iter().map(ToString::to_string);
        keys.push(KeyChange::List("secrets", names.collect()));
    }
    keys
}

fn require_secrets(requested: &RequestedSettings, stored: &Secrets) -> Result<()> {
    for name in &requested.secrets {
        ensure!(
            stored.contains_key(name),
            "the secret `{name}` is not set; first run: agentguard secret set {name}"
        );
    }
    Ok(())
}

/// Changes the section as part of `create`. A refusal becomes an error, and all other findings are
/// discarded.
fn change_section(steps: &mut Steps, vmid: Vmid, change: &SectionChange) -> Result<()> {
    let before = steps.findings.len();
    set(steps, vmid, change)?;
    let found = steps.findings.split_off(before);
    match found.iter().find(|finding| finding.refuses()) {
        Some(refusal) => bail!("{}", refusal.message),
        None => Ok(()),
    }
}

impl NewPolicy {
    /// Chooses the policy. Returns `None` if the container's start would be refused.
    pub fn choose(
        steps: &mut Steps,
        node: &Node,
        vmid: Vmid,
        options: &CreateOptions,
    ) -> Result<Option<Self>> {
        let policy = &node.policy;
        let admins = AdminAccess::discover(node, &[])?;
        let mut findings = lockout::judge(
            &gather::firewall(node)?,
            &admins.admins,
            &admins.ssh_ports,
            !policy.lockout_only_warns,
        );
        let requested = match &options.settings {
            SettingsSource::Requested(requested) => requested,
            SettingsSource::Inherited(predecessor) => {
                let identity = Identity::of(&predecessor.container, policy);
                let source = identity.section().filter(|it| policy.has_section(*it));
                findings.extend(policy.errors(source.unwrap_or(vmid)));
                return Ok((!steps.refused_by(findings)).then(|| Self {
                    effective: identity.policy,
                    keys: Vec::new(),
                    source,
                }));
            }
        };
        if !requested.secrets.is_empty() {
            require_secrets(requested, &steps.platform.secrets()?)?;
        }
        let profile = chosen_profile(policy, requested.profile.as_deref(), &options.agents)?;
        let keys = section_keys(profile.as_ref(), requested, &options.agents);
        if let Some(name) = &profile {
            findings.extend(policy.inherited_errors(vmid, name));
        }
        // A section with an id belongs to an earlier container, and does not apply.
        let section = policy.section_id(vmid).is_none().then_some(vmid);
        if section.is_some() {
            findings.extend(policy.errors(vmid));
            let hostname = options.hostname_for(vmid);
            findings.extend(identity::other_hostname(vmid, &hostname, policy));
        } else {
            findings.extend_from_slice(policy.global_errors());
        }
        if steps.refused_by(findings) {
            return Ok(None);
        }
        if section.is_some() && policy.has_section(vmid) {
            ensure!(
                keys.is_empty() && !options.installs(),
                "the policy has a section [container.{vmid}] already; choose another VMID, or: agentguard set {vmid} --reset"
            );
            steps.findings.push(existing_section_warning(vmid));
        }
        let mut effective = policy.resolve(section, profile.as_ref());
        if keys.iter().any(|change| change.key() == "egress") {
            effective.egress = Egress::Strict;
        }
        Ok(Some(Self {
            effective,
            keys,
            source: None,
        }))
    }

    /// Writes the policy for the container's first start.
    pub fn write_initial(
        &self,
        steps: &mut Steps,
        vmid: Vmid,
        options: &CreateOptions,
    ) -> Result<()> {
        if let Some(predecessor) = options.predecessor() {
            // The file holds the administrator's own rules, and possibly an inherited profile.
            let content = predecessor.container.firewall.as_deref();
            steps.platform.replace_firewall_file(vmid, content)?;
        }
        if let Some(source) = self.source {
            change_section(steps, vmid, &SectionChange::CopyFrom(source))?;
        }
        let mut changes = self.keys.clone();
        if options.installs() {
            changes.retain(|change| change.key() != "egress");
            // Disable snapshots for now. The base is taken after the installation.
            changes.extend([
                KeyChange::Value("egress", "learn".into()),
                KeyChange::Value("snapshots", "off".into()),
            ]);
        }
        if changes.is_empty() {
            return Ok(());
        }
        change_section(steps, vmid, &SectionChange::Keys(changes))
    }

    /// Returns the policy after the installation, including the keys that have been written.
    pub fn with_written_keys(&self, vmid: Vmid) -> EffectivePolicy {
        EffectivePolicy {
            egress: self.effective.egress,
            snapshots: self.effective.snapshots,
            ..policy_store::policy().effective(vmid)
        }
    }

    /// Ends the installation, and adds `names` to the allowlist.
    pub fn write_final(&self, steps: &mut Steps, vmid: Vmid, names: &[Domain]) -> Result<()> {
        if let Some(source) = self.source {
            return change_section(steps, vmid, &SectionChange::CopyFrom(source));
        }
        let egress = self.keys.iter().find(|change| change.key() == "egress");
        let mut changes = vec![
            egress.map_or(KeyChange::Delete("egress".into()), Clone::clone),
            KeyChange::Delete("snapshots".into()),
        ];
        if !names.is_empty() {
            let stored = |entry: &Domain| DomainEntry::Domain(entry.clone()).as_stored();
            changes.push(KeyChange::AddDomains(names.iter().map(stored).collect()));
        }
        change_section(steps, vmid, &SectionChange::Keys(changes))
    }
}

fn existing_section_warning(vmid: Vmid) -> Finding {
    let message = format!(
        "the policy has a section [container.{vmid}] without an id, which will apply to the new container"
    );
    let fix = Fix::run(
        "unless you wrote it for this container",
        command!["agentguard", "set", vmid, "--reset"],
    );
    Finding::warn(Id::InheritedPolicy, message)
        .at(POLICY_FILE, None)
        .fix(fix)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the section's keys for these agents, as `set` would describe them.
    fn keys(policy: &str, profile: Option<&str>, names: &[&str]) -> Vec<String> {
        let agent = |name: &&str| {
            let text = format!("title=''\npackage='p'\ncommand='c'\nnode=1\ndomains=['@{name}']");
            Agent {
                name: name.to_string(),
                ..toml_edit::de::from_str(&text).unwrap()
            }
        };
        let agents: Vec<_> = names.iter().map(agent).collect();
        let requested = RequestedSettings {
            profile: profile.map(String::from),
            ..RequestedSettings::default()
        };
        let profile = chosen_profile(&Policy::parse(policy.as_bytes()), profile, &agents).unwrap();
        let describe = |change: KeyChange| match change {
            KeyChange::Value(key, value) => format!("{key}={value}"),
            KeyChange::AddDomains(domains) => domains.join(","),
            other => other.key().into(),
        };
        let keys = section_keys(profile.as_ref(), &requested, &agents);
        keys.into_iter().map(describe).collect()
    }

    #[test]
    fn each_agent_can_reach_its_api_and_nothing_else_is_opened() {
        assert_eq!(keys("", None, &[]), [""; 0]);
        assert_eq!(keys("", None, &["claude"]), ["profile=claude"]);
        assert_eq!(
            keys("", None, &["gemini", "codex", "claude"]),
            ["profile=codex", "@gemini,@claude"]
        );
        assert_eq!(
            keys("", None, &["gemini"]),
            ["egress=strict", "blocked=reject", "@gemini"]
        );
        let own = "[profile.gemini]\negress = 'none'\n";
        assert_eq!(keys(own, None, &["gemini"]), ["profile=gemini"]);
        assert_eq!(keys(own, Some("gemini"), &["claude"]), ["profile=gemini"]);
    }
}
