//! Records how the fix of each kind of finding is tested. A new kind does not compile until it is
//! listed here.

use std::collections::BTreeSet;
use std::fs;

use serde::de::{self, Deserialize, Deserializer, Visitor};

use super::advice::CASES;
use crate::model::finding::Id;

const ADVICE_SCENARIOS: [&str; 3] = ["advice-container", "advice-node", "proxmox/advice"];

#[derive(Debug, PartialEq)]
enum Coverage {
    /// A row of [`CASES`] applies the fix.
    Applied,
    /// A row of one of the [`ADVICE_SCENARIOS`] runs the fix.
    AdviceScenario,
    /// The named scenario runs the fix.
    Scenario(&'static str),
    /// The fix has a command that no test runs.
    NotRun,
    /// There is no command that can be run unchanged.
    Manual,
}

fn coverage(id: Id) -> Coverage {
    match id {
        Id::Apparmor
        | Id::BindMount
        | Id::Capabilities
        | Id::Device
        | Id::DomainsIdle
        | Id::DoubtfulEntry
        | Id::Feature
        | Id::Hook
        | Id::IdmapRoot
        | Id::IdmapVolume
        | Id::Ipv6
        | Id::NoAddress
        | Id::Policy
        | Id::Seccomp
        | Id::Snapshot
        | Id::UnfilteredNic => Coverage::Applied,
        // The finding is informational.
        Id::Blocked
        | Id::CopyAddress
        | Id::CopyLogin
        | Id::FullCopy
        | Id::SetupNames
        | Id::ProxmoxLayerOff
        | Id::RolledBack
        | Id::RoomMade
        | Id::SnapshotTaken
        | Id::Template
        | Id::Waived => Coverage::Manual,
        // A program or a file failed, and the message says how.
        Id::Dns
        | Id::Error
        | Id::FirewallFile
        | Id::LockoutUnchecked
        | Id::Prune
        | Id::Step
        | Id::Unchecked => Coverage::Manual,
        // Only the admin knows what the line was meant to say.
        Id::FirewallLineSkipped
        | Id::FirewallNotLoaded
        | Id::LineIgnored
        | Id::NotSaved
        | Id::NotUtf8 => Coverage::Manual,
        // The fix needs an address or a name that only the admin knows.
        Id::Ceph
        | Id::DoubtfulAddress
        | Id::Hosts
        | Id::LockoutEveryone
        | Id::LockoutUnknown
        | Id::Nfs
        | Id::NoDomains
        | Id::NameUnusable
        | Id::Offline
        | Id::Unresolved => Coverage::Manual,
        // The admin must choose what to give up.
        Id::FirewallSize | Id::GuestRules | Id::StorageFull => Coverage::Manual,
        // The fix must be applied on other nodes.
        Id::NoQuorum | Id::PeerMissing | Id::PeerUnknown | Id::PeerVersion => Coverage::Manual,
        // Only the admin knows where the package is.
        Id::LxcHook => Coverage::Manual,
        Id::DhcpOnStatic
        | Id::FakeAddresses
        | Id::ForwardDrop
        | Id::GuestAddress
        | Id::NoRoute
        | Id::OtherGateway
        | Id::ResolverBlocked
        | Id::ResolverSilent => Coverage::Scenario("verify-causes"),
        Id::NotOpen | Id::PortsClosed | Id::Shadowed | Id::StillOpen => {
            Coverage::Scenario("answers")
        }
        Id::ClusterFile => Coverage::Scenario("local-networks"),
        Id::HaBusy | Id::HaError => Coverage::Scenario("proxmox/cluster-ha"),
        // The fix needs ZFS on two nodes; the scenario proxmox/replication checks its text.
        Id::Replication => Coverage::NotRun,
        Id::NoSecret | Id::SecretsIdle => Coverage::Scenario("secrets"),
        Id::SecretClash => Coverage::Scenario("secrets-servers"),
        Id::NoInterlock => Coverage::Scenario("flush-changes"),
        Id::PolicyTruncated => Coverage::Scenario("truncated-policy"),
        Id::OldBase => Coverage::Scenario("clone"),
        Id::ProxyDown => Coverage::Scenario("strict"),
        Id::ProxyUntrusted => Coverage::Scenario("guest-trust"),
        Id::TableFull => Coverage::Scenario("sessions"),
        Id::ResolverUnreachable => Coverage::Scenario("resolvers"),
        Id::TooManyNames => Coverage::Scenario("learn"),
        Id::NoLease => Coverage::Scenario("leases"),
        // The fix needs a login and a trial, as in the datacenter scenarios.
        Id::NoTrial | Id::Unproven => Coverage::NotRun,
        Id::Chain
        | Id::Clone
        | Id::DatacenterOff
        | Id::DoorToNode
        | Id::EarlierSection
        | Id::GatewayUnknown
        | Id::GuestFirewallOff
        | Id::HostManaged
        | Id::Hostname
        | Id::IdmapUser
        | Id::Include
        | Id::InheritedPolicy
        | Id::LayerNotLoaded
        | Id::Lockout
        | Id::LockoutPartial
        | Id::Malformed
        | Id::Mark
        | Id::MarkOnly
        | Id::Migration
        | Id::Namespace
        | Id::Nat
        | Id::NewerSnapshots
        | Id::Nic
        | Id::NicFirewallOff
        | Id::NicUnreadable
        | Id::NoSnapshotStorage
        | Id::OrphanedPolicy
        | Id::OtherSnapshots
        | Id::Outdated
        | Id::Privileged
        | Id::Quarantined
        | Id::RawKey
        | Id::RawNetwork
        | Id::RuleWithoutEffect
        | Id::Service
        | Id::ServiceDown
        | Id::Snippet
        | Id::StaleLock
        | Id::Unconfined
        | Id::UnknownOwner
        | Id::NoResolver
        | Id::SnapshotLine
        | Id::Unguarded => Coverage::AdviceScenario,
    }
}

/// A deserializer that only captures the names of an enum's variants.
struct VariantNames<'a>(&'a mut &'static [&'static str]);

