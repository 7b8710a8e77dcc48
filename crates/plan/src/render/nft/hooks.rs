//! Renders the netdev base chains, which attach to the veths of one container.

use agentguard_pve::id::Vmid;

use super::builder::NicChains;
use super::layout::Layout;
use super::matches::{TO_BROADCAST, UNICAST};
use super::names::{FILTERED_MARK, TABLE, hook_chains};

/// Drops link-local frames. Frames to 01:80:c2:00:00:0e skip every bridge hook, but the bridge
/// still learns their source address.
const DROP_LINK_LOCAL: &str = "@ll,0,40 0x180c20000 drop";

fn base_chain(name: &str, hook: &str, veth: &str, rules: &[String]) -> String {
    let mut script = format!(
        "add chain netdev {TABLE} {name} {{ type filter hook {hook} device \"{veth}\" priority -500; }}"
    );
    for rule in rules {
        script += &format!("\nadd rule netdev {TABLE} {name} {rule}");
    }
    script
}

/// Returns the rules that undo the interlock's changes to an outgoing frame, and then filter the
/// frame.
///
/// Both steps are in one base chain on purpose. A packet sees a single generation of the ruleset
/// within a hook, but a flush can take effect between two hooks, and the packet would then be
/// restored and not filtered.
fn ingress_rules(chains: &NicChains) -> Vec<String> {
    let from_guest = &chains.from_guest;
    vec![
        // nft 1.0.6 lists the equivalent raw expression with the wrong mask, which would break a
        // saved ruleset.
        format!("ether saddr set ether saddr & fe:ff:ff:ff:ff:ff meta mark set {FILTERED_MARK:#x}"),
        format!("{UNICAST} jump {from_guest}"),
        DROP_LINK_LOCAL.into(),
        format!("{TO_BROADCAST} meta pkttype set broadcast"),
        format!("jump {from_guest}"),
        "drop".into(),
    ]
}

/// Returns the rules that mark an incoming frame for the interlock, and then filter the frame.
fn egress_rules(chains: &NicChains) -> Vec<String> {
    vec![
        format!("meta mark set {FILTERED_MARK:#x} jump {}", chains.to_guest),
        "drop".into(),
    ]
}

/// Returns the commands that create the base chains. `plugged` lists the NICs whose veths exist.
pub fn commands(layout: Layout, vmid: Vmid, planned: &[NicChains], plugged: &[u8]) -> Vec<String> {
    let drop_all = || vec!["drop".to_owned()];
    let mut commands = Vec::new();
    for &nic in plugged {
        let [ingress, egress] = hook_chains(vmid, nic);
        let veth = vmid.veth(nic);
        let chains = planned.iter().find(|chains| chains.nic == nic);
        if layout == Layout::Bridge {
            // A NIC that is not planned may be on Open vSwitch, where this is the only hook.
            let rules = chains.map_or_else(drop_all, |_| vec![DROP_LINK_LOCAL.into()]);
            commands.push(base_chain(&ingress, "ingress", &veth, &rules));
        } else {
            commands.push(base_chain(
                &ingress,
                "ingress",
                &veth,
                &chains.map_or_else(drop_all, ingress_rules),
            ));
            commands.push(base_chain(
                &egress,
                "egress",
                &veth,
                &chains.map_or_else(drop_all, egress_rules),
            ));
        }
    }
    commands
}
