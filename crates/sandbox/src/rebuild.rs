//! The `rebuild` command. Repeats a sandbox's `create`, and then retires the old sandbox.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, anyhow, ensure};
use serde::Serialize;

use agentguard_admin::change::steps::Steps;
use agentguard_admin::change::summary::Summary;
use agentguard_admin::platform::{FactSource, Locks, Pct};
use agentguard_admin::verify::Targets;
use agentguard_guard::node::proxmox::pct::option;
use agentguard_plan::command;
use agentguard_plan::judge::facts::Container;
use agentguard_plan::judge::identity::known_ids;
use agentguard_plan::judge::network::without;
use agentguard_plan::model::text::{count, join};
use agentguard_pve::container::{Config, ConfigSection};
use agentguard_pve::disk::disks;
use agentguard_pve::id::Vmid;

use crate::agents::AgentCatalog;
use crate::copies::method::hostname;
use crate::copies::remove::remove_old_templates;
use crate::create::container::shut_down;
use crate::create::recipe::Recipe;
use crate::create::{CreateOptions, CreateResult, Predecessor, SettingsSource, create};
use crate::destroy::{destroy_confirmed, destroyable};

/// The config keys that the new container inherits, in addition to its NICs and devices.
#[rustfmt::skip]
const INHERITED_KEYS: [&str; 15] = [
    "cmode", "console", "cores", "cpulimit", "cpuunits", "features", "memory", "nameserver",
    "onboot", "searchdomain", "startup", "swap", "tags", "timezone", "tty",
];

pub struct RebuildOptions {
    /// The template to use instead of the recorded one.
    pub template: Option<String>,
    /// Whether the old sandbox is kept, stopped and under another hostname.
    pub keep: bool,
    pub verify: Option<Targets>,
}

/// The result of `rebuild`.
#[derive(Serialize)]
pub struct RebuildResult {
    /// The VMID of the old sandbox.
    pub replaced: Vmid,
    #[serde(flatten)]
    pub created: CreateResult,
}

impl Summary for RebuildResult {
    fn summary(&self) -> String {
        let (old, new) = (self.replaced, self.created.vmid);
        if self.created.is_refused {
            format!("CT {old} was not rebuilt, because its replacement was refused")
        } else {
            format!("CT {new} is running in place of CT {old}, with the same hostname and policy")
        }
    }
}

/// Returns the options of `pct create` that reproduce a config. The NICs get new MAC addresses,
/// because both containers may run at the same time.
fn inherited_config(config: &ConfigSection) -> BTreeMap<String, String> {
    let plain = INHERITED_KEYS
        .iter()
        .filter_map(|key| config.keys.get(*key));
    let unchanged = plain
        .chain(config.numbered("dev"))
        .map(|entry| (entry.key.clone(), entry.value.clone()));
    let nics = config
        .numbered("net")
        .map(|entry| (entry.key.clone(), without(&entry.value, &["hwaddr"])));
    unchanged.chain(nics).collect()
}

/// Fails if the container has settings that `rebuild` cannot reproduce. A volume whose removal is
/// pending counts too, because it would be destroyed with the container.
fn require_reproducible(vmid: Vmid, config: &Config) -> Result<()> {
    let mut lost = BTreeSet::new();
    for section in [&config.current, &config.pending] {
        let volumes = section.numbered("mp").chain(section.numbered("unused"));
        lost.extend(volumes.chain(&section.raw).map(|entry| &entry.key));
    }
    ensure!(
        lost.is_empty(),
        "CT {vmid} has {}, which a new container would not get; add --keep, and move them afterwards",
        join(lost)
    );
    Ok(())
}

fn create_options(old: &Container, options: RebuildOptions) -> Result<CreateOptions> {
    let vmid = old.vmid;
    let recipe = Recipe::load(vmid)?
        .filter(|recipe| known_ids(old).contains(&recipe.id))
        .with_context(|| {
            format!(
                "there is no record of a `create` for CT {vmid}; create a new sandbox, and give it \
                 this policy with: agentguard set NEW --copy-from {vmid}"
            )
        })?;
    let config = old.config.next_start();
    if !options.keep {
        require_reproducible(vmid, &old.config)?;
    }
    let root = disks(&config)
        .find(|disk| disk.key == "rootfs")
        .with_context(|| format!("the root disk of CT {vmid} is not on a storage"))?;
    Ok(CreateOptions {
        vmid: None,
        hostname: config.get("hostname").map(String::from),
        template: options.template.or(recipe.template),
        storage: Some(root.storage.into()),
        disk: root.size.div_ceil(1 << 30).try_into()?,
        ssh_keys: recipe.ssh_keys,
        verify: options.verify,
        agents: AgentCatalog::installed()?.select(&recipe.agents)?,
        setup: recipe.setup,
        settings: SettingsSource::Inherited(Box::new(Predecessor {
            container: old.clone(),
            config: inherited_config(&config),
        })),
    })
}

