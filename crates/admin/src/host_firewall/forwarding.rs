//! Detects whether another firewall on the node, such as Docker's, drops a container's forwarded
//! packets.

use agentguard_plan::command;
use agentguard_plan::judge::network::is_routed;
use agentguard_plan::model::facts::NodeNetwork;
use agentguard_plan::model::finding::{Finding, Id};
use agentguard_pve::property::Nic;

/// The node's packet forwarding configuration.
#[derive(Clone, Debug, Default)]
pub struct Forwarding {
    /// Whether `bridge-nf-call-iptables` is set, so that bridged packets also traverse the FORWARD
    /// chains.
    pub filters_bridges: bool,
    /// The `ip` and `inet` tables as listed by `nft`, including those of iptables-nft.
    pub nftables: String,
    pub iptables_legacy: String,
}

const DOCKER: &str = "Docker sets that policy at each start, unless /etc/docker/daemon.json has \"ip-forward-no-drop\": true";

/// Returns whether any accept rule names this interface, exactly or with a wildcard.
fn accepts(rules: &str, interface: &str) -> bool {
    let names_it = |word: &str| {
        let word = word.trim_matches(['"', ',']);
        word.strip_suffix(['*', '+'])
            .map_or(word == interface, |stem| interface.starts_with(stem))
    };
    let accepting = rules
        .lines()
        .filter(|rule| rule.contains(" accept") || rule.contains("-j ACCEPT"));
    accepting.flat_map(str::split_whitespace).any(names_it)
}

/// Returns each forward chain with a drop policy as `FAMILY TABLE CHAIN`, together with the text of
/// its table.
fn dropping_chains(listing: &str) -> Vec<([&str; 3], &str)> {
    let mut found = Vec::new();
    for table in listing.split("\n}") {
        let mut place = [""; 3];
        for line in table.lines() {
            match line.split_whitespace().collect::<Vec<_>>()[..] {
                ["table", family, name, ..] => place = [family, name, ""],
                ["chain", name, ..] => place[2] = name,
                ["type", _, "hook", "forward", .., "policy", "drop;"] => found.push((place, table)),
                _ => {}
            }
        }
    }
    found
}

/// Returns a warning for each dropping chain that this NIC's packets traverse, and that has no
/// accept rule for them.
pub fn foreign_drops(
    forwarding: &Forwarding,
    nic: &Nic,
    node_network: &NodeNetwork,
) -> Vec<Finding> {
    let bridge = &nic.bridge;
    let routed = is_routed(bridge, nic.gateway, node_network);
    if !routed && !forwarding.filters_bridges {
        return Vec::new();
    }
    let mut interfaces = vec![bridge.as_str()];
    if nic.firewall && forwarding.filters_bridges {
        interfaces.push("fwbr*");
    }
    let finding = |chain: &str, rules: &str| {
        let mut because = if routed {
            format!("the node routes for {bridge}, and that chain has no rule for it")
        } else {
            "with bridge-nf-call-iptables = 1, bridged packets traverse that chain too".to_owned()
        };
        if rules.contains("DOCKER") {
            because = format!("{because}; {DOCKER}");
        }
        let message =
            format!("another firewall on the node drops forwarded packets of {bridge}: {chain}");
        Finding::warn(Id::ForwardDrop, message).because(because)
    };
    let lets_through = |rules: &str| interfaces.iter().all(|interface| accepts(rules, interface));

    let mut findings = Vec::new();
    for (place, table) in dropping_chains(&forwarding.nftables) {
        if lets_through(table) {
            continue;
        }
        let chain = place.join(" ");
        let mut matches: Vec<_> = interfaces
            .iter()
            .map(|name| format!("iifname \"{name}\""))
            .collect();
        if routed {
            matches.push(format!("oifname \"{bridge}\""));
        }
        let rules: Vec<_> = matches
            .iter()
            .map(|rule| format!("add rule {chain} {rule} accept"))
            .collect();
        findings.push(finding(&chain, table).fix(command!["nft", rules.join("; ")]));
    }
    let legacy = &forwarding.iptables_legacy;
    if legacy.lines().any(|line| line.starts_with(":FORWARD DROP")) && !lets_through(legacy) {
        // Proxmox's own rules are attached to this chain, and an ACCEPT rule could bypass them.
        // Change the policy instead.
        findings.push(finding("FORWARD of iptables", legacy).fix(command![
            "iptables-legacy",
            "-P",
            "FORWARD",
            "ACCEPT"
        ]));
    }
    findings
}

#[cfg(test)]
mod tests {
    use agentguard_plan::testing::samples::{STATIC, home};
    use agentguard_pve::container::Config;

    use super::*;

    fn table(rule: &str) -> String {
        format!(
            "table ip other {{\n\tchain in {{\n\t\ttype filter hook input priority filter; policy drop;\n\t}}\n}}\n\
             table ip filter {{\n\tchain FORWARD {{\n\t\ttype filter hook forward priority filter; policy drop;\n\
             \t\t{rule}\n\t}}\n}}\n"
        )
    }

    fn fixes(forwarding: &Forwarding, config: &str) -> Vec<String> {
        let nic = Nic::parse(&Config::parse(config.as_bytes()).current.keys["net0"]).unwrap();
        foreign_drops(forwarding, &nic, &home())
            .into_iter()
            .filter_map(|finding| Some(finding.fix?.to_string()))
            .collect()
    }

    #[test]
    fn a_bridged_nic_traverses_the_chain_only_while_bridges_are_filtered() {
        let mut forwarding = Forwarding {
            nftables: table("iifname \"docker0\" accept"),
            ..Default::default()
        };
        assert_eq!(fixes(&forwarding, STATIC), [""; 0]);
        assert!(
            fixes(
                &forwarding,
                &STATIC.replace("gw=192.168.1.1", "gw=192.168.1.5")
            )[0]
            .contains("oifname")
        );
        forwarding.filters_bridges = true;
        assert_eq!(
            fixes(&forwarding, STATIC),
            ["nft 'add rule ip filter FORWARD iifname \"vmbr0\" accept'"]
        );
    }

    #[test]
    fn a_rule_for_the_bridge_ends_the_warning() {
        let nftables = table("iifname \"vmbr*\" accept");
        let mut forwarding = Forwarding {
            filters_bridges: true,
            nftables,
            ..Default::default()
        };
        assert_eq!(fixes(&forwarding, STATIC), [""; 0]);
        assert!(fixes(&forwarding, &STATIC.replace("ip=", "firewall=1,ip="))[0].contains("fwbr*"));
        forwarding.iptables_legacy = "*filter\n:FORWARD DROP [0:0]\n".into();
        assert_eq!(
            fixes(&forwarding, STATIC),
            ["iptables-legacy -P FORWARD ACCEPT"]
        );
        forwarding.iptables_legacy += "-A DOCKER-USER -i vmbr0 -j ACCEPT\n";
        assert_eq!(fixes(&forwarding, STATIC), [""; 0]);
    }
}
