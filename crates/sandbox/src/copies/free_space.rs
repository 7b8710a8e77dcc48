//! Checks that a storage has enough free space for another copy.

use anyhow::{Result, bail};

use agentguard_guard::free_space::require_free_space;
use agentguard_guard::gather;
use agentguard_guard::node::container::lxc;
use agentguard_guard::node::proxmox::{pmxcfs, pools};
use agentguard_plan::judge::facts::Node;
use agentguard_plan::judge::free_space::shortage_for_copy;
use agentguard_plan::model::text::join;
use agentguard_pve::container::ConfigSection;
use agentguard_pve::disk::disks;
use agentguard_pve::id::Vmid;

use super::record::is_copy;
use crate::run::record::Phase;
use crate::run::store;

/// Returns the copies on this node whose disks can still grow. This excludes the stopped copy of a
/// finished run, which is only kept for inspection.
fn growing_copies(node: &Node) -> Result<Vec<(Vmid, ConfigSection)>> {
    let (guests, running, open) = (pmxcfs::guests()?, lxc::running(), store::open());
    let is_here = |vmid| {
        guests
            .get(&vmid)
            .is_some_and(|guest| guest.node == node.name)
    };
    let is_at_rest = |vmid| {
        !running.contains(&vmid)
            && open
                .iter()
                .any(|run| run.phase == Phase::Kept && run.vmid() == Some(vmid))
    };
    let all = gather::all_configs()?
        .into_iter()
        .map(|(vmid, config)| (vmid, config.current));
    Ok(all
        .filter(|(vmid, config)| {
            is_copy(config) && !config.flag("template") && is_here(*vmid) && !is_at_rest(*vmid)
        })
        .collect())
}

/// Fails unless there is enough free space for a full copy of each disk in this config.
pub fn require_free_space_for_full(node: &Node, config: &ConfigSection) -> Result<()> {
    for disk in disks(config) {
        require_free_space(
            &node.storages,
            disk.storage,
            disk.size,
            "a full copy",
            "free up space on the storage",
        )?;
    }
    Ok(())
}

/// Fails unless there is enough free space for a linked copy with this config, and all other
/// copies, to rewrite their disks completely.
pub fn require_free_space_for_linked(node: &Node, config: &ConfigSection) -> Result<()> {
    let others = growing_copies(node)?;
    let sections: Vec<_> = others.iter().map(|(_, section)| section).collect();
    let usages =
        pools::usage_of_sections(sections.iter().copied().chain([config]), &node.storages)?;
    let Some(shortage) = shortage_for_copy(config, &sections, &usages) else {
        return Ok(());
    };
    let shares_storage = |other: &ConfigSection| {
        disks(other).any(|it| disks(config).any(|disk| disk.storage == it.storage))
    };
    let neighbours = join(
        others
            .iter()
            .filter(|(_, other)| shares_storage(other))
            .map(|(vmid, _)| vmid),
    );
    if neighbours.is_empty() {
        bail!(
            "not enough free space for a copy: {}; free up space on the storage",
            shortage.reason_for("the copy to rewrite its disks")
        );
    }
    bail!(
        "not enough free space for another copy: {}; wait for a run to end, destroy a copy, or free up space on the storage",
        shortage.reason_for(&format!(
            "it and the other copies (CT {neighbours}) to rewrite their disks"
        ))
    )
}
