//! Plans which snapshot to take before a start or at an interval, and which of agentguard's
//! snapshots to delete.

use std::collections::BTreeSet;

use serde::Serialize;
use time::macros::format_description;
use time::{Duration, OffsetDateTime, PrimitiveDateTime};

use agentguard_pve::container::{Config, ConfigSection};
use agentguard_pve::id::Vmid;
use agentguard_pve::property::Volume;
use agentguard_pve::storage::{Storage, Storages};

use super::fixes;
use crate::command;
use crate::model::container_id::ContainerId;
use crate::model::facts::config_file;
use crate::model::finding::{Finding, Id, Severity};
use crate::model::fix::Fix;
use crate::model::plan::SnapshotPlan;
use crate::policy::{EffectivePolicy, SnapshotMode};

pub const PREFIX: &str = "agentguard-";
pub const BASE: &str = "agentguard-base";
pub const BASE_DESCRIPTION: &str = "the state to return to";
pub const INTERVAL: &str = "agentguard-interval-";
pub const MANUAL: &str = "agentguard-manual-";
pub const QUARANTINE: &str = "agentguard-quarantine-";
const TIMESTAMP_FORMAT: &[time::format_description::BorrowedFormatItem] =
    format_description!("[year][month][day]-[hour][minute][second]");

/// Returns the fix for a node on which no storage can snapshot containers.
pub fn add_storage() -> Fix {
    Fix::run(
        "add LVM-thin, ZFS, btrfs or Ceph RBD, or start without snapshots",
        command![
            "agentguard",
            "set",
            "defaults",
            "--snapshots",
            "best-effort"
        ],
    )
}

/// The input of [`plan`].
pub struct SnapshotInput<'a> {
    pub vmid: Vmid,
    pub config: &'a Config,
    /// The config that the container will start with.
    pub section: &'a ConfigSection,
    pub policy: &'a EffectivePolicy,
    /// This node's name.
    pub node: &'a str,
    pub storages: &'a Storages,
    pub just_rolled_back: bool,
    pub now: OffsetDateTime,
}

fn time_after(prefix: &str, name: &str) -> Option<OffsetDateTime> {
    let stamp = name
        .strip_prefix(prefix)
        .filter(|stamp| stamp.len() == 15)?;
    PrimitiveDateTime::parse(stamp, TIMESTAMP_FORMAT)
        .ok()
        .map(PrimitiveDateTime::assume_utc)
}

/// Returns the time in the name of an automatic snapshot, which is one that was taken before a start
/// or at an interval. Only those snapshots are ever pruned.
fn automatic_snapshot_time(name: &str) -> Option<OffsetDateTime> {
    time_after(PREFIX, name).or_else(|| time_after(INTERVAL, name))
}

/// The purpose of a snapshot, derived from its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum SnapshotRole {
    Base,
    Start,
    /// A periodic snapshot of a running container, as configured by `snapshot_interval`.
    Interval,
    Manual,
    Quarantine,
    /// Not taken by agentguard.
    Other,
}

impl SnapshotRole {
    pub fn of(name: &str) -> Self {
        let stamped = [
            (PREFIX, Self::Start),
            (INTERVAL, Self::Interval),
            (MANUAL, Self::Manual),
            (QUARANTINE, Self::Quarantine),
        ];
        let found = stamped
            .into_iter()
            .find(|(prefix, _)| time_after(prefix, name).is_some());
        found.map_or(
            if name == BASE {
                Self::Base
            } else {
                Self::Other
            },
            |(_, role)| role,
        )
    }

    /// Returns whether agentguard may delete such a snapshot at the admin's request.
    pub fn is_deletable(self) -> bool {
        matches!(
            self,
            Self::Base | Self::Start | Self::Interval | Self::Manual
        )
    }
}

