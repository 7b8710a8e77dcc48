//! Changes a container's veths once their netdev chains are loaded, and undoes that before the
//! chains are removed.

use anyhow::Result;

use agentguard_plan::render::nft::{FILTERED_GROUP, Layout};
use agentguard_pve::id::Vmid;

use super::interlock;
use super::records::{Record, RulesetLock};
use crate::node::container::veths::{self, Veths};
use crate::node::kernel;
use crate::node::netlink::route::Rtnetlink;

const DEFAULT_GROUP: u32 = 0;

/// Lets frames to the veths pass the bridge hook, and attaches the [interlock](super::interlock).
/// This function is idempotent.
///
/// The kernel must hold this version's chains for these veths.
pub fn activate(ruleset: &RulesetLock, record: &Record, veths: &Veths) -> Result<()> {
    if kernel::layout()? == Layout::Netdev {
        for (_, veth) in veths
            .iter()
            .filter(|(_, veth)| veth.group != FILTERED_GROUP)
        {
            Rtnetlink::open()?.set_group(veth, FILTERED_GROUP)?;
        }
    }
    interlock::attach(ruleset, record.plan.vmid, veths, record.init)
}

pub fn deactivate(ruleset: &RulesetLock, vmid: Vmid) -> Result<()> {
    interlock::detach(ruleset, vmid)?;
    for (_, veth) in veths::of(vmid)?
        .iter()
        .filter(|(_, veth)| veth.group == FILTERED_GROUP)
    {
        Rtnetlink::open()?.set_group(veth, DEFAULT_GROUP)?;
    }
    Ok(())
}
