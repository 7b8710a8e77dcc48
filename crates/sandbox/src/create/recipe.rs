//! The record of what `create` installed in a sandbox, from which `rebuild` repeats it.
//!
//! The config and the policy are not part of the recipe, because they may change afterwards.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use agentguard_guard::node::proxmox::pmxcfs;
use agentguard_guard::state::recipe_files;
use agentguard_plan::model::container_id::ContainerId;
use agentguard_pve::id::Vmid;

use super::options::CreateOptions;

const VERSION: u32 = 1;
const LOCK: &str = "agentguard-recipes";

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Recipe {
    version: u32,
    /// The container that was created. A later one with the same VMID has no recipe.
    pub id: ContainerId,
    /// The template, if the administrator named one.
    pub template: Option<String>,
    /// The public SSH keys, if the administrator named a file.
    pub ssh_keys: Option<String>,
    pub agents: Vec<String>,
    has_setup: bool,
    /// The setup script has a file of its own, because escaping could take it past pmxcfs's limit.
    #[serde(skip)]
    pub setup: Option<String>,
}

fn write(path: &str, content: Option<Vec<u8>>) -> Result<()> {
    pmxcfs::edit(path, LOCK, |_| Ok(content.clone())).map(drop)
}

impl Recipe {
    pub fn new(id: ContainerId, options: &CreateOptions) -> Self {
        Self {
            version: VERSION,
            id,
            template: options.template.clone(),
            ssh_keys: options.ssh_keys.clone(),
            agents: options.agents.iter().map(|it| it.name.clone()).collect(),
            has_setup: options.setup.is_some(),
            setup: options.setup.clone(),
        }
    }

    fn parse(record: &[u8], script: Option<Vec<u8>>) -> Result<Self> {
        let mut recipe: Self = serde_json::from_slice(record)?;
        ensure!(
            recipe.version <= VERSION,
            "it was written by a later release; upgrade agentguard on this node"
        );
        if recipe.has_setup {
            let script = script.context("its setup script is missing")?;
            recipe.setup = Some(String::from_utf8(script)?);
        }
        Ok(recipe)
    }

    pub fn load(vmid: Vmid) -> Result<Option<Self>> {
        let [record, script] = recipe_files(vmid);
        let Some(bytes) = pmxcfs::read(&record)? else {
            return Ok(None);
        };
        Self::parse(&bytes, pmxcfs::read(&script)?)
            .map(Some)
            .with_context(|| format!("cannot read {record}"))
    }

    pub fn save(&self) -> Result<()> {
        let [record, script] = recipe_files(self.id.vmid);
        write(&script, self.setup.clone().map(String::into_bytes))?;
        write(&record, Some(serde_json::to_vec_pretty(self)?))
    }

    pub fn remove(vmid: Vmid) -> Result<()> {
        let files = recipe_files(vmid);
        files.iter().try_for_each(|path| write(path, None))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STORED: &str = r#"{"version": 1, "id": "101-5f0c9a7e31b2", "template": null,
        "ssh_keys": null, "agents": ["claude"], "has_setup": true}"#;

    #[test]
    fn version_1_is_read_with_its_script() {
        let recipe = Recipe::parse(STORED.as_bytes(), Some(b"true\n".into())).unwrap();
        assert_eq!(recipe.agents, ["claude"]);
        assert_eq!(recipe.setup.as_deref(), Some("true\n"));
    }

    #[test]
    fn an_incomplete_or_newer_recipe_is_an_error() {
        assert!(Recipe::parse(STORED.as_bytes(), None).is_err());
        let newer = STORED.replace("1,", "2,");
        assert!(Recipe::parse(newer.as_bytes(), Some(Vec::new())).is_err());
    }
}