/// Returns the newer snapshots that prevent ZFS from rolling back to `name`. `volumes` lists each
/// volume's snapshots, oldest first.
pub fn blocking_snapshots(name: &str, volumes: &[Vec<String>]) -> BTreeSet<String> {
    let newer = volumes.iter().flat_map(|names| {
        names
            .iter()
            .skip_while(|snapshot| *snapshot != name)
            .skip(1)
    });
    // Proxmox removes replication snapshots itself.
    newer
        .filter(|snapshot| !snapshot.starts_with("__replicate_"))
        .cloned()
        .collect()
}

/// Builds a snapshot's description: the text, followed by a line with the container's id.
pub fn description(text: &str, id: Option<ContainerId>) -> String {
    match id {
        Some(id) => format!("agentguard: {text}\nid {id}"),
        None => format!("agentguard: {text}\nid none"),
    }
}

/// Returns whether version 0.1.0 took the snapshot. That version wrote a description without an id
/// line.
pub fn predates_ids(name: &str, snapshot: &ConfigSection) -> bool {
    let description = String::from_utf8_lossy(&snapshot.notes);
    SnapshotRole::of(name) != SnapshotRole::Other
        && description.starts_with("agentguard: ")
        && !description.lines().any(|line| line.starts_with("id "))
}

/// Returns the container id stored in a snapshot's description.
pub fn id_in(snapshot: &ConfigSection) -> Option<ContainerId> {
    let description = String::from_utf8_lossy(&snapshot.notes);
    description
        .lines()
        .rev()
        .find_map(|line| line.strip_prefix("id ")?.trim().parse().ok())
}

/// Returns when Proxmox took the snapshot, in seconds since the epoch.
pub fn taken_at(snapshot: &ConfigSection) -> Option<i64> {
    snapshot.get("snaptime")?.parse().ok()
}

/// Returns an unused name made of `prefix` and a timestamp. The time is advanced by one second
/// until the name is free.
pub fn unused_name(prefix: &str, config: &Config, now: OffsetDateTime) -> String {
    let name = |later: i64| {
        format!(
            "{prefix}{}",
            now.saturating_add(Duration::seconds(later))
                .format(TIMESTAMP_FORMAT)
                .unwrap_or_default()
        )
    };
    (0..=config.snapshots.len() as i64)
        .map(name)
        .find(|name| !config.snapshots.contains_key(name))
        .unwrap_or_else(|| name(0))
}

/// Returns false for a snapshot whose creation or deletion was interrupted.
pub fn is_complete(snapshot: &ConfigSection) -> bool {
    snapshot.get("snapstate").is_none()
}

fn has_earlier(config: &Config) -> bool {
    config
        .snapshots
        .iter()
        .any(|(name, snapshot)| name.starts_with(PREFIX) && is_complete(snapshot))
}

/// Builds the finding for a snapshot that cannot be taken. `is_transient` is whether the obstacle
/// is temporary.
pub fn skipped_finding(
    vmid: Vmid,
    config: &Config,
    mode: SnapshotMode,
    reason: &str,
    fix: impl Into<Fix>,
    is_transient: bool,
) -> Finding {
    let refuses = mode == SnapshotMode::Required && !(is_transient && has_earlier(config));
    let severity = if refuses {
        Severity::Refuse
    } else {
        Severity::Warn
    };
    let mut fix = fix.into();
    if refuses {
        fix = fix.and(Fix::run(
            "or start with a warning",
            fixes::set(vmid, ["--snapshots", "best-effort"]),
        ));
    }
    if !is_transient {
        fix = fix.and(Fix::run(
            "or take no snapshots",
            fixes::set(vmid, ["--snapshots", "off"]),
        ));
    }
    Finding::new(
        severity,
        Id::Snapshot,
        "no snapshot can be taken before this start",
    )
    .key("snapshots")
    .because(reason)
    .fix(fix)
}

