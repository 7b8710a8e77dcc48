//! Checks whether a storage has enough free space for another snapshot.
//!
//! A snapshot does not count towards its volume's quota, and retains every block that the container
//! later overwrites. There is therefore enough space only if the container could rewrite all of its
//! volumes and still leave 10% of the storage free.

use std::collections::BTreeMap;

use agentguard_pve::container::ConfigSection;
use agentguard_pve::disk::disks;
use agentguard_pve::id::Vmid;

use super::fixes;
use crate::model::fix::Fix;
use crate::model::size::BinaryBytes;

/// A limited resource that can fill up: a pool, a thin pool's metadata, or a quota.
#[derive(Clone, Debug, PartialEq)]
pub struct Capacity {
    /// The name used in messages. Storages that share a pool use the same name for it.
    pub name: String,
    pub total: u64,
    pub free: u64,
    /// The bytes consumed for each byte that a container writes.
    pub cost: f64,
}

/// The space usage that a storage reports.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StorageUsage {
    pub capacities: Vec<Capacity>,
    /// The bytes that a container can rewrite, by volume. For volumes not listed here, the size in
    /// the config is used.
    pub writable: BTreeMap<String, u64>,
    /// An upper bound on the bytes in use, by volume. It is used if the config gives the volume no
    /// size.
    pub unlimited: BTreeMap<String, u64>,
    /// The bytes used only by snapshots, by volume.
    pub snapshot_bytes: BTreeMap<String, u64>,
}

/// The space usage of each storage, by storage id.
pub type StorageUsages = BTreeMap<String, StorageUsage>;

/// A resource that has too little free space.
#[derive(Clone, Debug, PartialEq)]
pub struct SpaceShortage {
    capacity: Capacity,
    /// The bytes of this resource that rewriting the volumes would consume.
    rewrite: u64,
}

impl SpaceShortage {
    fn reserve(&self) -> u64 {
        self.capacity.total / 10
    }

    fn needed(&self) -> u64 {
        self.rewrite.saturating_add(self.reserve())
    }

    /// Returns whether deleting snapshots could help. It cannot if the only problem is that the
    /// volumes would not fit even on the empty storage.
    pub fn deleting_helps(&self) -> bool {
        self.needed() <= self.capacity.total || self.capacity.free < self.reserve()
    }

    pub fn reason(&self) -> String {
        self.reason_for("the container to rewrite its disks")
    }

    /// Describes the shortage. `purpose` says what the space is needed for.
    pub fn reason_for(&self, purpose: &str) -> String {
        let name = &self.capacity.name;
        if self.rewrite == 0 {
            return format!("{name} has less than 10% free");
        }
        let below_reserve = if self.capacity.free < self.reserve() {
            " less than 10% free: it has"
        } else {
            ""
        };
        format!(
            "{name} has{below_reserve} {} free, and needs {}: {} for {purpose}, and 10% to spare",
            BinaryBytes(self.capacity.free),
            BinaryBytes(self.needed()),
            BinaryBytes(self.rewrite),
        )
    }

    pub fn fix(&self, vmid: Vmid) -> Fix {
        if self.needed() > self.capacity.total {
            let off = fixes::set(vmid, ["--snapshots", "off"]);
            return Fix::advice("move the container to a larger storage")
                .and(Fix::run("or take no snapshots", off));
        }
        format!("free up space on the storage; `agentguard snapshots {vmid}` lists its snapshots")
            .into()
    }
}

/// Returns the worst shortage after writing the given number of bytes to each storage.
fn after_writing<'a>(
    writes: impl IntoIterator<Item = (&'a StorageUsage, u64)>,
) -> Option<SpaceShortage> {
    let mut all: BTreeMap<&str, SpaceShortage> = BTreeMap::new();
    for (usage, bytes) in writes {
        for gauge in &usage.capacities {
            let shortage = all.entry(&gauge.name).or_insert_with(|| SpaceShortage {
                capacity: gauge.clone(),
                rewrite: 0,
            });
            shortage.rewrite = shortage
                .rewrite
                .saturating_add((bytes as f64 * gauge.cost).ceil() as u64);
        }
    }
    // A storage of unknown size reports 0.
    let short = all.into_values().filter(|shortage| {
        shortage.capacity.total > 0 && shortage.capacity.free < shortage.needed()
    });
    short.min_by_key(SpaceShortage::deleting_helps)
}

/// Returns the bytes that rewriting each of the section's volumes would consume on its storage.
fn rewrites<'a>(
    section: &'a ConfigSection,
    usages: &'a StorageUsages,
) -> impl Iterator<Item = (&'a StorageUsage, u64)> {
    disks(section).filter_map(|disk| {
        let usage = usages.get(disk.storage)?;
        let held = usage.unlimited.get(disk.name).filter(|_| disk.size == 0);
        let size = usage
            .writable
            .get(disk.name)
            .or(held)
            .copied()
            .unwrap_or(disk.size);
        Some((usage, if disk.is_read_only { 0 } else { size }))
    })
}

/// Returns None if there is enough free space for a snapshot of the section's volumes.
pub fn shortage(section: &ConfigSection, usages: &StorageUsages) -> Option<SpaceShortage> {
    after_writing(rewrites(section, usages))
}

