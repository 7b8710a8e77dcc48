//! The `[OPTIONS]` that proxmox-firewall validates. It ignores all other keys, including known keys
//! in a different case.

use std::collections::HashSet;

use super::syntax::repeated;
use crate::firewall::file::{FirewallFile, FirewallFileKind, Problem, SourceLine};
use crate::firewall::names::LOG_LEVELS;
use crate::firewall::rule::Action;

fn parse_bool(value: &str) -> Option<&'static str> {
    match value.to_ascii_lowercase().as_str() {
        "0" | "false" | "off" | "no" => Some("0"),
        "1" | "true" | "on" | "yes" => Some("1"),
        _ => None,
    }
}

pub(super) fn is_log_level(value: &str) -> bool {
    value == "warn" || LOG_LEVELS.contains(&value)
}

fn is_rate_limit(value: &str) -> bool {
    value.split(',').all(
        |item| match item.split_once('=').unwrap_or(("enable", item)) {
            ("enable", value) => parse_bool(value).is_some(),
            ("burst", value) => value.parse::<i64>().is_ok(),
            ("rate", value) => {
                let (count, unit) = value.split_once('/').unwrap_or((value, "second"));
                count.parse::<i64>().is_ok() && matches!(unit, "second" | "minute" | "hour" | "day")
            }
            _ => false,
        },
    )
}

pub(super) fn parse(
    file: &mut FirewallFile,
    keys: &mut HashSet<String>,
    line: &SourceLine,
    kind: FirewallFileKind,
) -> Result<(), Problem> {
    let Some((key, value)) = line
        .text
        .split_once(':')
        .map(|(key, value)| (key.trim(), value.trim()))
    else {
        return Err(Problem::fatal(
            "the line is not an option",
            "write 'name: value', or move it to its section",
        ));
    };
    if !keys.insert(key.into()) {
        return Err(repeated(key));
    }
    let upper = value.to_ascii_uppercase();
    let (checked, form) = match (kind, key) {
        (_, "enable")
        | (FirewallFileKind::Cluster, "ebtables")
        | (FirewallFileKind::Guest, "dhcp" | "ndp" | "radv" | "macfilter" | "ipfilter")
        | (
            FirewallFileKind::Host,
            "nftables" | "ndp" | "nosmurfs" | "tcpflags" | "protection_synflood",
        )
        | (FirewallFileKind::Host, "log_nf_conntrack" | "nf_conntrack_allow_invalid") => {
            (parse_bool(value), "0 or 1")
        }
        (
            FirewallFileKind::Cluster | FirewallFileKind::Guest,
            "policy_in" | "policy_out" | "policy_forward",
        ) => (
            Action::parse(&upper).map(Action::name),
            "ACCEPT, DROP or REJECT",
        ),
        (FirewallFileKind::Host | FirewallFileKind::Guest, "log_level_in" | "log_level_out")
        | (
            FirewallFileKind::Host,
            "log_level_forward" | "tcp_flags_log_level" | "smurf_log_level",
        ) => (
            is_log_level(value).then_some(value),
            "a log level such as info",
        ),
        (
            FirewallFileKind::Host,
            "nf_conntrack_max" | "protection_synflood_rate" | "protection_synflood_burst",
        )
        | (
            FirewallFileKind::Host,
            "nf_conntrack_tcp_timeout_established" | "nf_conntrack_tcp_timeout_syn_recv",
        ) => (value.parse::<i64>().is_ok().then_some(value), "a number"),
        (FirewallFileKind::Cluster, "log_ratelimit") => (
            is_rate_limit(value).then_some(value),
            "a limit such as enable=1,rate=1/second",
        ),
        _ if key.contains(char::is_uppercase) => {
            return Err(Problem::skipped(
                format!("proxmox-firewall ignores '{key}'"),
                "write it in lower case",
            ));
        }
        _ => (Some(value), ""),
    };
    let value = checked.ok_or_else(|| {
        let fix = format!("write '{key}:' and {form}, with no comment after it");
        Problem::fatal(format!("'{value}' is not a valid value for {key}"), fix)
    })?;
    file.options.insert(key.into(), (line.number, value.into()));
    Ok(())
}