/// Finds a mount that Proxmox cannot snapshot, and returns its config line, the reason and the fix.
pub fn unsupported_mount(
    vmid: Vmid,
    section: &ConfigSection,
    node: &str,
    storages: &Storages,
) -> Option<(usize, String, Fix)> {
    section.mounts().find_map(|entry| {
        let key = &entry.key;
        let Volume::Managed { storage } = Volume::parse(&entry.value).ok()? else {
            let fix = match key.as_str() {
                "rootfs" => "copy the files into a container whose rootfs is on a storage".into(),
                _ => fixes::delete_config(vmid, key).into(),
            };
            return Some((entry.line, format!("{key} is a path on the node"), fix));
        };
        let Storage { id, kind, .. } = storages
            .get(storage)
            .filter(|storage| storage.can_snapshot() == Some(false))?;
        let reason = format!("{key} is on `{id}`, and {kind} storage cannot snapshot containers");
        let fix = match storages
            .usable(node, "rootdir")
            .find(|other| other.can_snapshot() == Some(true))
        {
            Some(other) => Fix::run(
                "with the container stopped",
                fixes::move_volume(vmid, key, &other.id),
            ),
            None => {
                "add LVM-thin, ZFS, btrfs or Ceph RBD storage, and move the volume there".into()
            }
        };
        Some((entry.line, reason, fix))
    })
}

/// Plans the snapshots for a start. The finding explains why no snapshot is taken.
pub fn plan(input: &SnapshotInput) -> (SnapshotPlan, Option<Finding>) {
    let &SnapshotInput {
        vmid,
        config,
        section,
        policy,
        ..
    } = input;
    let nothing = |finding| (SnapshotPlan::default(), finding);
    // Proxmox cannot snapshot a template. Its clones get their own snapshots.
    if policy.snapshots == SnapshotMode::Off || section.flag("template") {
        return nothing(None);
    }
    if let Some((line, reason, fix)) = unsupported_mount(vmid, section, input.node, input.storages)
    {
        return nothing(Some(
            skipped_finding(vmid, config, policy.snapshots, &reason, fix, false)
                .at(config_file(vmid), Some(line)),
        ));
    }
    if let Some(lock) = section.keys.get("lock") {
        let fix = match lock.value.as_str() {
            "mounted" => command!["pct", "unmount", vmid].into(),
            _ => Fix::run(
                "wait for that task; if none is running",
                command!["pct", "unlock", vmid],
            ),
        };
        let finding = skipped_finding(
            vmid,
            config,
            policy.snapshots,
            &format!("the container is locked ({})", lock.value),
            fix,
            true,
        );
        return nothing(Some(finding.at(config_file(vmid), Some(lock.line))));
    }
    // The helper deletes an incomplete base snapshot before it takes a new one.
    if !config.snapshots.get(BASE).is_some_and(is_complete) {
        return (
            SnapshotPlan {
                take: Some(BASE.into()),
                prune: Vec::new(),
            },
            None,
        );
    }
    // A new snapshot would duplicate the one just restored and, on ZFS, block the next rollback.
    if input.just_rolled_back
        && section
            .get("parent")
            .is_some_and(|parent| config.snapshots.contains_key(parent))
    {
        return nothing(Some(Finding::note(
            Id::RolledBack,
            "no new snapshot, because the container was just rolled back",
        )));
    }
    let take = unused_name(PREFIX, config, input.now);
    (
        SnapshotPlan {
            prune: prune(config, policy.keep, input.now),
            take: Some(take),
        },
        None,
    )
}

/// Plans a snapshot of a running container. It never becomes the base, which must be a state that
/// the administrator trusts.
pub fn plan_interval(config: &Config, keep: usize, now: OffsetDateTime) -> SnapshotPlan {
    let mut expired = prune(config, keep, now);
    expired.retain(|name| Some(name) != last_start(config, now));
    SnapshotPlan {
        take: Some(unused_name(INTERVAL, config, now)),
        prune: expired,
    }
}

/// Returns the snapshot of the last start, which is the newest state from before the current boot.
/// Snapshots of the running container must not displace it.
fn last_start(config: &Config, now: OffsetDateTime) -> Option<&String> {
    complete_automatic_snapshots(config)
        .into_iter()
        .rfind(|(name, time)| {
            SnapshotRole::of(name) == SnapshotRole::Start && !is_ahead(*time, now)
        })
        .map(|(name, _)| name)
}

