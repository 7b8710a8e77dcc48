//! Whether the node masquerades, in a way that `firewall=1` would break.

use std::time::Duration;

use agentguard_sys::run;

pub(super) fn listing(program: &str, arguments: &[&str]) -> String {
    let output = run::capture(
        run::system(program).args(arguments),
        "",
        Duration::from_secs(10),
    );
    output.map(|output| output.stdout).unwrap_or_default()
}

/// A packet that has crossed an `fwbr` bridge is known to conntrack already, and so is not translated,
/// unless those bridges have a zone of their own. SDN's SNAT gives them one.
pub fn is_fragile() -> bool {
    let iptables =
        ["iptables-legacy-save", "iptables-nft-save"].map(|program| listing(program, &[]));
    let nftables =
        ["ip", "inet"].map(|family| listing("nft", &["--terse", "list", "ruleset", family]));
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

/// Whether bridged packets meet conntrack. Proxmox's iptables firewall switches that on.
pub fn tracks_bridges() -> bool {
    std::fs::read("/proc/sys/net/bridge/bridge-nf-call-iptables")
        .is_ok_and(|flag| flag.starts_with(b"1"))
}

pub const ZONE_FIX: &str = "iptables -t raw -I PREROUTING -i fwbr+ -j CT --zone 1\n\
    to keep that after a reboot, put this line beside the MASQUERADE rule in /etc/network/interfaces:\n\
    post-up iptables -t raw -I PREROUTING -i fwbr+ -j CT --zone 1";
