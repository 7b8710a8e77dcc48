//! Decides when `snapshot_interval` requires a snapshot of a running container.
//!
//! The schedule follows from the times of the existing snapshots, so it survives a restart of the
//! service, a reboot and a migration.

use agentguard_pve::container::Config;
use agentguard_pve::storage::Storages;

use super::facts::Container;
use super::identity::Identity;
use super::snapshots::{SnapshotRole, is_complete, taken_at, unsupported_mount};
use crate::policy::{Policy, SnapshotMode};

/// How far in the future a snapshot may be dated and still count, in seconds. After the clock was
/// set back, later ones would suspend the schedule.
const CLOCK_MARGIN: i64 = 60;

/// The input of [`IntervalSchedule::of`]. Times are in seconds since the epoch.
pub struct IntervalInput<'a> {
    pub container: &'a Container,
    pub policy: &'a Policy,
    /// This node's name.
    pub node: &'a str,
    pub storages: &'a Storages,
    /// When the container first started after its last rollback.
    pub restored_at: Option<i64>,
    pub now: i64,
}

/// The schedule of a running container that has a `snapshot_interval`.
#[derive(Clone, Debug)]
pub struct IntervalSchedule {
    pub seconds: u32,
    /// When the next snapshot is due. `None` if there is no snapshot to count from.
    pub due_at: Option<i64>,
    /// Why no snapshot is attempted. The administrator already knows about each such cause.
    pub paused: Option<String>,
    pub identity: Identity,
}

/// Returns when the current interval began. A rollback restarts it, because a new snapshot would
/// duplicate the restored one and, on ZFS, block the next rollback.
fn interval_start(config: &Config, restored_at: Option<i64>, now: i64) -> Option<i64> {
    let is_past = |time: &i64| *time <= now + CLOCK_MARGIN;
    let newest = config
        .snapshots
        .iter()
        .filter(|(name, _)| SnapshotRole::of(name) != SnapshotRole::Other)
        .filter(|(_, snapshot)| is_complete(snapshot))
        .filter_map(|(_, snapshot)| taken_at(snapshot))
        .filter(is_past)
        .max()?;
    Some(newest.max(restored_at.filter(is_past).unwrap_or(newest)))
}

fn pause_reason(input: &IntervalInput, identity: &Identity) -> Option<String> {
    let container = input.container;
    if container.is_quarantined {
        return Some("the container is quarantined, and a snapshot would thaw it".into());
    }
    // An invalid `keep` would fall back to its default, and snapshots would be deleted.
    if !identity.errors.is_empty() {
        return Some("the policy has an error".into());
    }
    if identity.policy.snapshots != SnapshotMode::BestEffort {
        return None;
    }
    let section = &container.config.current;
    unsupported_mount(container.vmid, section, input.node, input.storages)
        .map(|(_, reason, _)| reason)
}

impl IntervalSchedule {
    /// Returns the schedule, or `None` if the container has no interval.
    pub fn of(input: &IntervalInput) -> Option<Self> {
        // A truncation of the policy file must neither end the snapshots nor lower `keep`.
        let identity = Identity::of(input.container, input.policy.intact());
        let seconds = identity.policy.snapshot_interval_seconds()?;
        let start = interval_start(&input.container.config, input.restored_at, input.now);
        Some(Self {
            seconds,
            due_at: start.map(|start| start + i64::from(seconds)),
            paused: pause_reason(input, &identity),
            identity,
        })
    }

    pub fn is_due(&self, now: i64) -> bool {
        self.paused.is_none() && self.due_at.is_none_or(|due_at| due_at <= now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::facts::{GUARDED, OWN_MARK, container, node};

    const NOW: i64 = 100_000;
    const BASE: &str = "[agentguard-base]\nsnaptime: 1000\n";

    fn with_config(extra: &str) -> Container {
        container(&format!("{GUARDED}{extra}"), OWN_MARK)
    }

    fn schedule(container: &Container, policy: &str, restored_at: Option<i64>) -> IntervalSchedule {
        let node = node(&format!("[defaults]\nsnapshot_interval = '1h'\n{policy}"));
        let input = IntervalInput {
            container,
            policy: &node.policy,
            node: &node.name,
            storages: &node.storages,
            restored_at,
            now: NOW,
        };
        IntervalSchedule::of(&input).unwrap()
    }

    #[test]
    fn the_interval_counts_from_agentguards_newest_complete_snapshot() {
        for (snapshot, due_at) in [
            ("[agentguard-20260310-120000]\nsnaptime: 2000\n", 5600),
            (
                "[agentguard-interval-20260310-120000]\nsnaptime: 2000\n",
                5600,
            ),
            (
                "[agentguard-manual-20260310-120000]\nsnaptime: 2000\n",
                5600,
            ),
            ("[vzdump]\nsnaptime: 2000\n", 4600),
            (
                "[agentguard-20260310-120000]\nsnapstate: prepare\nsnaptime: 2000\n",
                4600,
            ),
            ("[agentguard-20260310-120000]\nsnaptime: 200000\n", 4600),
        ] {
            let found = schedule(&with_config(&format!("{BASE}{snapshot}")), "", None);
            assert_eq!(found.due_at, Some(due_at), "{snapshot}");
            assert!(found.is_due(due_at) && !found.is_due(due_at - 1));
        }
    }

    #[test]
    fn a_rollback_restarts_the_interval() {
        let due_at = |restored_at| schedule(&with_config(BASE), "", Some(restored_at)).due_at;
        assert_eq!(due_at(NOW), Some(NOW + 3600));
        assert_eq!(due_at(500), Some(4600));
        assert_eq!(due_at(2 * NOW), Some(4600));
    }

    #[test]
    fn a_container_without_snapshots_is_due() {
        let found = schedule(&with_config(""), "", Some(NOW));
        assert!(found.due_at.is_none() && found.is_due(NOW));
    }

    #[test]
    fn known_obstacles_pause_the_schedule() {
        let is_due = |container: &Container, policy| schedule(container, policy, None).is_due(NOW);
        let mut container = with_config(BASE);
        assert!(is_due(&container, "") && !is_due(&container, "keep = 'many'"));
        container.is_quarantined = true;
        assert!(!is_due(&container, ""));

        // Under "required", the attempt must be made, so that its failure is reported.
        let with_bind_mount = with_config("mp0: /srv,mp=/srv\n");
        assert!(is_due(&with_bind_mount, ""));
        assert!(!is_due(&with_bind_mount, "snapshots = 'best-effort'"));
    }
}