/// Returns whether a snapshot is dated in the future. There is a margin, because a name collision
/// advances the timestamp by a few seconds.
fn is_ahead(time: OffsetDateTime, now: OffsetDateTime) -> bool {
    time > now + Duration::MINUTE
}

/// Returns the automatic snapshots with their times, oldest first.
fn automatic_snapshots(config: &Config) -> impl Iterator<Item = (&String, OffsetDateTime)> {
    let mut all: Vec<_> = config
        .snapshots
        .keys()
        .filter_map(|name| Some((name, automatic_snapshot_time(name)?)))
        .collect();
    all.sort_by_key(|(_, time)| *time);
    all.into_iter()
}

fn complete_automatic_snapshots(config: &Config) -> Vec<(&String, OffsetDateTime)> {
    automatic_snapshots(config)
        .filter(|(name, _)| config.snapshots.get(*name).is_some_and(is_complete))
        .collect()
}

/// Returns the newest `in_past` snapshots dated up to now, and the newest `ahead` snapshots dated
/// in the future.
///
/// After the clock has been set back, the latest names are not the latest snapshots. Either clock
/// may have been correct, so past and future snapshots are retained separately.
fn newest(config: &Config, now: OffsetDateTime, in_past: usize, ahead: usize) -> BTreeSet<&String> {
    let (later, earlier): (Vec<_>, Vec<_>) = complete_automatic_snapshots(config)
        .into_iter()
        .partition(|(_, time)| is_ahead(*time, now));
    let both = earlier
        .into_iter()
        .rev()
        .take(in_past)
        .chain(later.into_iter().rev().take(ahead));
    both.map(|(name, _)| name).collect()
}

/// Returns the snapshots to delete once a new one is taken. The newest `keep` are retained,
/// including the new one. So is the first of each of the last seven days, so that a restart loop
/// cannot displace the good snapshots.
fn prune(config: &Config, keep: usize, now: OffsetDateTime) -> Vec<String> {
    let mut kept = newest(config, now, keep.saturating_sub(1), keep);
    let mut days = BTreeSet::new();
    for (name, time) in complete_automatic_snapshots(config) {
        if (now.date() - time.date()).whole_days() < 7 && days.insert(time.date()) {
            kept.insert(name);
        }
    }
    automatic_snapshots(config)
        .map(|(name, _)| name)
        .filter(|name| !kept.contains(name))
        .cloned()
        .collect()
}

/// Returns the snapshots that may be deleted to free space, in deletion order: all automatic
/// snapshots except the newest and that of the last start, oldest first. Those that are `expiring`
/// anyway come first.
pub fn reclaimable(config: &Config, expiring: &[String], now: OffsetDateTime) -> Vec<String> {
    let mut kept = newest(config, now, 1, 1);
    kept.extend(last_start(config, now));
    let mut names: Vec<_> = automatic_snapshots(config)
        .map(|(name, _)| name)
        .filter(|name| !kept.contains(name))
        .cloned()
        .collect();
    names.sort_by_key(|name| !expiring.contains(name));
    names
}

#[cfg(test)]
mod tests {
    use agentguard_pve::container::Config;
    use agentguard_pve::storage::Storages;

    use super::{QUARANTINE, SnapshotInput, SnapshotRole, blocking_snapshots, unused_name};
    use crate::judge::snapshots;
    use crate::model::finding::Severity;
    use crate::model::plan::SnapshotPlan;
    use crate::policy::Policy;
    use crate::testing::samples::vmid;
    use time::macros::datetime;

