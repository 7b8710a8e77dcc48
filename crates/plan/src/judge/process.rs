//! Checks that the process which LXC created matches the container's config.
//!
//! The two can differ: `lxc-start` uses the LXC config of the last `pct start`, and an included
//! file can set anything.

use agentguard_pve::id::Vmid;
use agentguard_pve::property::IdRange;

use super::isolation::FIRST_SUBORDINATE_ID;
use crate::model::facts::{InitProcess, Link};
use crate::model::finding::{Finding, Id};
use crate::model::plan::NetworkPlan;
use crate::policy::Waiver;

/// Fallback tunnel devices, which the kernel creates in every new network namespace once their
/// module is loaded. They provide no connectivity.
const FALLBACK_TUNNELS: &[&str] = &[
    "tunl0", "sit0", "gre0", "gretap0", "erspan0", "ip_vti0", "ip6_vti0", "ip6tnl0", "ip6gre0",
];

fn refuse(vmid: Vmid, id: Id, message: String) -> Finding {
    Finding::refuse(id, message).fix(format!(
        "remove what sets this (`agentguard check {vmid}` may name it), then `pct start {vmid}`"
    ))
}

/// Checks the process's id map, network namespace and veths. These checks are valid at any time
/// while the container runs.
pub fn judge(vmid: Vmid, process: &InitProcess, waivers: &[Waiver]) -> Vec<Finding> {
    let idmaps = waivers.iter().filter(|waiver| waiver.key == "lxc.idmap");
    let waived: Vec<_> = idmaps
        .filter_map(|waiver| IdRange::from_idmap(&waiver.value))
        .collect();
    let mut problems = Vec::new();
    if process.ids.is_empty() || process.ids.iter().any(|range| range.host == 0) {
        problems.push((
            Id::Privileged,
            "the container's init process can be root on this node".to_owned(),
        ));
    } else if let Some(range) = process
        .ids
        .iter()
        .find(|r| r.host < FIRST_SUBORDINATE_ID && !waived.contains(r))
    {
        problems.push((
            Id::IdmapUser,
            format!(
                "the container's init process can use the node's id {}",
                range.host
            ),
        ));
    }
    if process.shares_node_network {
        problems.push((
            Id::Namespace,
            "the container shares the node's network namespace".into(),
        ));
    }
    for veth in process.outside.iter().filter(|veth| escapes_filter(veth)) {
        problems.push((
            Id::UnfilteredNic,
            format!(
                "{} is on {}, where the filter cannot see it",
                veth.name, veth.master_kind
            ),
        ));
    }
    problems
        .into_iter()
        .map(|(id, message)| refuse(vmid, id, message))
        .collect()
}

/// Returns whether the veth's traffic bypasses the filter. A veth without a master does not,
/// because the `inet` table covers it.
pub fn escapes_filter(veth: &Link) -> bool {
    veth.up && veth.master.is_some() && veth.master_kind != "bridge"
}

/// Refuses interfaces in the container that are not filtered veths. This is valid only before init
/// runs, because the guest may create its own links afterwards, as Docker does.
pub fn judge_links(plan: &NetworkPlan, process: &InitProcess) -> Vec<Finding> {
    if process.shares_node_network {
        return Vec::new();
    }
    let is_planned = |link: &Link| {
        let is_container_veth = |veth: &&Link| plan.vmid.veths().any(|name| name == veth.name);
        let paired = |veth: &Link| link.peer == Some(veth.index) && veth.peer == Some(link.index);
        link.kind == "veth" && process.outside.iter().filter(is_container_veth).any(paired)
    };
    let is_inert = |link: &Link| {
        link.index == 1
            || (FALLBACK_TUNNELS.contains(&&*link.name) && link.peer.is_none_or(|peer| peer == 0))
    };
    let mut findings = Vec::new();
    for link in process
        .inside
        .iter()
        .filter(|link| !is_inert(link) && !is_planned(link))
    {
        let message = format!(
            "the container's interface {} is not a filtered veth",
            link.name
        );
        findings.push(refuse(plan.vmid, Id::UnfilteredNic, message));
    }
    findings
}

#[cfg(test)]
mod tests {
    use super::*;

    fn link(index: u32, name: &str, kind: &str, peer: Option<u32>) -> Link {
        Link {
            index,
            name: name.into(),
            kind: kind.into(),
            peer,
            up: true,
            ..Link::default()
        }
    }

    fn valid_process() -> InitProcess {
        InitProcess {
            ids: vec![IdRange {
                inside: 0,
                host: 100_000,
                count: 65536,
            }],
            shares_node_network: false,
            inside: vec![
                link(1, "lo", "", None),
                link(2, "eth0", "veth", Some(9)),
                link(3, "sit0", "sit", None),
            ],
            outside: vec![Link {
                master: Some(4),
                master_kind: "bridge".into(),
                ..link(9, "veth101i0", "veth", Some(2))
            }],
        }
    }

    fn ids(process: &InitProcess, waivers: &[Waiver]) -> Vec<String> {
        let plan = NetworkPlan::block_all("101".parse().unwrap());
        crate::testing::samples::ids(
            &[
                judge(plan.vmid, process, waivers),
                judge_links(&plan, process),
            ]
            .concat(),
        )
    }

    #[test]
    fn each_escape_route_is_detected() {
        assert!(ids(&valid_process(), &[]).is_empty());
        let changed = |change: fn(&mut InitProcess)| {
            let mut process = valid_process();
            change(&mut process);
            ids(&process, &[])
        };
        assert_eq!(changed(|p| p.ids[0].host = 0), ["privileged"]);
        assert_eq!(changed(|p| p.shares_node_network = true), ["namespace"]);
        assert_eq!(
            changed(|p| p.outside[0].master_kind = "openvswitch".into()),
            ["unfiltered-nic"]
        );
        assert_eq!(
            changed(|p| p.inside.push(link(4, "lan0", "macvlan", Some(9)))),
            ["unfiltered-nic"]
        );
    }

    #[test]
    fn a_host_user_needs_its_waiver() {
        let mut process = valid_process();
        process.ids.push(IdRange {
            inside: 1000,
            host: 1000,
            count: 1,
        });
        assert_eq!(ids(&process, &[]), ["idmap-user"]);
        assert!(
            ids(
                &process,
                &[Waiver::parse("lxc.idmap = u 1000 1000 1").unwrap()]
            )
            .is_empty()
        );
    }
}
