//! The checks that `doctor` runs in addition to those of a start.

use std::collections::BTreeSet;
use std::net::IpAddr;

use time::OffsetDateTime;

use agentguard_pve::container::{Config, ConfigEntry, ConfigSection};
use agentguard_pve::disk::{Disk, disks};
use agentguard_pve::firewall::Backend;
use agentguard_pve::id::Vmid;
use agentguard_pve::property::Nic;
use agentguard_pve::storage::Storages;

use super::fixes;
use super::free_space::SpaceShortage;
use super::network::is_routed;
use super::snapshots::{SnapshotRole, reclaimable, skipped_finding};
use crate::command;
use crate::model::facts::{NodeNetwork, POLICY_FILE, config_file};
use crate::model::finding::{Finding, Id};
use crate::model::fix::Fix;
use crate::model::text::join;
use crate::policy::{Policy, SnapshotMode};

const NEARLY_FULL: f64 = 0.1;

/// Warns if the node's hostname does not resolve to one of its addresses. Proxmox derives the local
/// network, which its firewall allows by default, from that address.
pub fn hosts_file(name: &str, resolved: &[IpAddr], environment: &NodeNetwork) -> Option<Finding> {
    if resolved
        .iter()
        .find(|address| !address.is_loopback())
        .is_some_and(|address| environment.is_node_address(*address))
    {
        return None;
    }
    let found = if resolved.is_empty() {
        "nothing".into()
    } else {
        join(resolved.iter().collect::<BTreeSet<_>>())
    };
    let finding = Finding::warn(
        Id::Hosts,
        format!("the name {name} resolves to {found}, which is not this node's address"),
    );
    let because = "with the datacenter firewall on, Proxmox would then not allow access from the local network";
    Some(
        finding
            .at("/etc/hosts", None)
            .because(because)
            .fix(format!("map {name} to this node's address in that file")),
    )
}

/// Warns if a storage has less than 10% free space.
pub fn low_space(storage: &str, free: f64, total: f64) -> Option<Finding> {
    (total > 0.0 && free / total < NEARLY_FULL).then(|| {
        let message = format!(
            "the storage `{storage}` has {:.0}% free; below 10% no snapshot is taken",
            (100.0 * free / total).floor()
        );
        Finding::warn(Id::StorageFull, message).fix(Fix::run(
            "free up space; to keep fewer start snapshots",
            command!["agentguard", "set", "defaults", "--keep", 2],
        ))
    })
}

/// Predicts how the next start will handle this shortage of free space. If there are snapshots to
/// delete, only deleting them shows whether that frees enough.
pub fn free_space_forecast(
    vmid: Vmid,
    config: &Config,
    mode: SnapshotMode,
    shortage: &SpaceShortage,
    now: OffsetDateTime,
) -> Finding {
    if shortage.deleting_helps() && !reclaimable(config, &[], now).is_empty() {
        let message = "the next start deletes the oldest snapshots to free up space, and takes none if that is not enough";
        return Finding::note(Id::StorageFull, message).because(shortage.reason());
    }
    skipped_finding(
        vmid,
        config,
        mode,
        &shortage.reason(),
        shortage.fix(vmid),
        true,
    )
}

/// Warns if agentguard's snapshots on LVM-thin prevent a migration. `under_ha` is whether the HA
/// manager may move the container.
pub fn migration(
    vmid: Vmid,
    config: &Config,
    node: &str,
    storages: &Storages,
    under_ha: bool,
) -> Option<Finding> {
    let is_thin = |disk: &Disk| {
        storages
            .get(disk.storage)
            .is_some_and(|storage| storage.kind == "lvmthin")
    };
    let thin: Vec<_> = disks(&config.current).filter(is_thin).collect();
    let storage = thin.first()?.storage;
    if config
        .snapshots
        .keys()
        .all(|name| SnapshotRole::of(name) == SnapshotRole::Other)
    {
        return None;
    }
    // Proxmox neither migrates nor moves a volume while any snapshot refers to it.
    let mut clear = vec![command!["agentguard", "snapshots", vmid, "--clear"]];
    let mut fix = Fix::default();
    let others: Vec<_> = config
        .snapshots
        .keys()
        .filter(|name| !SnapshotRole::of(name).is_deletable())
        .collect();
    if !others.is_empty() {
        fix = fix.and(format!(
            "each of these commands also deletes {}, so first save what you need",
            join(&others)
        ));
    }
    clear.extend(
        others
            .iter()
            .map(|name| command!["pct", "delsnapshot", vmid, name]),
    );
    let target = storages
        .usable(node, "rootdir")
        .find(|other| matches!(&*other.kind, "zfspool" | "rbd"));
    let permanent = match target {
        Some(target) => {
            let moves = thin
                .iter()
                .map(|disk| fixes::move_volume(vmid, disk.key, &target.id));
            Fix::run_all(
                "as a permanent fix, with the container stopped",
                clear.iter().cloned().chain(moves),
            )
        }
        None => Fix::advice(
            "as a permanent fix, add ZFS or Ceph RBD storage, and run `agentguard doctor` again",
        ),
    };
    let off = fixes::set(vmid, ["--snapshots", "off"]);
    let fix = fix
        .and(Fix::run_all("before a migration", clear.clone()))
        .and(permanent)
        .and(Fix::run_all(
            "or take no snapshots",
            [off].into_iter().chain(clear),
        ));
    let what = if under_ha {
        "HA from moving the container"
    } else {
        "the container from migrating"
    };
    let message = format!("the snapshots on the LVM-thin storage `{storage}` keep {what}");
    Some(Finding::warn(Id::Migration, message).fix(fix))
}