    #[test]
    fn only_exact_names_are_ours_and_a_quarantines_is_never_deleted() {
        let cases = [
            ("agentguard-base", SnapshotRole::Base, true),
            ("agentguard-20260310-120000", SnapshotRole::Start, true),
            (
                "agentguard-manual-20260310-120000",
                SnapshotRole::Manual,
                true,
            ),
            (
                "agentguard-quarantine-20260310-120000",
                SnapshotRole::Quarantine,
                false,
            ),
            ("agentguard-base2", SnapshotRole::Other, false),
            ("agentguard-manual-mine", SnapshotRole::Other, false),
            ("agentguard-20261399-120000", SnapshotRole::Other, false),
            ("before-upgrade", SnapshotRole::Other, false),
        ];
        for (name, role, deletable) in cases {
            assert_eq!(
                (SnapshotRole::of(name), role.is_deletable()),
                (role, deletable),
                "{name}"
            );
        }
    }

    #[test]
    fn the_longest_name_fits_proxmoxs_forty_characters() {
        let name = unused_name(
            QUARANTINE,
            &Config::default(),
            datetime!(2026-03-10 12:00:00 UTC),
        );
        assert!(name.len() <= 40, "{name}");
        assert_eq!(SnapshotRole::of(&name), SnapshotRole::Quarantine);
    }

    #[test]
    fn a_newer_snapshot_of_any_volume_is_in_the_way_but_replications_is_not() {
        let volume = |names: &str| names.split(' ').map(String::from).collect::<Vec<_>>();
        let volumes = [
            volume("old base a __replicate_101-0_1__"),
            volume("base a daily"),
            volume("unrelated"),
        ];
        assert_eq!(
            blocking_snapshots("base", &volumes),
            ["a".to_owned(), "daily".to_owned()].into()
        );
        assert!(blocking_snapshots("a", &volumes[..1]).is_empty());
    }

    const ON_ZFS: &str = "rootfs: tank:subvol-101-disk-0\n";

    fn judged(
        config: &str,
        policy: &str,
        just_rolled_back: bool,
    ) -> (SnapshotPlan, Option<Severity>) {
        let config = Config::parse(config.as_bytes());
        let (plan, finding) = snapshots::plan(&SnapshotInput {
            vmid: vmid(),
            config: &config,
            section: &config.current,
            policy: &Policy::parse(format!("[defaults]\n{policy}").as_bytes()).effective(vmid()),
            node: "pve1",
            storages: &Storages::parse("zfspool: tank\n\tpool tank\n"),
            just_rolled_back,
            now: datetime!(2026-03-10 12:00:00 UTC),
        });
        (plan, finding.map(|finding| finding.severity))
    }

    fn with_snapshots(head: &str, stamps: &[&str]) -> String {
        stamps.iter().fold(head.to_owned(), |config, stamp| {
            format!("{config}[agentguard-{stamp}]\n")
        })
    }

    #[test]
    fn the_first_is_the_base_and_no_name_is_used_twice() {
        assert_eq!(judged(ON_ZFS, "", false).0.take.unwrap(), "agentguard-base");
        let config = with_snapshots(ON_ZFS, &["base", "20260310-120000"]);
        assert_eq!(
            judged(&config, "", false).0.take.unwrap(),
            "agentguard-20260310-120001"
        );
    }

    #[test]
    fn a_loop_of_starts_cannot_push_out_the_weeks_firsts() {
        let old = [
            "20260303-080000",
            "20260304-080000",
            "20260304-090000",
            "20260310-010000",
            "20260310-115700",
            "20260310-115800",
        ];
        let never_pruned = [
            "base",
            "quarantine-20250101-000000",
            "mine",
            "20251399-000000",
        ];
        let config =
            with_snapshots(ON_ZFS, &[&old[..], &never_pruned].concat()) + "[before-upgrade]\n";
        let pruned = [
            "agentguard-20260303-080000",
            "agentguard-20260304-090000",
            "agentguard-20260310-115700",
        ];
        assert_eq!(judged(&config, "keep = 2", false).0.prune, pruned);
    }

    #[test]
    fn snapshots_from_a_later_clock_do_not_push_out_new_ones() {
        let stamps = [
            "base",
            "20260310-100000",
            "20260310-100001",
            "20260310-100002",
            "20270101-100000",
            "20270101-100001",
        ];
        let (plan, _) = judged(&with_snapshots(ON_ZFS, &stamps), "keep = 2", false);
        assert_eq!(plan.prune, ["agentguard-20260310-100001"]);
    }

