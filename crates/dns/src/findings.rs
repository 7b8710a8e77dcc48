//! Reports upstream resolvers that the service uses for a container, but that do not respond to the
//! node.

use std::net::IpAddr;

use agentguard_plan::judge::fixes;
use agentguard_plan::model::finding::{Finding, Id};
use agentguard_plan::model::fix::Fix;
use agentguard_plan::model::plan::NetworkPlan;
use agentguard_plan::model::text::join;

/// The results of probing the container's and the node's resolvers.
#[derive(Default)]
pub struct ResolverProbes {
    pub responsive: Vec<IpAddr>,
    pub unresponsive: Vec<IpAddr>,
}

/// Returns a warning if any of the plan's forwarders did not respond.
pub fn unreachable(plan: &NetworkPlan, tested: &ResolverProbes) -> Option<Finding> {
    let vmid = plan.vmid;
    let silent: Vec<_> = plan
        .forwarders
        .iter()
        .filter(|forwarder| tested.unresponsive.contains(forwarder))
        .collect();
    if silent.is_empty() {
        return None;
    }
    let working: Vec<_> = plan
        .forwarders
        .iter()
        .filter(|forwarder| tested.responsive.contains(forwarder))
        .collect();
    let outcome = match working.first() {
        Some(other) => format!("{other} is asked instead"),
        None => "no name resolves".into(),
    };
    // `dns` takes only IPv4 addresses.
    let better = working
        .into_iter()
        .chain(&tested.responsive)
        .find(|resolver| resolver.is_ipv4());
    let fix = match better {
        Some(resolver) => Fix::from(fixes::set(vmid, ["--dns"]).args([resolver])).and("names that only the original resolver knows will no longer resolve, and `dns` also limits egress = \"internet\""),
    None => Fix::run("find a resolver that answers the node, then", fixes::set(vmid, ["--dns", "ADDR"])),
    };
    let message = format!(
        "CT {vmid}'s resolver {} does not answer the node, so {outcome}",
        join(silent)
    );
    let finding = Finding::warn(Id::ResolverUnreachable, message)
        .because("with name-based egress, the node resolves names for the container");
    Some(finding.key("dns").fix(fix))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fix_names_a_resolver_that_answers_and_prefers_the_containers() {
        let [silent, node, custom] =
            ["10.0.0.1", "10.0.0.2", "10.0.0.3"].map(|text| text.parse().unwrap());
        let tested = ResolverProbes {
            responsive: vec![node, custom],
            unresponsive: vec![silent],
        };
        let fix = |forwarders| {
            let plan = NetworkPlan {
                forwarders,
                ..NetworkPlan::block_all("101".parse().unwrap())
            };
            unreachable(&plan, &tested)
                .and_then(|finding| Some(finding.fix?.commands().next()?.to_string()))
        };
        assert_eq!(fix(vec![custom]), None);
        assert_eq!(
            fix(vec![silent]).unwrap(),
            "agentguard set 101 --dns 10.0.0.2"
        );
        assert_eq!(
            fix(vec![silent, custom]).unwrap(),
            "agentguard set 101 --dns 10.0.0.3"
        );
    }
}