/// Returns None if a linked copy of the section's volumes fits beside the other copies in the same
/// pools.
pub fn shortage_for_copy(
    section: &ConfigSection,
    others: &[&ConfigSection],
    usages: &StorageUsages,
) -> Option<SpaceShortage> {
    let copy_writes: Vec<_> = rewrites(section, usages).collect();
    let is_shared = |gauge: &Capacity| {
        copy_writes
            .iter()
            .flat_map(|(usage, _)| &usage.capacities)
            .any(|other| other.name == gauge.name)
    };
    let others = others.iter().flat_map(|other| rewrites(other, usages));
    after_writing(
        others
            .filter(|(usage, _)| usage.capacities.iter().any(is_shared))
            .chain(copy_writes.iter().copied()),
    )
}

/// Returns None if a new volume of `size` bytes fits on the storage.
pub fn shortage_for_new(usage: &StorageUsage, size: u64) -> Option<SpaceShortage> {
    after_writing([(usage, size)])
}

/// Returns the bytes used only by the section's snapshots, or None unless every volume's storage
/// reports that figure.
pub fn snapshot_bytes(section: &ConfigSection, usages: &StorageUsages) -> Option<u64> {
    let each = disks(section).map(|disk| {
        usages
            .get(disk.storage)?
            .snapshot_bytes
            .get(disk.name)
            .copied()
    });
    each.collect::<Option<Vec<_>>>()?
        .into_iter()
        .reduce(u64::saturating_add)
}

#[cfg(test)]
mod tests {
    use agentguard_pve::container::Config;

    use super::*;

    const GIB: u64 = 1 << 30;

    fn gauge(name: &str, total: u64, free: u64, cost: f64) -> Capacity {
        Capacity {
            name: name.into(),
            total,
            free,
            cost,
        }
    }

    /// Builds a 100 GiB pool that the storages `a` and `b` share.
    fn pool(free: u64) -> StorageUsages {
        let usage = StorageUsage {
            capacities: vec![gauge("the pool", 100 * GIB, free, 1.0)],
            ..StorageUsage::default()
        };
        [("a".into(), usage.clone()), ("b".into(), usage)].into()
    }

    fn judged(config: &str, usages: &StorageUsages) -> Option<SpaceShortage> {
        shortage(&Config::parse(config.as_bytes()).current, usages)
    }

    #[test]
    fn a_rewrite_must_leave_a_tenth_free() {
        let config = "rootfs: a:one,size=16G\n";
        assert_eq!(judged(config, &pool(26 * GIB)), None);
        let reason = judged(config, &pool(26 * GIB - 1)).unwrap().reason();
        assert!(
            reason.contains("needs 26.00 GiB: 16.00 GiB for the container"),
            "{reason}"
        );
    }

    #[test]
    fn volumes_in_one_pool_add_up_unless_they_are_read_only() {
        let config = "rootfs: a:one,size=16G\nmp0: b:two,mp=/two,size=16G";
        assert!(judged(config, &pool(41 * GIB)).is_some());
        assert_eq!(judged(config, &pool(42 * GIB)), None);
        assert_eq!(judged(&format!("{config},ro=1"), &pool(26 * GIB)), None);
    }

    #[test]
    fn the_storages_size_of_a_volume_counts_before_the_configs() {
        let mut usages = pool(30 * GIB);
        usages
            .get_mut("a")
            .unwrap()
            .writable
            .insert("one".into(), 21 * GIB);
        assert!(judged("rootfs: a:one,size=16G\n", &usages).is_some());
    }

    #[test]
    fn a_copy_counts_the_other_copies_and_what_a_volume_without_a_size_holds() {
        let mut usages = pool(30 * GIB);
        usages
            .get_mut("a")
            .unwrap()
            .unlimited
            .insert("one".into(), 8 * GIB);
        let copy = Config::parse(b"rootfs: a:one,size=0T\n").current;
        assert_eq!(shortage_for_copy(&copy, &[&copy], &usages), None);
        assert!(shortage_for_copy(&copy, &[&copy, &copy], &usages).is_some());
    }

    #[test]
    fn metadata_can_run_out_before_the_data() {
        let mut usages = pool(90 * GIB);
        usages.get_mut("a").unwrap().capacities.push(gauge(
            "its metadata",
            100 << 20,
            20 << 20,
            1.0 / 1024.0,
        ));
        assert_eq!(judged("rootfs: a:one,size=10G\n", &usages), None);
        assert!(
            judged("rootfs: a:one,size=11G\n", &usages)
                .unwrap()
                .reason()
                .starts_with("its metadata")
        );
    }

    #[test]
    fn nothing_is_deleted_for_a_volume_that_could_never_fit_unless_the_pool_is_nearly_full() {
        let helps = |size, free| {
            judged(&format!("rootfs: a:one,size={size}G\n"), &pool(free * GIB))
                .unwrap()
                .deleting_helps()
        };
        assert!(helps(90, 50) && helps(91, 9));
        assert!(!helps(91, 50));
    }

    #[test]
    fn what_snapshots_hold_is_known_only_if_it_is_for_every_volume() {
        let mut usages = pool(GIB);
        usages.get_mut("a").unwrap().snapshot_bytes = [("one".into(), 3), ("two".into(), 4)].into();
        let sum = |config: &str| snapshot_bytes(&Config::parse(config.as_bytes()).current, &usages);
        assert_eq!(sum("rootfs: a:one\nmp0: a:two,mp=/two\n"), Some(7));
        assert_eq!(sum("rootfs: a:one\nmp0: b:two,mp=/two\n"), None);
        assert_eq!(sum(""), None);
    }
}
