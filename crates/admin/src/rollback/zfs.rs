//! Lists ZFS snapshots, including those that Proxmox did not create.

use std::time::Duration;

use anyhow::Result;

use agentguard_pve::container::ConfigSection;
use agentguard_pve::disk::{Disk, disks};
use agentguard_pve::storage::Storages;
use agentguard_sys::run;

/// Returns the snapshot names of each of the section's ZFS volumes, oldest first.
pub fn snapshots(section: &ConfigSection, storages: &Storages) -> Result<Vec<Vec<String>>> {
    let dataset = |disk: Disk| {
        let pool = storages
            .get(disk.storage)
            .filter(|storage| storage.kind == "zfspool")?
            .get("pool")?;
        Some(format!("{pool}/{}", disk.name))
    };
    let list = |dataset: String| {
        let arguments = [
            "list",
            "-H",
            "-t",
            "snapshot",
            "-o",
            "name",
            "-s",
            "createtxg",
            "--",
            &dataset,
        ];
        let names = run::check_output(
            run::system("zfs").args(arguments),
            "",
            Duration::from_secs(60),
        )?;
        Ok(names
            .lines()
            .filter_map(|line| Some(line.split_once('@')?.1.to_owned()))
            .collect())
    };
    disks(section).filter_map(dataset).map(list).collect()
}