    #[test]
    fn space_is_freed_from_the_oldest_start_snapshots_and_never_the_newest() {
        let of_starts = [
            "20260308-080000",
            "20260309-080000",
            "20260309-090000",
            "20260310-080000",
        ];
        let others = [
            "base",
            "manual-20260301-000000",
            "quarantine-20260301-000000",
            "20270101-000000",
        ];
        let config =
            Config::parse(with_snapshots(ON_ZFS, &[of_starts, others].concat()).as_bytes());
        let [first, second, third, last] = of_starts.map(|stamp| format!("agentguard-{stamp}"));
        let now = datetime!(2026-03-10 12:00:00 UTC);
        assert_eq!(
            snapshots::reclaimable(&config, &[], now),
            [&*first, &second, &third]
        );
        assert_eq!(
            snapshots::reclaimable(&config, &[third.clone(), last], now),
            [third, first, second]
        );
    }

    #[test]
    fn interval_snapshots_share_the_retention_but_never_displace_the_last_start() {
        let stamps = [
            "base",
            "interval-20260101-080000",
            "20260102-080000",
            "20260201-080000",
            "interval-20260301-080000",
            "interval-20260309-080000",
            "interval-20260309-200000",
            "interval-20260310-080000",
        ];
        let names = |indexes: &[usize]| -> Vec<_> {
            indexes
                .iter()
                .map(|&index| format!("agentguard-{}", stamps[index]))
                .collect()
        };
        let text = with_snapshots(ON_ZFS, &stamps);
        let config = Config::parse(text.as_bytes());
        let now = datetime!(2026-03-10 12:00:00 UTC);

        let plan = snapshots::plan_interval(&config, 2, now);
        let name = plan.take.unwrap();
        assert_eq!(name, "agentguard-interval-20260310-120000");
        assert!(SnapshotRole::of(&name).is_deletable());
        assert_eq!(plan.prune, names(&[1, 2, 4, 6]));
        assert_eq!(
            snapshots::reclaimable(&config, &[], now),
            names(&[1, 2, 4, 5, 6])
        );
        assert_eq!(
            judged(&text, "keep = 2", false).0.prune,
            names(&[1, 2, 3, 4, 6])
        );
    }

    #[test]
    fn an_incomplete_snapshot_is_pruned_and_never_counted() {
        let config = with_snapshots(ON_ZFS, &["base", "20260310-110000"]) + "snapstate: prepare\n";
        assert_eq!(
            judged(&config, "", false).0.prune,
            ["agentguard-20260310-110000"]
        );
    }

    #[test]
    fn none_is_taken_straight_after_a_rollback() {
        let config = with_snapshots(&format!("{ON_ZFS}parent: agentguard-base\n"), &["base"]);
        assert_eq!(judged(&config, "", true).0.take, None);
        assert!(judged(&config, "", false).0.take.is_some());
    }

    #[test]
    fn an_obstacle_refuses_unless_it_is_transient_and_an_earlier_snapshot_exists() {
        let mounted = format!("{ON_ZFS}lock: mounted\n");
        let on_dir = with_snapshots("rootfs: local:101/vm-101-disk-0.raw\n", &["base"]);
        assert_eq!(judged(&mounted, "", false).1, Some(Severity::Refuse));
        assert_eq!(
            judged(&with_snapshots(&mounted, &["base"]), "", false).1,
            Some(Severity::Warn)
        );
        assert_eq!(judged(&on_dir, "", false).1, Some(Severity::Refuse));
        assert_eq!(
            judged(&on_dir, "snapshots = 'best-effort'", false).1,
            Some(Severity::Warn)
        );
        assert_eq!(
            judged(&on_dir, "snapshots = 'off'", false),
            (SnapshotPlan::default(), None)
        );
    }
}