/// Destroys the old sandbox or, with `keep`, stops and renames it.
fn retire(steps: &mut Steps, old: &Container, keep: bool) -> Result<()> {
    let platform = steps.platform;
    let vmid = old.vmid;
    let lock = platform.lock_command(vmid)?;
    let id = known_ids(old).first().copied();
    if !keep {
        require_reproducible(vmid, &platform.container(vmid)?.config)?;
        destroy_confirmed(steps, vmid, id.as_ref())?;
        drop(lock);
        return remove_old_templates(steps);
    }
    // Stopping a quarantined container would discard its memory, which is evidence.
    let current = destroyable(platform, vmid)?;
    ensure!(
        known_ids(&current).first() == id.as_ref(),
        "another container has its VMID now"
    );
    if platform.is_running(vmid) {
        shut_down(steps, vmid)?;
    }
    let name = hostname(&old.config.current, &format!("old-{vmid}"));
    let changes = [option("hostname", &name), option("onboot", 0)];
    let rename = || platform.pct("set", vmid, &[&changes[0], &changes[1]]);
    steps
        .run(format!("rename CT {vmid} to {name}"), rename)
        .map(drop)
}

/// Replaces a sandbox with a newly created one. The old sandbox stays until the new one has passed
/// all checks.
pub fn rebuild(steps: &mut Steps, vmid: Vmid, options: RebuildOptions) -> Result<RebuildResult> {
    let platform = steps.platform;
    let old = destroyable(platform, vmid)?;
    ensure!(!old.is_template(), "CT {vmid} is a template");
    let keep = options.keep;
    let options = create_options(&old, options)?;
    if !keep {
        steps.confirm(&format!(
            "Once its replacement works, CT {vmid} ({}) is destroyed, with its files, logins and {}. Continue?",
            options.hostname.as_deref().unwrap_or_default(),
            count(old.config.snapshots.len() as u64, "snapshot")
        ))?;
    }
    let was_running = platform.is_running(vmid);
    let created = create(steps, &options);
    let is_replaced = created.as_ref().is_ok_and(|created| !created.is_refused);
    // `create` shuts the old sandbox down if the two have the same static address.
    let was_stopped = was_running && !platform.is_running(vmid);
    if was_stopped && !is_replaced {
        let start = || platform.pct("start", vmid, &[]).map(drop);
        steps.try_run(
            format!("start CT {vmid} again"),
            command!["pct", "start", vmid],
            start,
        );
    }
    let created = created.map_err(|error| anyhow!("{error:#}; CT {vmid} is kept"))?;
    if is_replaced {
        retire(steps, &old, keep).with_context(|| {
            format!(
                "CT {} is ready, but CT {vmid} still has the same hostname; rename or destroy it",
                created.vmid
            )
        })?;
    }
    Ok(RebuildResult {
        replaced: vmid,
        created,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn resources_and_nics_are_inherited_and_volumes_are_reported() {
        let config = Config::parse(
            b"arch: amd64\ncores: 6\ndev0: /dev/kfd\nhostname: box\nmp0: pool:1,mp=/data\n\
              net0: name=eth0,bridge=vmbr0,hwaddr=BC:24:11:00:00:01,ip=dhcp,tag=20\n\
              parent: agentguard-base\nlxc.prlimit.nofile: 1000\n[pve:pending]\ndelete: mp0\n",
        );
        let inherited = inherited_config(&config.current);
        let options = inherited.iter().map(|(key, value)| option(key, value));
        assert_eq!(
            options.collect::<Vec<_>>(),
            [
                "--cores=6",
                "--dev0=/dev/kfd",
                "--net0=name=eth0,bridge=vmbr0,ip=dhcp,tag=20"
            ]
        );
        let error = require_reproducible("101".parse().unwrap(), &config).unwrap_err();
        assert!(
            error.to_string().contains("has lxc.prlimit.nofile, mp0,"),
            "{error}"
        );
    }
}
