use agentguard::judge::snapshots::{self, Input};
use agentguard::model::finding::Severity;
use agentguard::model::plan::SnapshotPlan;
use agentguard::policy::Policy;
use agentguard::pve::container::Config;
use agentguard::pve::storage::Storages;
use time::macros::datetime;

use crate::samples::vmid;

const ON_ZFS: &str = "rootfs: tank:subvol-101-disk-0\n";

fn judged(config: &str, policy: &str, just_rolled_back: bool) -> (SnapshotPlan, Option<Severity>) {
    let config = Config::parse(config.as_bytes());
    let (plan, finding) = snapshots::plan(&Input {
        vmid: vmid(),
        config: &config,
        section: &config.current,
        policy: &Policy::parse(format!("[defaults]\n{policy}").as_bytes()).effective(vmid()),
        storages: &Storages::parse("zfspool: tank\n\tpool tank\n"),
        just_rolled_back,
        now: datetime!(2026-03-10 12:00:00 UTC),
    });
    (plan, finding.map(|finding| finding.severity))
}

fn with_snapshots(head: &str, stamps: &[&str]) -> String {
    stamps.iter().fold(head.to_owned(), |config, stamp| format!("{config}[agentguard-{stamp}]\n"))
}

#[test]
fn the_first_is_the_base_and_no_name_is_used_twice() {
    assert_eq!(judged(ON_ZFS, "", false).0.take.unwrap(), "agentguard-base");
    let config = with_snapshots(ON_ZFS, &["base", "20260310-120000"]);
    assert_eq!(judged(&config, "", false).0.take.unwrap(), "agentguard-20260310-120001");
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
    let never_pruned = ["base", "quarantine-20250101-000000", "mine", "20251399-000000"];
    let config = with_snapshots(ON_ZFS, &[&old[..], &never_pruned].concat()) + "[before-upgrade]\n";
    let pruned = ["agentguard-20260303-080000", "agentguard-20260304-090000", "agentguard-20260310-115700"];
    assert_eq!(judged(&config, "keep = 2", false).0.prune, pruned);
}

#[test]
fn a_half_made_one_is_pruned_and_never_counted() {
    let config = with_snapshots(ON_ZFS, &["base", "20260310-110000"]) + "snapstate: prepare\n";
    assert_eq!(judged(&config, "", false).0.prune, ["agentguard-20260310-110000"]);
}

#[test]
fn none_is_taken_straight_after_a_rollback() {
    let config = with_snapshots(&format!("{ON_ZFS}parent: agentguard-base\n"), &["base"]);
    assert_eq!(judged(&config, "", true).0.take, None);
    assert!(judged(&config, "", false).0.take.is_some());
}

#[test]
fn an_obstacle_refuses_unless_it_passes_and_an_earlier_snapshot_exists() {
    let mounted = format!("{ON_ZFS}lock: mounted\n");
    let on_dir = with_snapshots("rootfs: local:101/vm-101-disk-0.raw\n", &["base"]);
    assert_eq!(judged(&mounted, "", false).1, Some(Severity::Refuse));
    assert_eq!(judged(&with_snapshots(&mounted, &["base"]), "", false).1, Some(Severity::Warn));
    assert_eq!(judged(&on_dir, "", false).1, Some(Severity::Refuse));
    assert_eq!(judged(&on_dir, "snapshots = 'best-effort'", false).1, Some(Severity::Warn));
    assert_eq!(judged(&on_dir, "snapshots = 'off'", false), (SnapshotPlan::default(), None));
}
