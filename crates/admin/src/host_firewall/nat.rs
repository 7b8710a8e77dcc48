//! Detects masquerading on the node that `firewall=1` would break.

use std::time::Duration;

use agentguard_plan::command;
use agentguard_plan::model::fix::{CommandLine, Fix};
use agentguard_sys::run;

/// Returns a program's stdout, or an empty string if it cannot be run.
pub(super) fn command_output(program: &str, arguments: &[&str]) -> String {
    let output = run::capture(
        run::system(program).args(arguments),
        "",
        Duration::from_secs(10),
    );
    output.map(|output| output.stdout).unwrap_or_default()
}

/// Returns true if the node uses source NAT and the `fwbr` bridges have no conntrack zone.
///
/// Without a separate zone, conntrack already knows a packet that has crossed such a bridge, and
/// does not translate it. SDN's SNAT adds the zone.
pub fn needs_conntrack_zone() -> bool {
    let iptables =
        ["iptables-legacy-save", "iptables-nft-save"].map(|program| command_output(program, &[]));
    let nftables =
        ["ip", "inet"].map(|family| command_output("nft", &["--terse", "list", "ruleset", family]));
    let rules = [iptables, nftables]
        .concat()
        .join("\n")
        .to_ascii_lowercase();
    let translates = rules
        .split_whitespace()
        .any(|word| ["masquerade", "snat"].contains(&word));
    translates
        && !rules
            .lines()
            .any(|rule| rule.contains("fwbr") && rule.contains("zone"))
}

/// Returns true if bridged packets pass through conntrack. Proxmox's iptables firewall enables
/// that.
pub fn tracks_bridges() -> bool {
    std::fs::read("/proc/sys/net/bridge/bridge-nf-call-iptables")
        .is_ok_and(|flag| flag.starts_with(b"1"))
}

/// Returns the fix that gives the `fwbr` bridges a conntrack zone, and then runs `next`.
pub fn zone_fix(next: Option<CommandLine>) -> Fix {
    let rule = command![
        "iptables",
        "-t",
        "raw",
        "-I",
        "PREROUTING",
        "-i",
        "fwbr+",
        "-j",
        "CT",
        "--zone",
        "1"
    ];
    let line = format!("post-up {rule}");
    Fix::run_all("", [rule].into_iter().chain(next)).and("to keep that after a reboot, put this line beside the MASQUERADE rule in /etc/network/interfaces:").and(line)
}
