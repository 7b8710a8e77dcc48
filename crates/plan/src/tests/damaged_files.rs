//! Checks that a damaged file is either refused or parsed correctly, and never loosens a
//! container's confinement.

use agentguard_pve::container::Config;
use agentguard_pve::storage::Storages;
use agentguard_pve::{cluster, logs};

use crate::judge::assess::Assessment;
use crate::judge::facts::{Container, Node};
use crate::model::facts::{POLICY_FILE, config_file};
use crate::model::finding::{Finding, Verdict, report};
use crate::model::mark::Mark;
use crate::model::plan::Egress;
use crate::policy::Policy;
use crate::testing::facts::{GUARDED, OWN_MARK, container, node};
use crate::testing::samples::{seeded, vmid};
use proptest::prelude::*;
use proptest::sample::{Index, select};

const SAMPLES: &[&str] = &[
    include_str!("../../../../tests/fixtures/containers/volume-mount-two-nics.conf"),
    include_str!("../../../../tests/fixtures/containers/idmap-host-root.conf"),
    include_str!("../../../../tests/fixtures/containers/pending-harmless.conf"),
    include_str!("../../../../packaging/agentguard.toml"),
    "OUT DROP # [agentguard] v1 vmid=101 egress=internet added=file\n",
    "dir: local\n\tpath /var/lib/vz\n\tcontent-dirs snippets=a\nnfs: nas\n\tserver [::1]:2049\n",
    "::ffff:10.0.0.1 - root@pam [01/01/2026:01:00:00 +0100] \"GET /\"\nUPID:a:1:2:3:vzrollback:101:root@pam: 1 OK\n",
];

/// Generates a real file with some bytes overwritten, which exercises more of the parser than
/// random bytes do.
fn damaged() -> impl Strategy<Value = Vec<u8>> {
    let byte = prop_oneof![any::<u8>(), select(b"\n\r :=,[]#%/-0\"\x1b".to_vec())];
    (
        select(SAMPLES),
        prop::collection::vec((any::<Index>(), byte), 0..12),
    )
        .prop_map(|(sample, damage)| {
            let mut bytes = sample.as_bytes().to_vec();
            damage
                .into_iter()
                .for_each(|(at, byte)| *at.get_mut(&mut bytes) = byte);
            bytes
        })
}

/// A policy in which every setting is stricter than its default.
const STRICT: &str = "[defaults]\ninbound = []\ndeny = ['203.0.113.7']\n\
    [profile.offline]\negress = 'none'\n\
    [container.101]\nid = '101-000000000001'\nprofile = 'offline'\ndns = ['1.1.1.1']\n";

fn assess(config: &[u8], policy: &[u8]) -> Assessment {
    let node = Node {
        policy: Policy::parse(policy),
        ..node("")
    };
    let container = Container {
        config: Config::parse(config),
        ..container("", OWN_MARK)
    };
    Assessment::of_isolation(&node, &container, &container.config.next_start())
}

fn assert_well_formed(findings: &[Finding], file: &str, bytes: &[u8]) {
    let lines = 1..=bytes.split(|&byte| byte == b'\n').count();
    for finding in findings
        .iter()
        .filter(|finding| finding.file.as_deref() == Some(file))
    {
        assert!(
            finding.line.is_none_or(|line| lines.contains(&line)),
            "{finding:?}"
        );
        assert!(!finding.refuses() || finding.fix.is_some(), "{finding:?}");
    }
    assert!(!report("", findings).concat().contains(char::is_control));
}

#[test]
fn one_damaged_byte_never_loosens_a_policy_without_a_refusal() {
    let intact = assess(GUARDED.as_bytes(), STRICT.as_bytes());
    assert_eq!(Verdict::of(&intact.findings), Verdict::Start);
    for at in 0..STRICT.len() {
        // `#` is left out, because commenting out a line is a valid edit.
        for byte in *b"\0\x1b\xff\n\r X.,=[]'" {
            let mut policy = STRICT.as_bytes().to_vec();
            policy[at] = byte;
            let damaged = assess(GUARDED.as_bytes(), &policy);
            assert!(
                damaged.is_untrusted()
                    || !damaged
                        .identity
                        .policy
                        .is_looser_than(&intact.identity.policy),
                "{}",
                policy.escape_ascii()
            );
        }
    }
}

fn any_file() -> impl Strategy<Value = Vec<u8>> {
    prop_oneof![9 => damaged(), 1 => any::<Vec<u8>>()]
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn a_policy_that_cannot_be_parsed_is_refused(bytes in any_file()) {
        let assessment = assess(GUARDED.as_bytes(), &bytes);
        assert_well_formed(&assessment.findings, POLICY_FILE, &bytes);
        let is_toml = str::from_utf8(&bytes).is_ok_and(|text| toml_edit::Document::parse(text).is_ok());
        prop_assert!(is_toml || assessment.is_untrusted());
    }

    #[test]
    fn a_config_that_may_start_is_unprivileged_and_filtered(bytes in any_file()) {
        let assessment = assess(&bytes, STRICT.as_bytes());
        assert_well_formed(&assessment.findings, &config_file(vmid()), &bytes);
        prop_assert_eq!(assessment.network.egress, Egress::None);
        if Verdict::of(&assessment.findings) == Verdict::Start {
            let section = Config::parse(&bytes).next_start();
            prop_assert!(section.flag("unprivileged"));
            prop_assert_eq!(assessment.network.nics.len(), section.numbered("net").count());
        }
    }

    #[test]
    fn other_parsers_report_only_what_the_file_contains(bytes in any_file()) {
        let text = String::from_utf8_lossy(&bytes);
        prop_assert!(Mark::find(&bytes) == Ok(None) || text.contains("agentguard"));
        prop_assert!(cluster::guests(&bytes).iter().all(|guests| guests.is_empty()));
        prop_assert!(logs::web_users(&text, 0).len() <= text.lines().count());
        prop_assert!(logs::last_was_rollback(&text, vmid()).is_none_or(|task| text.contains(&task)));
        prop_assert!(Storages::parse(&text).snippet("local:snippets/agentguard").is_some());
    }
}
