//! Renders the tables, and the objects in them that all guarded containers share.

use super::layout::Layout;
use super::names::{
    Dropped, FAMILIES, FILTERED_GROUP, FILTERED_MARK, PRIVATE_SET, SHUTTER_TABLE, TABLE,
};
use crate::model::plan::PRIVATE;
use crate::model::text::join;

/// The table definitions. The maps have an element for every veth name that a guarded container
/// could have.
///
/// The node's IP stack sees the name of a veth only when no bridge handled the frame, for example
/// while Proxmox moves a running NIC to another bridge. The `inet` table drops those packets.
const TABLES: &str = r#"table bridge agentguard {
	map from_ct { type ifname : verdict; }
	map to_ct { type ifname : verdict; }
}
table inet agentguard {
	set veths { type ifname; }
	chain unbridged { type filter hook prerouting priority -450; policy accept; }
}
add rule inet agentguard unbridged iifname "veth*" iifname @veths drop
add table netdev agentguard
"#;

/// The base chains of the bridge table. A forward hook would miss the traffic to and from the node.
const BRIDGE_HOOKS: &str = r#"table bridge agentguard {
	chain from_guest { type filter hook prerouting priority -300; policy accept; }
	chain to_guest { type filter hook postrouting priority 300; policy accept; }
	chain link_local { type filter hook input priority -300; policy accept; }
}
"#;

/// Returns the rules of the bridge hooks, each with the name of its chain.
fn bridge_rules(layout: Layout) -> Vec<(&'static str, String)> {
    let mut rules = Vec::new();
    let mut unless_filtered = String::new();
    if layout == Layout::Netdev {
        // The veth clears any mark that the guest sets. agentguard's mark must not reach the node's
        // routing or NAT rules.
        rules.push((
            "from_guest",
            format!("meta mark {FILTERED_MARK:#x} meta mark set 0 accept"),
        ));
        unless_filtered = format!("oifgroup != {FILTERED_GROUP} ");
    }
    rules.extend([
        (
            "from_guest",
            r#"iifname "veth*" iifname vmap @from_ct"#.into(),
        ),
        (
            "to_guest",
            format!(r#"oifname "veth*" {unless_filtered}oifname vmap @to_ct"#),
        ),
        // Frames to these addresses skip the prerouting hook.
        (
            "link_local",
            "ether daddr & ff:ff:ff:ff:ff:f0 == 01:80:c2:00:00:00 iifname vmap @from_ct".into(),
        ),
    ]);
    rules
}

/// Returns a script that replaces the tables with new ones, which hold only the shared objects.
pub fn shared(layout: Layout) -> String {
    remove_tables() + &shared_objects(layout)
}

/// Like [`shared`], but fails if one of the tables exists. It deletes nothing, which spares `nft`
/// the wait for an RCU grace period that follows every deletion.
pub fn shared_if_absent(layout: Layout) -> String {
    let tables = FAMILIES.map(|family| format!("create table {family} {TABLE}\n"));
    tables.concat() + &shared_objects(layout)
}

fn shared_objects(layout: Layout) -> String {
    let family = layout.family();
    let mut script = [TABLES, BRIDGE_HOOKS].concat();
    for (chain, rule) in bridge_rules(layout) {
        script += &format!("add rule bridge {TABLE} {chain} {rule}\n");
    }
    // Dropped packets are counted in sets, because listing named counters gets slow with many
    // containers.
    for reason in Dropped::ALL {
        script += &format!(
            "add set {family} {TABLE} {} {{ type ifname; flags dynamic; counter; }}\n",
            reason.set()
        );
    }
    script +=
        &format!("add set {family} {TABLE} {PRIVATE_SET} {{ type ipv4_addr; flags interval; }}\n");
    script
        + &format!(
            "add element {family} {TABLE} {PRIVATE_SET} {{ {} }}\n",
            join(PRIVATE)
        )
}

/// Returns a script that removes the tables, whether or not they exist.
pub fn remove_tables() -> String {
    let tables = FAMILIES
        .map(|family| (family, TABLE))
        .into_iter()
        .chain([("bridge", SHUTTER_TABLE)]);
    tables
        .map(|(family, name)| format!("add table {family} {name}\ndelete table {family} {name}\n"))
        .collect()
}
