//! Lints for entries that are well formed but almost certainly unintended. In the policy file they
//! cause a warning, never a refusal.

use std::net::Ipv4Addr;

use super::section_path::SectionPath;
use crate::model::entries::AllowEntry;
use crate::model::fix::CommandLine;
use crate::model::name::Domain;
use crate::model::net::{Net, Ports};
use crate::model::plan::PRIVATE;

const LOOPBACK: Net = Net::new(Ipv4Addr::LOCALHOST, 8);
const MULTICAST: Net = Net::new(Ipv4Addr::new(224, 0, 0, 0), 4);
const LINK_LOCAL: Net = Net::new(Ipv4Addr::new(169, 254, 0, 0), 16);

pub(super) fn is_protocol(word: &str) -> bool {
    ["tcp", "udp"].contains(&&*word.to_lowercase())
}

/// Returns an error message if the text is an address range or an address with a wildcard.
pub(super) fn lint_address_range(text: &str) -> Option<String> {
    let host = text.split([':', '/']).next()?;
    let is_numeric = host.starts_with(|c: char| c.is_ascii_digit())
        && host
            .chars()
            .all(|c| c.is_ascii_digit() || ".-*x".contains(c));
    let is_range = host
        .split_once('-')
        .is_some_and(|(first, _)| first.parse::<Ipv4Addr>().is_ok());
    let has_wildcard = host.ends_with(".*") || host.ends_with(".x");
    (is_numeric && (is_range || has_wildcard)).then(|| {
        format!("`{text}` is a range of addresses; list each one, or write a network such as 192.168.1.32/28")
    })
}

/// Returns a warning if a name looks like a mistake. A trailing dot marks the name as intentional
/// and disables this lint.
pub(super) fn lint_name(text: &str) -> Option<String> {
    let name = text.trim();
    if name.ends_with('.') || !matches!(name.parse(), Ok(Domain::Exact(_))) {
        return None;
    }
    let starts_as_address = name.rsplit_once('.').is_some_and(|(start, _)| {
        start.split('.').count() == 3 && start.chars().all(|c| c.is_ascii_digit() || c == '.')
    });
    if is_protocol(name) {
        let name = name.to_lowercase();
        Some(format!(
            "`{name}` is a protocol; join it to its entry, as in 192.168.1.20:53/{name} or --inbound 53/{name}"
        ))
    } else if name.parse::<Ports>().is_ok() {
        Some(format!(
            "`{name}` is a range of ports; write ADDR:{name} for outbound traffic, or --inbound {name} for inbound traffic"
        ))
    } else if let Some(problem) = lint_address_range(name) {
        Some(problem)
    } else if starts_as_address {
        Some(format!(
            "`{name}` is not an IPv4 address such as 192.168.1.20"
        ))
    } else if !name.contains('.') {
        Some(format!(
            "`{name}` is not a full name such as api.example.org; write @{name} for a preset, ADDR:PORT for a host \
             on the LAN, or `{name}.` for exactly this name"
        ))
    } else {
        None
    }
}

/// Returns a warning if no reachable host can have these addresses.
fn lint_hosts(net: Net) -> Option<String> {
    if LOOPBACK.covers(net) {
        Some(format!(
            "{net} is loopback, which is the container itself; write the host's address on the LAN"
        ))
    } else if MULTICAST.covers(net) || net == Ipv4Addr::BROADCAST.into() {
        Some(format!(
            "{net} is multicast or broadcast, which is always blocked"
        ))
    } else if net == Ipv4Addr::UNSPECIFIED.into() {
        Some(format!(
            "{net} is not a host address; write the host's address on the LAN"
        ))
    } else {
        None
    }
}

fn lint_public(net: Net) -> Option<String> {
    let overlaps = |other: Net| net.covers(other) || other.covers(net);
    if [LOOPBACK, LINK_LOCAL, MULTICAST].into_iter().any(overlaps) {
        Some(format!(
            "{net} has loopback, link-local or multicast addresses, which never count as internet"
        ))
    } else if !PRIVATE.into_iter().any(overlaps) {
        Some(format!(
            "{net} is not private or reserved, so this entry has no effect"
        ))
    } else {
        None
    }
}

/// Returns a warning if this value or list entry of `key` looks like a mistake.
pub(super) fn lint_entry(key: &str, text: &str) -> Option<String> {
    let net = || text.trim().parse::<Net>().ok();
    match key {
        "domains" => lint_name(text),
        "allow" => lint_hosts(text.parse::<AllowEntry>().ok()?.net),
        "dns" | "gateway" => lint_hosts(net()?),
        "public" => lint_public(net()?),
        _ => None,
    }
}

/// Returns the command that reduces a list to the entries in `rest`.
pub fn replace_list_command(place: &SectionPath, key: &str, rest: &[String]) -> CommandLine {
    if rest.is_empty() {
        return place.set_command().args(["--delete", key]);
    }
    place
        .set_command()
        .args([format!("--{key}"), rest.join(",")])
}

#[cfg(test)]
mod tests {
    use crate::policy::Policy;
    use crate::testing::samples::vmid;

    #[test]
    fn a_suspicious_entry_gets_a_warning_and_a_fix() {
        for (text, expected, fix) in [
            (
                "[container.101]\ndomains = ['claude', 'nas.']",
                "@claude",
                "set 101 --domains nas.",
            ),
            (
                "[container.101]\nallow = ['127.0.0.1:80', '0.0.0.0/0']",
                "loopback",
                "set 101 --allow 0.0.0.0/0",
            ),
            (
                "[defaults]\nallow = ['224.0.0.251', '10.0.0.1']",
                "multicast",
                "set defaults --allow 10.0.0.1",
            ),
            (
                "[container.101]\ndns = ['127.0.0.53']",
                "loopback",
                "set 101 --delete dns",
            ),
            (
                "[container.101]\ngateway = '0.0.0.0'",
                "not a host address",
                "set 101 --delete gateway",
            ),
            (
                "[defaults]\npublic = ['0.0.0.0/0']",
                "never count",
                "set defaults --delete public",
            ),
            (
                "[defaults]\npublic = ['203.0.113.0/24', '198.18.0.0/15']",
                "no effect",
                "set defaults --public 198.18.0.0/15",
            ),
            (
                "[presets]\ndomains = ['a.example']",
                "defines a preset",
                "set defaults --delete presets.domains",
            ),
        ] {
            let policy = Policy::parse(text.as_bytes());
            assert_eq!(policy.errors(vmid()), []);
            let warnings = policy.warnings(Some(vmid()), None);
            let [warning] = &warnings[..] else {
                panic!("{text}: {warnings:?}")
            };
            assert!(
                warning.message.contains(expected) && warning.line == Some(2),
                "{warning:?}"
            );
            let expected = crate::command!["agentguard"].args(fix.split(' '));
            assert_eq!(warning.fix, Some(expected.into()));
        }
    }
}
