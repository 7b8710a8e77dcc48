//! Measures an LVM thin pool with `lvs`.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result};

use agentguard_plan::judge::free_space::{Capacity, StorageUsage};
use agentguard_sys::run;

const FIELDS: &str = "lv_name,lv_size,data_percent,lv_metadata_size,metadata_percent,chunk_size";
/// The metadata bytes per chunk that LVM assumes when it sizes a pool's metadata.
const METADATA_PER_CHUNK: f64 = 64.0;

fn gauge(name: String, size: &str, percent: &str, cost: f64) -> Option<Capacity> {
    let total: u64 = size.parse().ok()?;
    let free = total as f64 * (100.0 - percent.parse::<f64>().ok()?) / 100.0;
    Some(Capacity {
        name,
        total,
        free: free as u64,
        cost,
    })
}

/// Parses the output of `lvs`. Returns `None` if the pool is missing or inactive.
fn parse(group: &str, pool: &str, report: &str) -> Option<StorageUsage> {
    let mut usage = StorageUsage::default();
    for line in report.lines() {
        let fields: Vec<_> = line.trim().split(':').collect();
        let [name, size, data, metadata_size, metadata, chunk] = fields[..] else {
            continue;
        };
        if name != pool {
            usage.writable.insert(name.into(), size.parse().ok()?);
            continue;
        }
        let title = format!("the thin pool {group}/{pool}");
        let cost = METADATA_PER_CHUNK / chunk.parse::<f64>().ok()?;
        usage.capacities.push(gauge(
            format!("the metadata of {title}"),
            metadata_size,
            metadata,
            cost,
        )?);
        usage.capacities.push(gauge(title, size, data, 1.0)?);
    }
    if usage.capacities.is_empty() {
        None
    } else {
        Some(usage)
    }
}

pub fn usage(group: &str, pool: &str, volumes: &BTreeSet<&str>) -> Result<StorageUsage> {
    let mut lvs = run::system("lvs");
    lvs.args([
        "--noheadings",
        "--nosuffix",
        "--units",
        "b",
        "--separator",
        ":",
        "--options",
        FIELDS,
        "--",
    ]);
    lvs.args(
        [pool]
            .iter()
            .chain(volumes)
            .map(|name| format!("{group}/{name}")),
    );
    // `lvs` fails if a volume is missing, but still reports the others.
    let output = run::capture(&mut lvs, "", Duration::from_secs(60))?;
    parse(group, pool, &output.stdout).with_context(|| {
        format!(
            "{group}/{pool} is missing or not active: {}",
            output.error_summary()
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_active_pool_has_data_and_metadata_gauges() {
        let volume = "  vm-101-disk-0:134217728:48.10:::0\n";
        let usage = parse(
            "pve",
            "data",
            &format!("  data:1000000:25.00:4000:10.00:65536\n{volume}"),
        )
        .unwrap();
        let gauges: Vec<_> = usage
            .capacities
            .iter()
            .map(|gauge| (gauge.total, gauge.free, gauge.cost))
            .collect();
        assert_eq!(
            gauges,
            [(4000, 3600, 1.0 / 1024.0), (1_000_000, 750_000, 1.0)]
        );
        assert_eq!(usage.writable["vm-101-disk-0"], 128 << 20);
        assert_eq!(parse("pve", "data", "  data:1000000::4000::65536\n"), None);
        assert_eq!(parse("pve", "data", volume), None);
    }
}
