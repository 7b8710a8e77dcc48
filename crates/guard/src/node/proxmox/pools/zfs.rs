//! Measures a ZFS pool and its datasets with `zfs list`.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result};

use agentguard_plan::judge::free_space::{Capacity, StorageUsage};
use agentguard_sys::run;

const FIELDS: &str = "name,used,available,refquota,referenced,usedbysnapshots";

pub fn pool_of(dataset: &str) -> &str {
    dataset.split_once('/').map_or(dataset, |(pool, _)| pool)
}

/// Parses the output of `zfs list`. `parent` is the storage's dataset. The capacities of both that
/// dataset and the pool are reported, because the dataset may have a quota and the pool holds other
/// data.
fn parse(parent: &str, report: &str) -> Option<StorageUsage> {
    let mut usage = StorageUsage::default();
    for line in report.lines() {
        let (name, numbers) = line.split_once('\t')?;
        let numbers: Vec<u64> = numbers
            .split('\t')
            .map(|number| number.parse().unwrap_or(0))
            .collect();
        let [used, free, quota, referenced, held] = numbers[..] else {
            return None;
        };
        if let Some(volume) = name
            .strip_prefix(parent)
            .and_then(|rest| rest.strip_prefix('/'))
        {
            // A volume without a quota can fill the pool anyway. A snapshot adds at most the
            // volume's current size.
            usage.writable.insert(volume.into(), quota.max(referenced));
            usage.snapshot_bytes.insert(volume.into(), held);
        } else {
            let kind = if name.contains('/') {
                "dataset"
            } else {
                "pool"
            };
            let total = used.saturating_add(free);
            usage.capacities.push(Capacity {
                name: format!("the ZFS {kind} {name}"),
                total,
                free,
                cost: 1.0,
            });
        }
    }
    if usage.capacities.is_empty() {
        None
    } else {
        Some(usage)
    }
}

pub fn usage(parent: &str, volumes: &BTreeSet<&str>) -> Result<StorageUsage> {
    let mut zfs = run::system("zfs");
    zfs.args(["list", "-H", "-p", "-o", FIELDS, "--"])
        .args(BTreeSet::from([pool_of(parent), parent]));
    zfs.args(volumes.iter().map(|name| format!("{parent}/{name}")));
    // `zfs` fails if a volume is missing, but still reports the others.
    let output = run::capture(&mut zfs, "", Duration::from_secs(30))?;
    parse(parent, &output.stdout).with_context(|| format!("zfs failed: {}", output.error_summary()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pool_and_the_storages_dataset_each_have_a_gauge() {
        let report = "rpool\t900\t100\t0\t1\t0\n\
                      rpool/data\t50\t100\t0\t1\t0\n\
                      rpool/data/subvol-101-disk-0\t30\t20\t40\t20\t10\n\
                      rpool/data/subvol-102-disk-0\t19\t100\t0\t19\t0\n";
        let usage = parse("rpool/data", report).unwrap();
        let gauges: Vec<_> = usage
            .capacities
            .iter()
            .map(|gauge| (&*gauge.name, gauge.total, gauge.free))
            .collect();
        assert_eq!(
            gauges,
            [
                ("the ZFS pool rpool", 1000, 100),
                ("the ZFS dataset rpool/data", 150, 100)
            ]
        );
        assert_eq!(
            usage.writable.values().copied().collect::<Vec<_>>(),
            [40, 19]
        );
        assert_eq!(usage.snapshot_bytes["subvol-101-disk-0"], 10);
        assert_eq!(parse("rpool/data", ""), None);
    }
}
