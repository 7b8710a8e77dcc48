use crate::model::text::join;
use crate::policy::{Policy, SnapshotMode};
use crate::testing::samples::vmid;

const EXAMPLE: &str = include_str!("../../../../../packaging/agentguard.toml");

#[test]
fn the_shipped_example_means_what_it_says() {
    let policy = Policy::parse(EXAMPLE.as_bytes());
    assert!(
        policy
            .containers()
            .all(|vmid| policy.errors(vmid).is_empty())
    );
    let effective = policy.effective(vmid());
    let other = policy.defaults();
    assert_eq!(join(&policy.admins), "192.168.20.0/24");
    assert_eq!(
        (effective.egress.to_string(), effective.all_domains().len()),
        ("allowlist".into(), 9)
    );
    assert_eq!(
        join(&effective.allow),
        "192.168.1.20:11434, 192.168.1.30:8000-8010/tcp"
    );
    assert_eq!(
        join(&effective.inbound),
        "22, 3000 from 192.168.1.0/24, 60000-60010/udp"
    );
    assert_eq!(
        (
            join(&other.inbound),
            join(&other.allow),
            join(&effective.deny)
        ),
        ("22".into(), "".into(), "203.0.113.7".into())
    );
    assert_eq!(
        (
            effective.snapshots,
            effective.keep,
            effective.chain.as_deref()
        ),
        (SnapshotMode::Required, 5, Some("local:snippets/mine.sh"))
    );
}

#[test]
fn a_bom_and_crlf_change_nothing() {
    let windows = format!("\u{feff}{}", EXAMPLE.replace('\n', "\r\n"));
    assert_eq!(
        Policy::parse(windows.as_bytes()),
        Policy::parse(EXAMPLE.as_bytes())
    );
}

#[test]
fn lists_add_and_other_keys_replace() {
    let text = "[defaults]\nallow = ['10.0.0.1']\ninbound = [80]\nkeep = 2\n[container.101]\nallow = ['10.0.0.2']\ninbound = []\nkeep = 9";
    let effective = Policy::parse(text.as_bytes()).effective(vmid());
    assert_eq!(
        (
            join(&effective.allow),
            effective.inbound.len(),
            effective.keep
        ),
        ("10.0.0.1, 10.0.0.2".into(), 0, 9)
    );
}

#[test]
fn an_error_in_one_section_refuses_only_that_container() {
    let policy = Policy::parse(b"[container.101]\n\nalow = []\n[container.102]\nkeep = 3\n");
    let errors = policy.errors(vmid());
    assert_eq!(
        (errors.len(), errors[0].line, errors[0].key.as_deref()),
        (1, Some(3), Some("alow"))
    );
    assert_eq!(policy.errors("102".parse().unwrap()), []);
}

#[test]
fn every_error_is_reported_with_its_line() {
    let too_many = format!("[defaults]\nallow = {:?}", vec!["10.0.0.1"; 513]);
    for (text, line, expected) in [
        (&b"\nadmins = ['10.0.0.1/8']"[..], 2, "host bits"),
        (b"lockout = true", 1, "not one of refuse, warn"),
        (b"lockout = 1.5", 1, "found float"),
        (
            b"[defaults]\nallow = ['example.org']",
            2,
            "belongs in `domains`",
        ),
        (b"allow = []", 1, "belongs in [defaults]"),
        (b"[defaults]\nadmins = []", 2, "belongs at the top"),
        (
            b"[container.101]\nid = '100-000000000001'",
            2,
            "id of CT 100",
        ),
        (b"[default]\n", 1, "unknown here"),
        (b"[container.1O1]\n", 1, "a VMID is"),
        (b"[defaults]\nallow = '10.0.0.1'", 2, "expected a list"),
        (b"[defaults]\ninbound = [\n22,\n70000]", 4, "not a port"),
        (b"[defaults]\nkeep = 0", 2, "1 to 1000"),
        (b"[defaults]\nwaive = ['dev0']", 2, "whole config line"),
        (
            b"[defaults]\nchain = 'local:snippets/agentguard'",
            2,
            "itself",
        ),
        (
            b"[defaults]\nchain = 'local:snippets/../x'",
            2,
            "not a hookscript",
        ),
        (b"[defaults]\nallow = [\"10.0.0.1\n", 2, "not valid TOML"),
        (b"\n\n# caf\xe9", 3, "not UTF-8"),
        (too_many.as_bytes(), 2, "512 entries"),
    ] {
        let errors = Policy::parse(text).errors(vmid());
        assert!(
            matches!(&errors[..], [one] if one.line == Some(line) && one.message.contains(expected)),
            "{expected}: {errors:?}"
        );
    }
}
