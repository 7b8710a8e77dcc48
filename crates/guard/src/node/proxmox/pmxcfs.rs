//! Access to `/etc/pve`: the quorum state, and the files that agentguard reads and writes.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use agentguard_plan::judge::health::{NO_QUORUM, QUORUM_FIX};
use agentguard_plan::model::facts::config_file;
use agentguard_pve::cluster::{self, VmListEntry};
use agentguard_pve::container::Config;
use agentguard_pve::id::Vmid;
use agentguard_pve::storage::Storages;
use agentguard_sys::files::{self, io_with_timeout};
use agentguard_sys::mounts;

use super::cluster_lock::{self, ClusterLock};
use super::secrets::SecretStore;
use crate::state::SECRETS_FILE;

/// A symlink to this node's directory, which exists only while pmxcfs is mounted.
const LOCAL: &str = "/etc/pve/local";

/// Returns this node's name. Fails if Proxmox is not installed or pmxcfs is down.
pub fn node_name() -> Result<String> {
    match io_with_timeout(Path::new(LOCAL), |link| fs::read_link(link)) {
        Ok(target) => Ok(target
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned()),
        Err(_) if !Path::new("/usr/sbin/pct").exists() => {
            bail!("this is not a Proxmox VE node: there is no /etc/pve and no pct")
        }
        Err(error) => {
            bail!("/etc/pve is not available ({error}); see `systemctl status pve-cluster`")
        }
    }
}

/// Returns true if the cluster has quorum. Without quorum, pmxcfs clears the write bit on every
/// entry, including [`LOCAL`].
pub fn has_quorum() -> bool {
    let writable = |link: &Path| {
        let read_only = mounts::is_read_only(link)?;
        Ok(!read_only && fs::symlink_metadata(link)?.permissions().mode() & 0o200 != 0)
    };
    io_with_timeout(Path::new(LOCAL), writable).unwrap_or(false)
}

pub fn require_quorum() -> Result<()> {
    ensure!(has_quorum(), "{NO_QUORUM}; {QUORUM_FIX}");
    Ok(())
}

pub fn guests() -> Result<BTreeMap<Vmid, VmListEntry>> {
    let list = files::read("/etc/pve/.vmlist")?
        .context("/etc/pve/.vmlist is missing; see `systemctl status pve-cluster`")?;
    cluster::guests(&list).context("cannot parse /etc/pve/.vmlist")
}

/// Reads the config of a container on this node. If there is none, the error says what the VMID
/// refers to.
pub fn container(vmid: Vmid) -> Result<Config> {
    let path = config_file(vmid);
    match files::read(&path)? {
        Some(bytes) if bytes.trim_ascii().is_empty() => {
            bail!("{path} is empty; restore it from a backup")
        }
        Some(bytes) => Ok(Config::parse(&bytes)),
        None => match (node_name()?, guests().unwrap_or_default().remove(&vmid)) {
            (_, Some(guest)) if guest.kind != "lxc" => {
                bail!("{vmid} is a virtual machine; agentguard guards containers only")
            }
            (here, Some(VmListEntry { node, .. })) if node != here => {
                bail!("CT {vmid} is on node {node}; run this there")
            }
            _ => {
                bail!("there is no container {vmid} ({path} does not exist); `pct list` shows them")
            }
        },
    }
}

/// Returns true if `pct destroy` has reached or passed the step that deletes the container's
/// firewall file.
pub fn is_destroyed(vmid: Vmid) -> Result<bool> {
    match files::read(config_file(vmid))? {
        Some(bytes) => Ok(Config::parse(&bytes).current.get("lock") == Some("destroyed")),
        None => Ok(!guests()?.contains_key(&vmid)),
    }
}

/// Reads a file, or returns `None` if it does not exist. Fails if pmxcfs is down, because every
/// file then appears to be missing, which must not loosen the policy.
pub fn read(path: &str) -> Result<Option<Vec<u8>>> {
    match files::read(path)? {
        None => node_name().map(|_| None),
        found => Ok(found),
    }
}

pub fn secrets() -> Result<SecretStore> {
    SecretStore::parse(read(SECRETS_FILE)?.as_deref())
}

/// Changes the secrets under their cluster lock.
pub fn edit_secrets(change: impl Fn(&mut SecretStore)) -> Result<()> {
    edit(SECRETS_FILE, "agentguard-secrets", |old| {
        let mut store = SecretStore::parse(old)?;
        change(&mut store);
        store.to_file()
    })
    .map(drop)
}

pub fn storages() -> Result<Storages> {
    Ok(Storages::parse(&files::read_text("/etc/pve/storage.cfg")?))
}

/// Edits a file under the named cluster lock, and returns whether it changed.
///
/// For `change`, `None` stands for a missing file. If nothing changes, no lock is taken and nothing
/// is written.
pub fn edit(
    path: &str,
    lock: &str,
    change: impl Fn(Option<&[u8]>) -> Result<Option<Vec<u8>>>,
) -> Result<bool> {
    let changed = || {
        let old = files::read(path)?;
        change(old.as_deref()).map(|new| (new != old).then_some(new))
    };
    cluster_lock::clear_abandoned(lock);
    if changed()?.is_none() {
        return Ok(false);
    }
    require_quorum()?;
    let _lock = ClusterLock::take(lock)?;
    match changed()? {
        None => return Ok(false),
        Some(None) => files::remove(path)?,
        Some(Some(content)) => {
            // /etc/pve/firewall does not exist until its first file is written.
            let _ = io_with_timeout(Path::new(path).parent().unwrap_or(Path::new("/")), |dir| {
                fs::create_dir(dir)
            });
            files::replace(path, &content)?;
        }
    }
    Ok(true)
}
