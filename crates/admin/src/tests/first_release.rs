//! Checks that data stored by version 0.1.0 loads without loss. The files are in
//! `tests/fixtures/0.1.0`.

use std::fs;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use agentguard_guard::node::filter::records::Record;
use agentguard_plan::judge::assess::Assessment;
use agentguard_plan::judge::facts::Container;
use agentguard_plan::judge::snapshots::SnapshotRole;
use agentguard_plan::model::container_id::ContainerId;
use agentguard_plan::model::denial_counts::DenialCounts;
use agentguard_plan::model::event::Event;
use agentguard_plan::model::finding::Id;
use agentguard_plan::model::learned::{LearnedAddress, LearnedNicState};
use agentguard_plan::model::mark::Mark;
use agentguard_plan::render::firewall::without_guard;
use agentguard_plan::testing::facts::{container, node};

use crate::datacenter::trial_record::Trial;

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/0.1.0");

fn read(path: &str) -> String {
    fs::read_to_string(format!("{FOLDER}/{path}")).unwrap()
}

/// Returns whether `new` contains all of `old`. `new` may have additional fields.
fn contains(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (Value::Object(new), Value::Object(old)) => old
            .iter()
            .all(|(key, old)| new.get(key).is_some_and(|new| contains(new, old))),
        (Value::Array(new), Value::Array(old)) => {
            new.len() == old.len() && new.iter().zip(old).all(|(new, old)| contains(new, old))
        }
        _ => new == old,
    }
}

/// Deserializes and reserializes each line of each file with one of these extensions. Returns the
/// number of lines.
fn round_trip<T: Serialize + DeserializeOwned>(folder: &str, extensions: &[&str]) -> usize {
    let mut count = 0;
    for file in fs::read_dir(format!("{FOLDER}/{folder}")).unwrap() {
        let path = file.unwrap().path();
        if !extensions
            .iter()
            .any(|extension| path.extension().is_some_and(|actual| actual == *extension))
        {
            continue;
        }
        for line in fs::read_to_string(&path).unwrap().lines() {
            let again = serde_json::to_value(serde_json::from_str::<T>(line).unwrap()).unwrap();
            assert!(
                contains(&again, &serde_json::from_str(line).unwrap()),
                "{line} became {again}"
            );
            count += 1;
        }
    }
    count
}

#[test]
fn records_logs_and_the_trial_lose_no_field() {
    assert_eq!(round_trip::<Record>("run", &["json"]), 4);
    assert_eq!(round_trip::<Vec<LearnedNicState>>("run", &["lessons"]), 4);
    assert_eq!(round_trip::<LearnedAddress>("run", &["admissions"]), 2);
    assert_eq!(round_trip::<DenialCounts>("run", &["tally"]), 1);
    assert_eq!(round_trip::<Trial>("lib", &["json"]), 1);
    assert!(round_trip::<Event>("log", &["events", "blocked", "learned"]) > 20);
}

fn stored(vmid: &str) -> Container {
    let firewall = read(&format!("pve/{vmid}.fw")).into_bytes();
    let mark = Mark::find(&firewall).unwrap().unwrap();
    Container {
        vmid: mark.vmid,
        is_quarantined: mark.quarantined,
        leases: Vec::new(),
        spare_id: ContainerId::new(mark.vmid, 7),
        mark: Ok(Some(mark)),
        firewall: Some(firewall),
        ..container(&read(&format!("pve/{vmid}.conf")), "")
    }
}

#[test]
fn the_policy_and_the_marks_give_each_container_what_it_had() {
    let node = node(&read("pve/agentguard.toml"));
    for vmid in ["101", "102", "103", "104"] {
        let container = stored(vmid);
        let assessment = Assessment::of_network(&node, &container, &container.config.current);
        let old: Record = serde_json::from_str(&read(&format!("run/{vmid}.json"))).unwrap();
        let new = &assessment.network;
        assert!(
            !assessment.is_untrusted() && assessment.identity.predates_ids,
            "{vmid}"
        );
        assert_eq!(
            (&new.allow, &new.inbound),
            (&old.plan.allow, &old.plan.inbound),
            "{vmid}"
        );
        assert_eq!(
            (new.egress, new.quarantined),
            (old.plan.egress, old.plan.quarantined),
            "{vmid}"
        );
        assert!(
            old.plan
                .domains
                .iter()
                .all(|domain| new.domains.contains(domain)),
            "{vmid}"
        );
        assert_eq!(assessment.identity.policy.chain, old.chain);
        assert!(
            container
                .config
                .snapshots
                .keys()
                .all(|name| SnapshotRole::of(name) != SnapshotRole::Other),
            "{vmid}"
        );
    }
}

#[test]
fn the_original_firewall_file_is_restored() {
    let original = b"[OPTIONS]\nenable: 0\n\n[RULES]\nOUT DROP -dest 203.0.113.10 # tracker\n";
    assert_eq!(
        without_guard(read("pve/101.fw").as_bytes()).unwrap(),
        original
    );
    assert_eq!(without_guard(read("pve/102.fw").as_bytes()), None);
}

#[test]
fn finding_ids_are_unchanged() {
    let ids = read("finding-ids");
    assert!(ids.lines().count() > 80);
    for id in ids.lines() {
        assert!(serde_json::from_value::<Id>(id.into()).is_ok(), "{id}");
    }
}