impl<'de> Deserializer<'de> for VariantNames<'_> {
    type Error = de::value::Error;

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Self::Error> {
        Err(de::Error::custom("there is no value"))
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Self::Error> {
        *self.0 = variants;
        self.deserialize_any(visitor)
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
        unit_struct newtype_struct seq tuple tuple_struct map struct identifier ignored_any
    }
}

fn id_named(name: &str) -> Id {
    serde_json::from_value(name.into()).unwrap()
}

fn scenario(name: &str) -> String {
    let root = env!("CARGO_MANIFEST_DIR");
    fs::read_to_string(format!("{root}/../../tests/scenarios/{name}.sh")).unwrap()
}

#[test]
fn every_kind_of_finding_has_the_test_that_it_claims() {
    let mut rows = BTreeSet::new();
    for line in ADVICE_SCENARIOS.map(scenario).concat().lines() {
        let mut words = line.split(' ').skip_while(|word| word.starts_with("only="));
        if words.next() == Some("advice") {
            rows.extend(words.next().map(id_named));
        }
    }
    let mut names: &[&str] = &[];
    Id::deserialize(VariantNames(&mut names)).unwrap_err();
    assert!(names.contains(&"waived"));
    for id in names.iter().copied().map(id_named) {
        let is_applied = CASES.iter().any(|case| case.id == id);
        assert_eq!(is_applied, coverage(id) == Coverage::Applied, "{id:?}");
        match coverage(id) {
            Coverage::Applied => {}
            Coverage::AdviceScenario => assert!(rows.contains(&id), "{id:?}"),
            Coverage::Scenario(name) => assert!(!scenario(name).is_empty(), "{id:?}"),
            Coverage::NotRun | Coverage::Manual => assert!(!rows.contains(&id), "{id:?}"),
        }
    }
}
