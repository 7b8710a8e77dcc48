//! Adds the records of copies to the node in memory.

use std::time::Duration;

use anyhow::Result;

use agentguard_admin::change::steps::Steps;
use agentguard_admin::platform::Pct;
use agentguard_admin::testing::FakeNode;
use agentguard_pve::id::Vmid;

use crate::copies::record::CopyRecord;
use crate::copies::store::CopyClaim;
use crate::platform::SandboxPlatform;
use crate::run::record::RunRecord;

pub struct FakeClaim {
    node: FakeNode,
    vmid: Vmid,
}

pub fn claim(node: &FakeNode, vmid: Vmid) -> FakeClaim {
    FakeClaim {
        node: node.clone(),
        vmid,
    }
}

pub fn store(node: &FakeNode, record: &CopyRecord) {
    node.state()
        .copy_records
        .insert(record.vmid, serde_json::to_value(record).unwrap());
}

impl CopyClaim for FakeClaim {
    fn vmid(&self) -> Vmid {
        self.vmid
    }

    fn save(&self, record: &CopyRecord) -> Result<()> {
        self.node.call("save record")?;
        store(&self.node, record);
        Ok(())
    }

    fn delete_record(&self) -> Result<()> {
        self.node.call("delete record")?;
        self.node.state().copy_records.remove(&self.vmid);
        Ok(())
    }

    fn pct(&self, command: &str, arguments: &[&str]) -> Result<()> {
        self.node.pct(command, self.vmid, arguments).map(drop)
    }
}

impl SandboxPlatform for FakeNode {
    type Claim = FakeClaim;

    fn claim_copy(&self, vmid: Vmid, _: Duration) -> Result<Option<FakeClaim>> {
        Ok(Some(claim(self, vmid)))
    }

    fn copy_record(&self, vmid: Vmid) -> Option<CopyRecord> {
        self.copy_records()
            .into_iter()
            .find(|record| record.vmid == vmid)
    }

    fn copy_records(&self) -> Vec<CopyRecord> {
        let parse = |record: &serde_json::Value| serde_json::from_value(record.clone()).unwrap();
        self.state().copy_records.values().map(parse).collect()
    }

    fn open_runs(&self) -> Vec<RunRecord> {
        Vec::new()
    }

    fn remove_host_keys(&self, _: Vmid) {}

    fn remove_recipe(&self, _: Vmid) -> Result<()> {
        Ok(())
    }

    fn kill(&self, _: Vmid) -> Result<()> {
        self.call("kill")
    }

    fn remove_orphaned_rules(&self, _: Vmid) -> Result<()> {
        self.call("remove rules")
    }

    fn recover_run(steps: &mut Steps<Self>, _: &RunRecord) -> Result<()> {
        steps.platform.call("recover run")
    }

    fn end_installation(steps: &mut Steps<Self>, _: Vmid) -> Result<()> {
        steps.platform.call("end installation")
    }
}
