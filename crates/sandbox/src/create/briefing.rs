//! Renders the file that tells an agent which hosts its container can reach.

use agentguard_plan::model::plan::{Egress, NetworkPlan};

pub const PATH: &str = "/etc/agentguard.md";

pub fn text(plan: &NetworkPlan) -> String {
    let mut reachable: Vec<_> = match plan.egress {
        Egress::Internet | Egress::Learn => vec!["the public internet, over IPv4".into()],
        _ => plan.domains.iter().map(ToString::to_string).collect(),
    };
    reachable.extend(plan.secret_hosts().map(|host| {
        format!(
            "{}, with a key that is added outside the container",
            host.name
        )
    }));
    reachable.extend(plan.allow.iter().map(ToString::to_string));
    let list: String = reachable
        .iter()
        .map(|entry| format!("- {entry}\n"))
        .collect();
    format!(
        "# This sandbox's network\n\n\
         A firewall outside this container limits what you can reach. When the container was made, that was:\n\n\
         {}\n\
         Other names do not resolve, and other connections fail. Neither sudo nor a retry changes that.\n\
         If your task needs another host, do not look for a way around. Tell the user its name and why you need it.\n\
         They can allow it on the Proxmox node with `agentguard allow CONTAINER NAME`.\n",
        if list.is_empty() {
            "- nothing\n"
        } else {
            &list
        }
    )
}
