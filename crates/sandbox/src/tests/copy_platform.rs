//! Adds the creation of copies to the node in memory.

use anyhow::{Result, ensure};

use agentguard_admin::platform::FactSource;
use agentguard_admin::testing::FakeNode;
use agentguard_guestfs::view::NewCopy;
use agentguard_plan::judge::facts::Node;
use agentguard_pve::container::{Config, ConfigSection};
use agentguard_pve::id::{Mac, Vmid};

use super::platform::FakeClaim;
use crate::copies::platform::{CopyPlatform, VmidPool};

impl VmidPool for FakeNode {
    type Reservation = Vmid;

    fn datacenter_config(&self) -> Result<String> {
        Ok("next-id: lower=200\n".into())
    }

    fn clear_abandoned_locks(&self) {}

    fn try_reserve(&self, vmid: Vmid) -> Result<Option<Vmid>> {
        Ok(Some(vmid))
    }

    fn has_copy_record(&self, vmid: Vmid) -> bool {
        self.state().copy_records.contains_key(&vmid)
    }
}

impl CopyPlatform for FakeNode {
    type SourceLock = Self;
    type AddressLock = Self;

    fn lock_source(&self, _: Vmid) -> Result<Self> {
        Ok(self.clone())
    }

    fn lock_addresses(&self) -> Result<Self> {
        Ok(self.clone())
    }

    fn machine_id(&self) -> Result<String> {
        Ok("machine".into())
    }

    fn config(&self, vmid: Vmid) -> Result<Config> {
        Ok(self.container(vmid)?.config)
    }

    fn require_space_for_full(&self, _: &Node, _: &ConfigSection) -> Result<()> {
        ensure!(!self.state().lacks_space, "no space for a full copy");
        Ok(())
    }

    fn require_space_for_linked(&self, _: &Node, _: &ConfigSection) -> Result<()> {
        ensure!(!self.state().lacks_space, "no space for a linked copy");
        Ok(())
    }

    fn clone_container(
        &self,
        _: &FakeClaim,
        copy: &NewCopy,
        state: &ConfigSection,
        _: impl Iterator<Item = (String, Mac)>,
    ) -> Result<Vec<String>> {
        let NewCopy { source, vmid, .. } = *copy;
        let mut call = format!("pct clone {source} {vmid}");
        call.extend(copy.snapshot.map(|name| format!(" --snapname={name}")));
        let mut config = Config::parse(b"");
        config.current = state.clone();
        config.current.set("template", None);
        for option in copy.options {
            match option.split_once('=').unwrap() {
                ("--description", notes) => {
                    config.current.notes = notes.into();
                    continue;
                }
                ("--hostname", name) => config.current.set("hostname", Some(name)),
                _ => {}
            }
            call = format!("{call} {option}");
        }
        self.call(call)?;
        {
            let mut node = self.state();
            if let Some(change) = node.before_clone.take() {
                change(&mut node);
            }
            ensure!(
                !node.configs.contains_key(&vmid),
                "CT {vmid} already exists on node 'pve1'"
            );
            node.configs.insert(vmid, config);
        }
        self.call("reset identity").map(|()| Vec::new())
    }

    fn replace_firewall_file(&self, vmid: Vmid, content: Option<&[u8]>) -> Result<()> {
        self.call("copy firewall")?;
        self.state().firewalls.insert(vmid, content.unwrap().into());
        Ok(())
    }
}
