//! The changes that an admin asks for. Each is a list of [`Steps`], which a dry run only names.

pub mod allow;
pub mod attach;
pub mod create;
pub mod datacenter;
pub mod doctor;
pub mod explain;
pub mod labels;
pub mod quarantine;
pub mod rollback;
pub mod snapshots;
pub mod status;
pub mod steps;
pub mod verify;

use anyhow::{Result, anyhow, bail, ensure};

use crate::guard::gather::Container;
use crate::model::event::reasons;
use crate::model::facts::POLICY_FILE;
use crate::node::proxmox::pmxcfs::{self, require_quorum};
use crate::policy::{Editor, Effective, Policy};
use crate::sys::files;
pub use steps::Steps;

/// What `pct` needs in order to change the container.
fn require_changeable(container: &Container) -> Result<()> {
    let vmid = container.vmid;
    if let Some(lock) = container.config.current.get("lock") {
        bail!("CT {vmid} is locked ({lock}); wait for that task, or if none is running: pct unlock {vmid}");
    }
    require_quorum()
}

type Edit<'a> = &'a dyn Fn(&mut Editor, &Effective) -> Result<(), String>;

/// The policy file after the edits to the container's section. Each sees what those before it did.
fn edited_policy(old: Option<&[u8]>, container: &Container, edits: &[Edit]) -> Result<Option<Vec<u8>>> {
    let (vmid, hostname) = (container.vmid, container.config.current.get("hostname"));
    let failed = |problem| anyhow!("cannot edit {POLICY_FILE}: {problem}");
    let mut file = old.map(Vec::from);
    for edit in edits {
        let bytes = file.as_deref().unwrap_or_default();
        let before = Policy::parse(bytes);
        let mut editor = Editor::open(bytes, vmid, hostname).map_err(failed)?;
        edit(&mut editor, &before.effective(vmid)).map_err(failed)?;
        let new = editor.finish();
        let after = Policy::parse(&new);
        ensure!(after.errors(vmid).is_empty(), failed(reasons(&after.errors(vmid))));
        // `disable` gives back only a `chain` of the container's own, even if the default is the same.
        if after.effective(vmid).without_hostname() != before.effective(vmid).without_hostname()
            || after.own_chain(vmid) != before.own_chain(vmid)
        {
            file = Some(new);
        }
    }
    Ok(file)
}

/// The step that edits the container's section of the policy, if that changes it. Returns the policy then.
fn edit_policy(steps: &mut Steps, what: &str, container: &Container, edits: &[Edit]) -> Result<Policy> {
    let old = files::read(POLICY_FILE)?;
    let new = edited_policy(old.as_deref(), container, edits)?;
    if new != old {
        steps.run(format!("{what} in {POLICY_FILE}"), || {
            pmxcfs::edit(POLICY_FILE, "agentguard-policy", |old| edited_policy(old, container, edits))
        })?;
    }
    Ok(Policy::parse(&new.unwrap_or_default()))
}