/// Warns if the container's config is locked although no task is running for it.
pub fn stale_lock(vmid: Vmid, config: &Config, has_task: bool) -> Option<Finding> {
    let lock = config
        .current
        .keys
        .get("lock")
        .filter(|lock| !has_task && lock.value != "mounted")?;
    let finding = Finding::warn(
        Id::StaleLock,
        format!(
            "the container is locked ({}), but no task is running for it",
            lock.value
        ),
    );
    Some(
        finding
            .at(config_file(vmid), Some(lock.line))
            .fix(command!["pct", "unlock", vmid]),
    )
}

/// Builds the warning for a datacenter firewall that is enabled but has no rules loaded.
pub fn layer_not_loaded(backend: Backend) -> Finding {
    let daemons: &[&str] = match backend {
        Backend::Iptables => &["pve-firewall"],
        Backend::Nftables => &["pve-firewall", "proxmox-firewall"],
    };
    Finding::warn(
        Id::LayerNotLoaded,
        "the datacenter firewall is on, but its rules are not loaded, so there is no second layer",
    )
    .because("the firewall daemon is stopped, cannot load the rules, or has not run its next update yet (every 10 s)")
    .fix(command!["systemctl", "restart"].args(daemons))
}

/// Returns the NICs whose router is this node, each with whether it has `firewall=1`.
pub fn routed_nics<'a>(
    section: &'a ConfigSection,
    environment: &NodeNetwork,
) -> Vec<(&'a ConfigEntry, bool)> {
    let nics = section
        .numbered("net")
        .filter_map(|entry| Some((entry, Nic::parse(entry).ok()?)));
    let routed = nics.filter(|(_, nic)| is_routed(&nic.bridge, nic.gateway, environment));
    routed.map(|(entry, nic)| (entry, nic.firewall)).collect()
}

/// Builds the finding for a NIC with `firewall=1` behind NAT that has no conntrack zone. Such a NIC
/// works only as long as bridged traffic is not tracked.
pub fn broken_nat(vmid: Vmid, nic: &ConfigEntry, tracks_bridges: bool) -> Finding {
    let key = &nic.key;
    let finding = if tracks_bridges {
        Finding::warn(
            Id::Nat,
            format!("{key} has firewall=1 behind the node's NAT, so it cannot reach the internet"),
        )
    } else {
        let message = format!(
            "{key} has firewall=1 behind the node's NAT, which the datacenter firewall would break"
        );
        Finding::note(Id::Nat, message)
    };
    let because = "NAT skips a packet that has crossed a firewall bridge, unless the bridge has its own conntrack zone";
    finding
        .key(key)
        .at(config_file(vmid), Some(nic.line))
        .because(because)
}

/// Builds the finding for a policy section whose container does not exist.
pub fn orphaned_policy(vmid: Vmid, policy: &Policy) -> Finding {
    let message = format!("[container.{vmid}] is for a container that does not exist");
    let finding = match policy.section_id(vmid) {
        Some(_) => Finding::note(
            Id::OrphanedPolicy,
            message + "; only a restore of that container would get it",
        ),
        None => Finding::warn(
            Id::OrphanedPolicy,
            message + "; the next container with that VMID would get it",
        ),
    };
    finding
        .at(POLICY_FILE, None)
        .fix(fixes::set(vmid, ["--reset"]))
}

pub const NO_QUORUM: &str = "/etc/pve is read-only, as it is while the cluster has no quorum";
pub const QUORUM_FIX: &str = "see `pvecm status`, and try again once the cluster is quorate";

pub fn no_quorum() -> Finding {
    Finding::refuse(Id::NoQuorum, NO_QUORUM).fix(QUORUM_FIX)
}

pub fn missing_hook_file(path: &str) -> Finding {
    Finding::refuse(
        Id::LxcHook,
        format!("{path} is missing, so a reboot from inside would go unchecked"),
    )
    .fix("install the agentguard package again")
}

