//! Reads the node's other firewall rules, which apply to routed traffic and often to bridged
//! traffic.

use agentguard_sys::files;

use super::forwarding::Forwarding;
use super::nat::command_output;

pub fn gather() -> Forwarding {
    let sysctl =
        files::read_text("/proc/sys/net/bridge/bridge-nf-call-iptables").unwrap_or_default();
    let tables =
        ["ip", "inet"].map(|family| command_output("nft", &["--terse", "list", "ruleset", family]));
    Forwarding {
        filters_bridges: sysctl.trim() == "1",
        nftables: tables.join("\n"),
        iptables_legacy: command_output("iptables-legacy-save", &[]),
    }
}
