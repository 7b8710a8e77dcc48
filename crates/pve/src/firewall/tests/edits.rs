//! Tests the output and the errors of the two `cluster.fw` edits.

use crate::firewall::Backend::Iptables;
use crate::firewall::edit::{add_management, enable_value, set_enable};
use crate::firewall::testing::{NEIGHBOUR, REMOTE, firewall, net};

fn describe(result: anyhow::Result<Option<Vec<u8>>>) -> String {
    match result {
        Ok(Some(bytes)) => String::from_utf8(bytes).unwrap(),
        Ok(None) => "unchanged".into(),
        Err(error) => format!("error: {error}"),
    }
}

fn allow(text: &str, address: &str) -> String {
    describe(add_management(
        text.as_bytes(),
        net(address),
        firewall(Iptables, text).local_network(),
    ))
}

#[test]
fn a_new_set_includes_the_local_network() {
    assert_eq!(
        allow("", REMOTE),
        "[IPSET management]\n\n192.168.10.0/24\n192.168.20.30\n"
    );
    assert_eq!(
        allow("[RULES]\n# end", "192.168.7.7/16"),
        "[RULES]\n# end\n\n[IPSET management]\n\n192.168.0.0/16\n"
    );
    assert!(
        allow("[ALIASES]\nlocal_network 10.0.0.5/24\n", "2001:DB8:0::1")
            .ends_with("\n10.0.0.5/24\n2001:db8::1\n")
    );
    assert_eq!(allow("", NEIGHBOUR), "unchanged");
}

#[test]
fn an_existing_set_grows_in_place_without_overlaps() {
    let text = "[IPSET management] # us\n192.168.10.0/24\n192.168.20.0/26 # desks\n\n[RULES]\n";
    let grown = text.replace("desks\n", "desks\n192.168.20.64/26\n192.168.20.128/25\n");
    assert_eq!(allow(text, "192.168.20.0/24"), grown);
    assert_eq!(allow(text, REMOTE), "unchanged");
}

#[test]
fn an_edit_that_would_not_work_is_refused() {
    let full = "#".repeat(1 << 20);
    let table = [
        ("[OPTIONS]\r\nenable: 1\r\n", REMOTE, "DOS line endings"),
        ("\u{feff}[OPTIONS]\n", REMOTE, "byte order mark"),
        ("[IPSET management]\n!192.168.20.0/24\n", REMOTE, "line 2"),
        (
            "[ipset Management]\n",
            REMOTE,
            "headed exactly [IPSET management]",
        ),
        ("", "0.0.0.0/0", "cannot hold"),
        (&full, REMOTE, "1 MiB"),
    ];
    for (text, address, words) in table {
        let result = allow(text, address);
        assert!(
            result.starts_with("error: ") && result.contains(words),
            "{result}"
        );
    }
}

#[test]
fn enable_is_set_and_removed_in_place() {
    let table = [
        ("", Some(1), "[OPTIONS]\n\nenable: 1\n"),
        (
            "policy_in: ACCEPT\n",
            Some(1),
            "policy_in: ACCEPT\n\n[OPTIONS]\n\nenable: 1\n",
        ),
        ("[options]", Some(0), "[options]\nenable: 0\n"),
        (
            "[OPTIONS]\n# x\nENABLE:0\nenable: true\n[RULES]\nenable: 0\n",
            Some(1),
            "[OPTIONS]\n# x\nenable: 1\n[RULES]\nenable: 0\n",
        ),
        (
            "[OPTIONS]\nenable: 1\nebtables: 0\n",
            None,
            "[OPTIONS]\nebtables: 0\n",
        ),
        ("[OPTIONS]\nenable: 1\n", Some(1), "unchanged"),
        ("[RULES]\n", None, "unchanged"),
    ];
    for (text, value, expected) in table {
        assert_eq!(describe(set_enable(text.as_bytes(), value)), expected);
    }
    assert!(set_enable(b"[OPTIONS]\r\n", Some(1)).is_err());
    assert_eq!(
        enable_value(b"[OPTIONS]\nenable: 1800000000\n"),
        Some(1_800_000_000)
    );
}
