//! Measures a btrfs storage. Its subvolumes have no size limit, so a snapshot can use as much space
//! as the subvolume currently does.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;

use agentguard_plan::judge::free_space::{Capacity, StorageUsage};
use agentguard_sys::mounts::{self, DiskSpace};
use agentguard_sys::{files, run};

const MEASURE_TIMEOUT: Duration = Duration::from_secs(20);

/// Returns the directory of a volume such as `subvol-101-disk-0.subvol`.
fn subvolume(root: &Path, name: &str) -> Option<PathBuf> {
    let vmid = name.strip_suffix(".subvol")?.split('-').nth(1)?;
    Some(root.join("images").join(vmid).join(name))
}

/// Returns the disk usage of a subvolume. `du` reads only metadata, follows no symlinks, and does
/// not enter the guest's nested subvolumes.
fn held_bytes(directory: &Path) -> Option<u64> {
    let mut du = run::system("du");
    du.args(["--summarize", "--one-file-system", "--block-size=1", "--"])
        .arg(directory);
    // `du` exits with 1 if a file disappears during the scan, but still prints the total.
    run::capture(&mut du, "", MEASURE_TIMEOUT)
        .ok()?
        .stdout
        .split('\t')
        .next()?
        .parse()
        .ok()
}

pub fn usage(id: &str, root: &Path, volumes: &BTreeSet<&str>) -> Result<StorageUsage> {
    let DiskSpace {
        total,
        used,
        available: free,
    } = files::io_with_timeout(root, mounts::disk_space)?;
    // The file system's usage is an upper bound for each subvolume. Measuring is slow, so use that
    // bound if there is enough free space for it.
    let is_bound_enough =
        used.saturating_mul(volumes.len() as u64 + 1) <= free.saturating_sub(total / 10);
    let mut usage = StorageUsage::default();
    usage.capacities.push(Capacity {
        name: format!("the storage `{id}`"),
        total,
        free,
        cost: 1.0,
    });
    for name in volumes {
        let Some(directory) = subvolume(root, name) else {
            continue;
        };
        let held = if is_bound_enough {
            None
        } else {
            held_bytes(&directory)
        };
        usage.unlimited.insert((*name).into(), held.unwrap_or(used));
    }
    Ok(usage)
}
