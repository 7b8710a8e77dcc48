//! Creates the container with `pct`, and either hands it over or destroys it again.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use agentguard_admin::change::section::drop_section;
use agentguard_admin::change::steps::Steps;
use agentguard_admin::labels::remove_line_from_notes;
use agentguard_guard::node::proxmox::pct::{option, pct};
use agentguard_guard::node::proxmox::pmxcfs;
use agentguard_guard::state::Location;
use agentguard_plan::judge::facts::Node;
use agentguard_plan::model::facts::HOOKSCRIPT;
use agentguard_plan::model::finding::{Finding, Id};
use agentguard_pve::id::Vmid;
use agentguard_sys::{files, random};

use super::options::CreateOptions;
use crate::copies::record::{CopyRecord, token_line};
use crate::copies::remove::destroy_with_rules;
use crate::copies::store::{CopyClaim, CopyLock};
use crate::platform::SandboxPlatform;

/// The settings chosen for the new container, apart from its VMID.
pub struct ContainerSpec {
    pub storage: String,
    /// Further options of `pct create`, including the NICs.
    pub config: BTreeMap<String, String>,
    pub keys: String,
    pub template: String,
}

/// A container that the service removes if this process ends before it has been committed.
pub struct UncommittedContainer {
    pub claim: CopyLock,
    token: String,
}

impl UncommittedContainer {
    /// Hands the container over to the administrator, so that the service no longer removes it.
    pub fn commit(self, steps: &mut Steps) -> Result<()> {
        self.claim.delete_record()?;
        if let Err(error) =
            remove_line_from_notes(steps.platform, self.claim.vmid, &token_line(&self.token))
        {
            let finding = Finding::note(
                Id::Step,
                "the container's Notes still have a line `agentguard copy`, which you can delete",
            );
            steps.findings.push(finding.because(format!("{error:#}")));
        }
        Ok(())
    }
}

/// Runs `pct create`. Returns `None` in a dry run.
pub fn create_container(
    steps: &mut Steps,
    vmid: Vmid,
    options: &CreateOptions,
    spec: &ContainerSpec,
) -> Result<Option<UncommittedContainer>> {
    let record = CopyRecord {
        is_installing: options.installs(),
        ..CopyRecord::new(vmid, vmid, random::number()?)
    };
    let ContainerSpec {
        storage,
        config,
        keys,
        template,
    } = spec;
    let hostname = options.hostname_for(vmid);
    let earlier_notes = options
        .predecessor()
        .map(|it| &it.container.config.current.notes);
    let notes = record.notes(&String::from_utf8_lossy(
        earlier_notes.map_or(&[], |it| it.trim_ascii_end()),
    ));
    let key_file = Location::AuthorizedKeys(vmid).path();
    let mut arguments = vec![
        template.clone(),
        option("unprivileged", 1),
        option("hostname", &hostname),
        option("rootfs", format!("{storage}:{}", options.disk)),
        option("ssh-public-keys", key_file.display()),
        option("hookscript", HOOKSCRIPT),
        option("description", notes.trim_start()),
    ];
    arguments.extend(config.iter().map(|(key, value)| option(key, value)));
    let nic = config.get("net0").map_or("no NIC", String::as_str);
    let arguments: Vec<_> = arguments.iter().map(String::as_str).collect();
    steps.run(
        format!("create CT {vmid} ({hostname}) on {storage} from {template}, with {nic}"),
        || {
            files::replace(&key_file, keys.as_bytes())?;
            let claim = CopyLock::within(vmid, Duration::from_secs(60))?
                .context("an earlier copy is still being removed")?;
            claim.save(&record)?;
            let made = claim
                .pct("create", &arguments)
                .or_else(|error| claim.delete_record().and(Err(error)));
            files::remove(&key_file).and(made)?;
            Ok(UncommittedContainer {
                claim,
                token: record.token,
            })
        },
    )
}

/// Destroys the new container and removes its policy section. `before` is the node's state before
/// the container was created.
pub fn undo<P: SandboxPlatform>(
    steps: &mut Steps<P>,
    before: &Node,
    vmid: Vmid,
    claim: Option<P::Claim>,
) -> Result<()> {
    let platform = steps.platform;
    steps.run_bare("destroy the new container", || {
        ensure!(
            !platform.container(vmid)?.is_quarantined,
            "the container is quarantined"
        );
        destroy_with_rules(platform, vmid)
    })?;
    if platform.policy().section_id(vmid) != before.policy.section_id(vmid) {
        drop_section(steps, vmid)?;
    }
    claim.map_or(Ok(()), |claim| claim.delete_record())
}

/// Makes the root directory of a btrfs subvolume accessible to all users. Proxmox restricts it to
/// root, which breaks every service that runs as another user.
pub fn fix_root_permissions(vmid: Vmid) -> Result<()> {
    let config = pmxcfs::container(vmid)?.current;
    let volume = config
        .get("rootfs")
        .and_then(|value| value.split(',').next())
        .unwrap_or_default();
    let Some(root) = pmxcfs::storages()?.btrfs_subvolume(volume) else {
        return Ok(());
    };
    fs::set_permissions(&root, Permissions::from_mode(0o755))
        .with_context(|| format!("cannot change the mode of {}", root.display()))
}

/// Shuts a container down, and stops it if it does not comply.
pub fn shut_down(steps: &mut Steps, vmid: Vmid) -> Result<()> {
    let shutdown = || pct("shutdown", vmid, &[&option("forceStop", 1)]);
    steps
        .run_bare(format!("shut down CT {vmid}"), shutdown)
        .map(drop)
}