/// Checks that another node has the same agentguard version. `version` is the version installed
/// there, or the reason why it is unknown.
pub fn peer(name: &str, version: Result<Option<String>, String>) -> Option<Finding> {
    let local_version = env!("CARGO_PKG_VERSION");
    let install = format!("install agentguard {local_version} there");
    Some(match version {
        Ok(Some(version)) if version == local_version => return None,
        Ok(Some(version)) => Finding::warn(
            Id::PeerVersion,
            format!("node {name} has agentguard {version}, and this one {local_version}"),
        )
        .fix("install the same version on every node"),
        Ok(None) => Finding::warn(
            Id::PeerMissing,
            format!("node {name} lacks agentguard, so a guarded container cannot start there"),
        )
        .fix(install),
        Err(reason) => Finding::warn(
            Id::PeerUnknown,
            format!("cannot tell whether node {name} has agentguard"),
        )
        .because(reason)
        .fix("run `agentguard doctor` there"),
    })
}

#[cfg(test)]
mod tests {
    use agentguard_pve::container::Config;
    use agentguard_pve::storage::Storages;

    use crate::judge::health;
    use crate::model::facts::{NodeAddress, NodeNetwork};
    use crate::model::finding::Id;
    use crate::testing::samples::vmid;

    #[test]
    fn the_nodes_name_must_resolve_to_its_own_address() {
        let own = NodeAddress {
            interface: "vmbr0".into(),
            network: "192.168.1.5/24".parse().unwrap(),
        };
        let environment = NodeNetwork {
            addresses: vec![own],
            ..NodeNetwork::default()
        };
        let is_stale = |resolved: &[&str]| {
            let resolved = resolved
                .iter()
                .map(|address| address.parse().unwrap())
                .collect::<Vec<_>>();
            health::hosts_file("pve", &resolved, &environment).is_some()
        };
        assert!(!is_stale(&["192.168.1.5"]) && !is_stale(&["127.0.1.1", "192.168.1.5"]));
        assert!(
            is_stale(&[]) && is_stale(&["127.0.1.1"]) && is_stale(&["192.168.0.5", "192.168.1.5"])
        );
    }

    #[test]
    fn a_storage_is_nearly_full_below_a_tenth_unless_its_size_is_unknown() {
        assert!(
            health::low_space("tank", 9.0, 100.0)
                .unwrap()
                .message
                .contains("9% free")
        );
        assert_eq!(health::low_space("tank", 10.0, 100.0), None);
        assert_eq!(health::low_space("tank", 0.0, 0.0), None);
    }

    #[test]
    fn our_snapshots_block_migration_from_lvm_thin_only() {
        let storages = Storages::parse("lvmthin: thin\nzfspool: tank\n");
        let message = |rest: &str, under_ha| {
            let config =
                Config::parse(format!("rootfs: tank:subvol-101-disk-0\n{rest}").as_bytes());
            health::migration(vmid(), &config, "pve1", &storages, under_ha)
                .map(|finding| finding.message)
        };
        let thin = "mp0: thin:vm-101-disk-1,mp=/data\n";
        assert!(
            message(&format!("{thin}[agentguard-base]\n"), false)
                .unwrap()
                .contains("migrating")
        );
        assert!(
            message(&format!("{thin}[agentguard-base]\n"), true)
                .unwrap()
                .contains("HA")
        );
        assert_eq!(message(&format!("{thin}[mine]\n"), true), None);
        assert_eq!(message("[agentguard-base]\n", true), None);
    }

    #[test]
    fn every_snapshot_goes_before_a_volume_is_moved_off_lvm_thin() {
        let storages = Storages::parse("lvmthin: thin\nzfspool: tank\n\tcontent rootdir\n");
        let config = Config::parse(b"rootfs: thin:vm-101-disk-0\n[agentguard-base]\n[mine]\n");
        let fix = health::migration(vmid(), &config, "pve1", &storages, false)
            .unwrap()
            .fix
            .unwrap()
            .to_string();
        let command = "agentguard snapshots 101 --clear && pct delsnapshot 101 mine && \
                       pct move-volume 101 rootfs tank --delete 1";
        assert!(
            fix.starts_with("each of these commands also deletes mine") && fix.contains(command),
            "{fix}"
        );
    }

    #[test]
    fn a_lock_is_stale_without_a_task_unless_it_is_a_mount() {
        let is_stale = |config: &str, has_task| {
            health::stale_lock(vmid(), &Config::parse(config.as_bytes()), has_task).is_some()
        };
        assert!(is_stale("lock: backup\n", false));
        assert!(
            !is_stale("lock: backup\n", true)
                && !is_stale("lock: mounted\n", false)
                && !is_stale("", false)
        );
    }

    #[test]
    fn a_peer_needs_the_same_version() {
        let id = |version| health::peer("pve2", version).map(|finding| finding.id);
        assert_eq!(id(Ok(Some(env!("CARGO_PKG_VERSION").into()))), None);
        assert_eq!(id(Ok(Some("0.0.1".into()))).unwrap(), Id::PeerVersion);
        assert_eq!(id(Ok(None)).unwrap(), Id::PeerMissing);
        assert_eq!(id(Err("it is offline".into())).unwrap(), Id::PeerUnknown);
    }
}
