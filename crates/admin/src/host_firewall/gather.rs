//! Reads the node's other firewalls, which see what the node routes, and often what it bridges.

use agentguard_sys::files;

use super::forwarding::Forwarding;
use super::nat::listing;

pub fn gather() -> Forwarding {
    let switch =
        files::read_text("/proc/sys/net/bridge/bridge-nf-call-iptables").unwrap_or_default();
    let tables =
        ["ip", "inet"].map(|family| listing("nft", &["--terse", "list", "ruleset", family]));
    Forwarding {
        filters_bridges: switch.trim() == "1",
        nftables: tables.join("\n"),
        iptables_legacy: listing("iptables-legacy-save", &[]),
    }
}
