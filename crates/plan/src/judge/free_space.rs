//! Whether a storage has room for one more snapshot.
//!
//! A snapshot is outside its volume's quota, and keeps every block that the container overwrites later. So there
//! is room only if the container could rewrite all of its volumes, and the storage would still have 10% free.

use std::collections::BTreeMap;

use agentguard_pve::container::Section;
use agentguard_pve::disk::disks;
use agentguard_pve::id::Vmid;

use super::fixes;
use crate::model::size::BinaryBytes;

/// One thing that can run full: a pool, a thin pool's metadata, or a quota.
#[derive(Clone, Debug, PartialEq)]
pub struct Gauge {
    /// For messages. Storages that share a pool give it the same name.
    pub name: String,
    pub total: u64,
    pub free: u64,
    /// The bytes that it loses for each byte that a container writes.
    pub cost: f64,
}

/// What a storage tells of itself.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Usage {
    pub gauges: Vec<Gauge>,
    /// By volume, the bytes that a container can rewrite. For any other volume the config's size counts.
    pub writable: BTreeMap<String, u64>,
    /// By volume, an upper bound of what it holds. It counts if the config gives the volume no size.
    pub unlimited: BTreeMap<String, u64>,
    /// By volume, the bytes that only its snapshots hold.
    pub held: BTreeMap<String, u64>,
}

/// By the storage's id.
pub type Usages = BTreeMap<String, Usage>;

#[derive(Clone, Debug, PartialEq)]
pub struct Shortage {
    gauge: Gauge,
    /// What rewriting the volumes would take of the gauge.
    rewrite: u64,
}

impl Shortage {
    fn reserve(&self) -> u64 {
        self.gauge.total / 10
    }

    fn needed(&self) -> u64 {
        self.rewrite.saturating_add(self.reserve())
    }

    /// False if the volumes would not fit even into the empty storage, and that is its only trouble.
    pub fn deleting_helps(&self) -> bool {
        self.needed() <= self.gauge.total || self.gauge.free < self.reserve()
    }

    pub fn why(&self) -> String {
        self.why_for("the container to rewrite its disks")
    }

    /// `purpose` says what the space is needed for.
    pub fn why_for(&self, purpose: &str) -> String {
        let name = &self.gauge.name;
        if self.rewrite == 0 {
            return format!("{name} has less than 10% free");
        }
        let below_reserve = if self.gauge.free < self.reserve() {
            " less than 10% free: it has"
        } else {
            ""
        };
        format!(
            "{name} has{below_reserve} {} free, and needs {}: {} for {purpose}, and 10% to spare",
            BinaryBytes(self.gauge.free),
            BinaryBytes(self.needed()),
            BinaryBytes(self.rewrite),
        )
    }

    pub fn fix(&self, vmid: Vmid) -> String {
        if self.needed() > self.gauge.total {
            let off = fixes::set(vmid, "--snapshots off");
            return format!("move it to a larger storage\nor take no snapshots: {off}");
        }
        format!("make room on the storage; `agentguard snapshots {vmid}` lists its snapshots")
    }
}

/// The worst shortage after writing these many bytes to each storage.
fn after_writing<'a>(writes: impl IntoIterator<Item = (&'a Usage, u64)>) -> Option<Shortage> {
    let mut all: BTreeMap<&str, Shortage> = BTreeMap::new();
    for (usage, bytes) in writes {
        for gauge in &usage.gauges {
            let own = all.entry(&gauge.name).or_insert_with(|| Shortage {
                gauge: gauge.clone(),
                rewrite: 0,
            });
            own.rewrite = own
                .rewrite
                .saturating_add((bytes as f64 * gauge.cost).ceil() as u64);
        }
    }
    // A storage of unknown size reports 0.
    let short = all
        .into_values()
        .filter(|own| own.gauge.total > 0 && own.gauge.free < own.needed());
    short.min_by_key(Shortage::deleting_helps)
}

/// Returns the bytes that rewriting each of the section's volumes would take of its storage.
fn rewrites<'a>(
    section: &'a Section,
    usages: &'a Usages,
) -> impl Iterator<Item = (&'a Usage, u64)> {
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

/// None if there is room for a snapshot of the section's volumes.
pub fn shortage(section: &Section, usages: &Usages) -> Option<Shortage> {
    after_writing(rewrites(section, usages))
}

/// Returns None if a linked copy of the section's volumes fits beside the other copies in the same pools.
pub fn shortage_for_copy(
    section: &Section,
    others: &[&Section],
    usages: &Usages,
) -> Option<Shortage> {
    let own: Vec<_> = rewrites(section, usages).collect();
    let is_shared = |gauge: &Gauge| {
        own.iter()
            .flat_map(|(usage, _)| &usage.gauges)
            .any(|it| it.name == gauge.name)
    };
    let others = others.iter().flat_map(|other| rewrites(other, usages));
    after_writing(
        others
            .filter(|(usage, _)| usage.gauges.iter().any(is_shared))
            .chain(own.iter().copied()),
    )
}

/// For a volume of this many bytes that does not exist yet.
pub fn shortage_for_new(usage: &Usage, size: u64) -> Option<Shortage> {
    after_writing([(usage, size)])
}

/// The bytes that only the section's snapshots hold. None unless the storage of each volume can tell.
pub fn held(section: &Section, usages: &Usages) -> Option<u64> {
    let each = disks(section).map(|disk| usages.get(disk.storage)?.held.get(disk.name).copied());
    each.collect::<Option<Vec<_>>>()?
        .into_iter()
        .reduce(u64::saturating_add)
}

#[cfg(test)]
mod tests {
    use agentguard_pve::container::Config;

    use super::*;

    const GIB: u64 = 1 << 30;

    fn gauge(name: &str, total: u64, free: u64, cost: f64) -> Gauge {
        Gauge {
            name: name.into(),
            total,
            free,
            cost,
        }
    }

    /// Of 100 GiB, shared by the storages `a` and `b`.
    fn pool(free: u64) -> Usages {
        let usage = Usage {
            gauges: vec![gauge("the pool", 100 * GIB, free, 1.0)],
            ..Usage::default()
        };
        [("a".into(), usage.clone()), ("b".into(), usage)].into()
    }

    fn judged(config: &str, usages: &Usages) -> Option<Shortage> {
        shortage(&Config::parse(config.as_bytes()).current, usages)
    }

    #[test]
    fn a_rewrite_must_leave_a_tenth_free() {
        let config = "rootfs: a:one,size=16G\n";
        assert_eq!(judged(config, &pool(26 * GIB)), None);
        let why = judged(config, &pool(26 * GIB - 1)).unwrap().why();
        assert!(
            why.contains("needs 26.00 GiB: 16.00 GiB for the container"),
            "{why}"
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
        usages.get_mut("a").unwrap().gauges.push(gauge(
            "its metadata",
            100 << 20,
            20 << 20,
            1.0 / 1024.0,
        ));
        assert_eq!(judged("rootfs: a:one,size=10G\n", &usages), None);
        assert!(
            judged("rootfs: a:one,size=11G\n", &usages)
                .unwrap()
                .why()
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
        usages.get_mut("a").unwrap().held = [("one".into(), 3), ("two".into(), 4)].into();
        let sum = |config: &str| held(&Config::parse(config.as_bytes()).current, &usages);
        assert_eq!(sum("rootfs: a:one\nmp0: a:two,mp=/two\n"), Some(7));
        assert_eq!(sum("rootfs: a:one\nmp0: b:two,mp=/two\n"), None);
        assert_eq!(sum(""), None);
    }
}
