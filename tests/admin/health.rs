use agentguard::judge::health;
use agentguard::model::facts::{Address, Surroundings};
use agentguard::pve::container::Config;
use agentguard::pve::storage::Storages;

use crate::vmid;

#[test]
fn the_nodes_name_must_lead_to_its_own_address() {
    let own = Address { interface: "vmbr0".into(), network: "192.168.1.5/24".parse().unwrap() };
    let around = Surroundings { addresses: vec![own], ..Surroundings::default() };
    let is_stale = |resolved: &[&str]| {
        let resolved = Vec::from_iter(resolved.iter().map(|address| address.parse().unwrap()));
        health::hosts_file("pve", &resolved, &around).is_some()
    };
    assert!(!is_stale(&["192.168.1.5"]) && !is_stale(&["127.0.1.1", "192.168.1.5"]));
    assert!(is_stale(&[]) && is_stale(&["127.0.1.1"]) && is_stale(&["192.168.0.5", "192.168.1.5"]));
}

#[test]
fn a_storage_is_nearly_full_below_a_tenth_unless_its_size_is_unknown() {
    assert!(health::space("tank", 9.0, 100.0).unwrap().message.contains("9% free"));
    assert_eq!(health::space("tank", 10.0, 100.0), None);
    assert_eq!(health::space("tank", 0.0, 0.0), None);
}

#[test]
fn our_snapshots_block_migration_from_lvm_thin_only() {
    let storages = Storages::parse("lvmthin: thin\nzfspool: tank\n");
    let message = |rest: &str, under_ha| {
        let config = Config::parse(format!("rootfs: tank:subvol-101-disk-0\n{rest}").as_bytes());
        health::migration(vmid(), &config, &storages, under_ha).map(|finding| finding.message)
    };
    let thin = "mp0: thin:vm-101-disk-1,mp=/data\n";
    assert!(message(&format!("{thin}[agentguard-base]\n"), false).unwrap().contains("migrating"));
    assert!(message(&format!("{thin}[agentguard-base]\n"), true).unwrap().contains("HA"));
    assert_eq!(message(&format!("{thin}[mine]\n"), true), None);
    assert_eq!(message("[agentguard-base]\n", true), None);
}

#[test]
fn a_lock_is_stale_without_a_task_unless_it_is_a_mount() {
    let is_stale = |config: &str, has_task| {
        health::stale_lock(vmid(), &Config::parse(config.as_bytes()), has_task).is_some()
    };
    assert!(is_stale("lock: backup\n", false));
    assert!(!is_stale("lock: backup\n", true) && !is_stale("lock: mounted\n", false) && !is_stale("", false));
}

#[test]
fn a_peer_needs_this_very_version() {
    let id = |version| health::peer("pve2", version).map(|finding| finding.id);
    assert_eq!(id(Ok(Some(env!("CARGO_PKG_VERSION").into()))), None);
    assert_eq!(id(Ok(Some("0.0.1".into()))).unwrap(), "peer-version");
    assert_eq!(id(Ok(None)).unwrap(), "peer-missing");
    assert_eq!(id(Err("it is offline".into())).unwrap(), "peer-unknown");
}
