//! The `[OPTIONS]` that proxmox-firewall validates. It ignores all other keys, including known keys
//! in a different case.

use std::collections::HashSet;

use super::syntax::repeated;
use crate::firewall::file::{File, Kind, Line, Problem};
use crate::firewall::names::LOG_LEVELS;
use crate::firewall::rule::Action;

fn switch(value: &str) -> Option<&'static str> {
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
            ("enable", value) => switch(value).is_some(),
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
    file: &mut File,
    keys: &mut HashSet<String>,
    line: &Line,
    kind: Kind,
) -> Result<(), Problem> {
    let Some((key, value)) = line
        .text
        .split_once(':')
        .map(|(key, value)| (key.trim(), value.trim()))
    else {
        return Err(Problem::stops(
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
        | (Kind::Cluster, "ebtables")
        | (Kind::Guest, "dhcp" | "ndp" | "radv" | "macfilter" | "ipfilter")
        | (Kind::Host, "nftables" | "ndp" | "nosmurfs" | "tcpflags" | "protection_synflood")
        | (Kind::Host, "log_nf_conntrack" | "nf_conntrack_allow_invalid") => {
            (switch(value), "0 or 1")
        }
        (Kind::Cluster | Kind::Guest, "policy_in" | "policy_out" | "policy_forward") => (
            Action::parse(&upper).map(Action::name),
            "ACCEPT, DROP or REJECT",
        ),
        (Kind::Host | Kind::Guest, "log_level_in" | "log_level_out")
        | (Kind::Host, "log_level_forward" | "tcp_flags_log_level" | "smurf_log_level") => (
            is_log_level(value).then_some(value),
            "a log level such as info",
        ),
        (
            Kind::Host,
            "nf_conntrack_max" | "protection_synflood_rate" | "protection_synflood_burst",
        )
        | (
            Kind::Host,
            "nf_conntrack_tcp_timeout_established" | "nf_conntrack_tcp_timeout_syn_recv",
        ) => (value.parse::<i64>().is_ok().then_some(value), "a number"),
        (Kind::Cluster, "log_ratelimit") => (
            is_rate_limit(value).then_some(value),
            "a limit such as enable=1,rate=1/second",
        ),
        _ if key.contains(char::is_uppercase) => {
            return Err(Problem::skips(
                format!("proxmox-firewall ignores '{key}'"),
                "write it in lower case",
            ));
        }
        _ => (Some(value), ""),
    };
    let value = checked.ok_or_else(|| {
        let fix = format!("write '{key}:' and {form}, with no comment after it");
        Problem::stops(format!("'{value}' is not a valid value for {key}"), fix)
    })?;
    file.options.insert(key.into(), (line.number, value.into()));
    Ok(())
}
