//! No input makes a parser, or the judge behind it, panic.

use agentguard_pve::container::Config;
use agentguard_pve::storage::Storages;
use agentguard_pve::{cluster, logs};

use crate::judge::isolation;
use crate::model::finding::report;
use crate::model::mark::Mark;
use crate::policy::Policy;
use crate::testing::facts::node;
use crate::testing::samples::{home, plan_in, seeded, vmid};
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

/// A real file with some bytes overwritten, which gets much deeper than noise does.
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

proptest! {
    #![proptest_config(seeded(3000))]

    #[test]
    fn any_file_gives_findings_that_are_safe_to_show(bytes in prop_oneof![9 => damaged(), 1 => any::<Vec<u8>>()]) {
        let text = String::from_utf8_lossy(&bytes);
        let _ = (Mark::find(&bytes), cluster::guests(&bytes), logs::web_users(&text, 0), logs::last_was_rollback(&text, vmid()));
        prop_assert!(Storages::parse(&text).snippet("local:snippets/agentguard").is_some());

        let mut findings = Policy::parse(&bytes).errors(vmid());
        findings.extend(isolation::judge(&node(""), vmid(), &Config::parse(&bytes).next_start(), &[]));
        findings.extend(plan_in(&home(), &text, "").1);
        prop_assert!(!report("", &findings).concat().contains(char::is_control));
    }
}
