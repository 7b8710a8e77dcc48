//! Every kind of finding is a row of the `advice` scenarios, or is listed here with the reason why not.

use std::fs;

use crate::model::finding::Id;

const SCENARIOS: [&str; 3] = ["advice-container", "advice-node", "proxmox/advice"];

const WITHOUT_COMMAND: &[(&str, &[Id])] = &[
    (
        "it only informs",
        &[
            Id::Blocked,
            Id::CopyAddress,
            Id::FullCopy,
            Id::SetupNames,
            Id::ProxmoxLayerOff,
            Id::RolledBack,
            Id::RoomMade,
            Id::SnapshotTaken,
            Id::Template,
            Id::Waived,
        ],
    ),
    (
        "a program or a file failed, and the message says how",
        &[
            Id::Dns,
            Id::Error,
            Id::FirewallFile,
            Id::LockoutUnchecked,
            Id::Prune,
            Id::Step,
            Id::Unchecked,
        ],
    ),
    (
        "only the admin knows what the line was meant to say",
        &[
            Id::FirewallLineSkipped,
            Id::FirewallNotLoaded,
            Id::LineIgnored,
            Id::NotSaved,
            Id::NotUtf8,
        ],
    ),
    (
        "it takes an address or a name that only the admin knows",
        &[
            Id::Ceph,
            Id::DoubtfulAddress,
            Id::Hosts,
            Id::LockoutEveryone,
            Id::LockoutUnknown,
            Id::Nfs,
            Id::NoDomains,
            Id::NameUnusable,
            Id::Offline,
            Id::Unresolved,
        ],
    ),
    (
        "the admin must choose what to give up",
        &[Id::FirewallSize, Id::GuestRules, Id::StorageFull],
    ),
    (
        "the work is on other nodes",
        &[
            Id::NoQuorum,
            Id::PeerMissing,
            Id::PeerUnknown,
            Id::PeerVersion,
        ],
    ),
    ("only the admin knows where the package is", &[Id::LxcHook]),
];

const COMMAND_NOT_IN_TABLE: &[(&str, &[Id])] = &[
    (
        "the scenario verify-causes runs it",
        &[
            Id::DhcpOnStatic,
            Id::FakeAddresses,
            Id::ForwardDrop,
            Id::GuestAddress,
            Id::NoRoute,
            Id::OtherGateway,
            Id::ResolverBlocked,
            Id::ResolverSilent,
        ],
    ),
    (
        "the scenario answers runs it",
        &[Id::NotOpen, Id::PortsClosed, Id::Shadowed, Id::StillOpen],
    ),
    ("the scenario local-networks runs it", &[Id::ClusterFile]),
    (
        "the scenario proxmox/cluster-ha runs it",
        &[Id::HaBusy, Id::HaError],
    ),
    (
        "it needs ZFS on two nodes; the scenario proxmox/replication checks its text",
        &[Id::Replication],
    ),
    (
        "the scenario secrets runs it",
        &[Id::NoSecret, Id::SecretsIdle],
    ),
    ("the scenario flush-changes runs it", &[Id::NoInterlock]),
    (
        "the scenario truncated-policy runs it",
        &[Id::PolicyTruncated],
    ),
    ("the scenario clone runs it", &[Id::OldBase]),
    ("the scenario strict runs it", &[Id::ProxyDown]),
    ("the scenario sessions runs it", &[Id::TableFull]),
    ("the scenario resolvers runs it", &[Id::ResolverUnreachable]),
    ("the scenario learn runs it", &[Id::TooManyNames]),
    (
        "the scenario proxmox/open-vswitch runs it",
        &[Id::UnfilteredNic],
    ),
    ("the scenario leases runs it", &[Id::NoLease]),
    (
        "it takes a login and a trial, as in the datacenter scenarios",
        &[Id::NoTrial, Id::Unproven],
    ),
];

fn read(path: &str) -> String {
    fs::read_to_string(format!("{}/../../{path}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn rows() -> Vec<Id> {
    let mut ids = Vec::new();
    for scenario in SCENARIOS {
        for line in read(&format!("tests/scenarios/{scenario}.sh")).lines() {
            let mut words = line.split(' ').skip_while(|word| word.starts_with("only="));
            if words.next() == Some("advice") {
                ids.push(serde_json::from_value(words.next().into()).unwrap());
            }
        }
    }
    ids
}

#[test]
fn every_finding_is_in_the_table_or_has_a_reason() {
    let excused = WITHOUT_COMMAND
        .iter()
        .chain(COMMAND_NOT_IN_TABLE)
        .flat_map(|(_, ids)| *ids);
    let excused: Vec<_> = excused.map(|id| format!("{id:?}")).collect();
    let rows: Vec<_> = rows().iter().map(|id| format!("{id:?}")).collect();
    let source = read("crates/plan/src/model/finding_id.rs");
    let variants = source
        .lines()
        .filter_map(|line| line.strip_prefix("    ")?.strip_suffix(','));
    let variants: Vec<_> = variants
        .filter(|line| !line.starts_with("//"))
        .map(String::from)
        .collect();
    assert!(variants.len() > 80);
    let wrong: Vec<_> = variants
        .iter()
        .filter(|id| rows.contains(id) == excused.contains(id))
        .collect();
    assert!(
        wrong.is_empty(),
        "each must be either a row of a scenario or listed in this file: {wrong:?}"
    );
}
