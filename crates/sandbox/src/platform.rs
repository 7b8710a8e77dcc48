//! What the removal of sandboxes needs from the node, in addition to [`Platform`].

use std::time::Duration;

use anyhow::Result;

use agentguard_admin::change::steps::Steps;
use agentguard_admin::platform::{LocalNode, Platform};
use agentguard_admin::set::{SectionChange, set};
use agentguard_guard::lifecycle;
use agentguard_guard::node::container::lxc;
use agentguard_guard::node::filter::records;
use agentguard_guard::node::proxmox::pmxcfs;
use agentguard_guard::permit::LockedContainer;
use agentguard_guestfs::client;
use agentguard_plan::policy::KeyChange;
use agentguard_pve::id::Vmid;

use crate::copies::record::CopyRecord;
use crate::copies::store::{self, CopyClaim, CopyLock};
use crate::create::recipe::Recipe;
use crate::run::{self, record::RunRecord};

/// A platform that also keeps the records of copies and runs.
pub trait SandboxPlatform: Platform + Sized {
    type Claim: CopyClaim;

    /// Takes the copy's lock, or returns `None` if it does not become free within `limit`.
    fn claim_copy(&self, vmid: Vmid, limit: Duration) -> Result<Option<Self::Claim>>;
    fn copy_record(&self, vmid: Vmid) -> Option<CopyRecord>;
    fn copy_records(&self) -> Vec<CopyRecord>;
    fn open_runs(&self) -> Vec<RunRecord>;
    fn remove_host_keys(&self, vmid: Vmid);
    fn remove_recipe(&self, vmid: Vmid) -> Result<()>;
    /// Stops the container immediately, without `pct`.
    fn kill(&self, vmid: Vmid) -> Result<()>;
    /// Removes the kernel rules of a destroyed container. `pct destroy` may delete the config
    /// before the `post-stop` hook runs.
    fn remove_orphaned_rules(&self, vmid: Vmid) -> Result<()>;
    /// Continues a run from its stored phase.
    fn recover_run(steps: &mut Steps<Self>, run: &RunRecord) -> Result<()>;
    /// Closes the network of a container whose installation did not finish. Its intended policy is
    /// no longer known.
    fn end_installation(steps: &mut Steps<Self>, vmid: Vmid) -> Result<()>;
}

impl SandboxPlatform for LocalNode {
    type Claim = CopyLock;

    fn claim_copy(&self, vmid: Vmid, limit: Duration) -> Result<Option<CopyLock>> {
        CopyLock::within(vmid, limit)
    }

    fn copy_record(&self, vmid: Vmid) -> Option<CopyRecord> {
        store::read(vmid)
    }

    fn copy_records(&self) -> Vec<CopyRecord> {
        store::all()
    }

    fn open_runs(&self) -> Vec<RunRecord> {
        run::store::open()
    }

    fn remove_host_keys(&self, vmid: Vmid) {
        client::remove_host_keys(vmid);
    }

    fn remove_recipe(&self, vmid: Vmid) -> Result<()> {
        Recipe::remove(vmid)
    }

    fn kill(&self, vmid: Vmid) -> Result<()> {
        lxc::kill(vmid)
    }

    fn remove_orphaned_rules(&self, vmid: Vmid) -> Result<()> {
        if records::exists(vmid) {
            let locked = LockedContainer::take_in_hook(vmid)?;
            if locked.init.is_none() && !pmxcfs::guests()?.contains_key(&vmid) {
                lifecycle::tear_down(&locked)?;
            }
        }
        Ok(())
    }

    fn recover_run(steps: &mut Steps, run: &RunRecord) -> Result<()> {
        run::driver::recover(steps, run)
    }

    fn end_installation(steps: &mut Steps, vmid: Vmid) -> Result<()> {
        let keys = [
            KeyChange::Value("egress", "none".into()),
            KeyChange::Delete("snapshots".into()),
        ];
        set(steps, vmid, &SectionChange::Keys(keys.into())).map(drop)
    }
}
