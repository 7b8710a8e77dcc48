//! The `[OPTIONS]` that pve-firewall accepts in each type of file.

use crate::firewall::file::{FirewallFileKind, Problem};
use crate::firewall::names::{LOG_LEVELS, is_conntrack_helper, is_digits};
use crate::firewall::rule::Action;
use crate::value::is_space;

#[derive(Clone, Copy)]
enum Value {
    Boolean,
    Number,
    Policy,
    LogLevel,
    Helpers,
    Word,
}

fn expected(kind: FirewallFileKind, key: &str) -> Option<Value> {
    Some(match (kind, key) {
        (FirewallFileKind::Cluster, "enable") => Value::Number,
        (FirewallFileKind::Cluster, "ebtables")
        | (FirewallFileKind::Host | FirewallFileKind::Guest, "enable" | "ndp") => Value::Boolean,
        (FirewallFileKind::Cluster, "policy_forward")
        | (FirewallFileKind::Cluster | FirewallFileKind::Guest, "policy_in" | "policy_out") => {
            Value::Policy
        }
        (FirewallFileKind::Cluster, "log_ratelimit")
        | (FirewallFileKind::Guest, "ips_queues" | "layer2_protocols") => Value::Word,
        (FirewallFileKind::Guest, "dhcp" | "radv" | "macfilter" | "ipfilter" | "ips") => {
            Value::Boolean
        }
        (FirewallFileKind::Host, "nosmurfs" | "tcpflags" | "nftables" | "protection_synflood") => {
            Value::Boolean
        }
        (FirewallFileKind::Host, "log_nf_conntrack" | "nf_conntrack_allow_invalid") => {
            Value::Boolean
        }
        (FirewallFileKind::Host | FirewallFileKind::Guest, "log_level_in" | "log_level_out") => {
            Value::LogLevel
        }
        (
            FirewallFileKind::Host,
            "log_level_forward" | "tcp_flags_log_level" | "smurf_log_level",
        ) => Value::LogLevel,
        (FirewallFileKind::Host, "nf_conntrack_helpers") => Value::Helpers,
        (FirewallFileKind::Host, "nf_conntrack_max" | "protection_limit") => Value::Number,
        (FirewallFileKind::Host, "protection_synflood_rate" | "protection_synflood_burst") => {
            Value::Number
        }
        (
            FirewallFileKind::Host,
            "nf_conntrack_tcp_timeout_established" | "nf_conntrack_tcp_timeout_syn_recv",
        ) => Value::Number,
        _ => return None,
    })
}

pub(super) fn parse(text: &str, kind: FirewallFileKind) -> Result<(String, String), Problem> {
    let text = text.to_ascii_lowercase();
    let Some((key, value)) = text.split_once(':') else {
        return Err(Problem::skipped(
            "the line is not an option",
            "write 'name: value', or move it to its section",
        ));
    };
    let Some(expected) = expected(kind, key) else {
        return Err(Problem::skipped(
            format!("'{key}' is not an option of this file"),
            "check the name, and put the colon directly after it",
        ));
    };
    let value = value.trim_matches(is_space);
    let (valid, form) = match expected {
        Value::Boolean => (matches!(value, "0" | "1"), "0 or 1"),
        Value::Number => (
            is_digits(value),
            if key == "enable" {
                "0 or 1"
            } else {
                "a number"
            },
        ),
        Value::Policy => (
            Action::parse(&value.to_ascii_uppercase()).is_some(),
            "ACCEPT, DROP or REJECT",
        ),
        Value::LogLevel => (
            value.is_empty() || LOG_LEVELS.contains(&value),
            "a log level such as info",
        ),
        Value::Helpers => (
            value.split(',').all(is_conntrack_helper),
            "helpers such as ftp,tftp",
        ),
        Value::Word => (
            !value.is_empty() && !value.contains(is_space),
            "a value without spaces",
        ),
    };
    if !valid {
        let fix = format!("write '{key}:' and {form}, with no comment after it");
        return Err(Problem::skipped(
            format!("'{value}' is not a valid value for {key}"),
            fix,
        ));
    }
    Ok((key.into(), value.to_ascii_uppercase()))
}
