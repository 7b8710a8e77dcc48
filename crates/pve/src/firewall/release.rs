//! The differences between older releases of proxmox-firewall and 1.2.3, which the parser follows.

use super::addresses::Span;
use super::file::{
    Body, FirewallFile, IpSetMember, MemberValue, Operand, ParsedRule, Problem, Scope, Skipped,
};
use super::names;

/// The version of the proxmox-firewall package. `None` is treated as the current version.
#[derive(Clone, Copy)]
pub(super) struct Release(pub Option<[u32; 3]>);

impl Release {
    fn is_before(self, version: [u32; 3]) -> bool {
        self.0.is_some_and(|installed| installed < version)
    }

    /// Returns whether the local network is merged into the management set. Before 1.2.0, which
    /// covers all of PVE 8, a management set replaces the local network, and the `local_network`
    /// alias has no special meaning.
    pub fn merges_local_network(self) -> bool {
        !self.is_before([1, 2, 0])
    }

    /// Marks the lines as fatal for releases before 1.2.3, which load nothing if a rule refers to
    /// an undefined name.
    pub fn mark_fatal(self, skipped: &mut [Skipped]) {
        if self.is_before([1, 2, 3]) {
            for line in skipped {
                line.stops_updates = true;
            }
        }
    }

    /// Returns whether this `-icmp-type` matches an echo request, or `None` if the release rejects
    /// the type.
    pub fn icmp_type_pings(self, text: &str, v6: bool) -> Option<bool> {
        let pings = text != "255" && names::includes_ping(text, v6);
        if pings || names::is_nft_icmp_type(text, v6) || text.parse::<u8>().is_ok() {
            Some(pings)
        } else if self.is_before([1, 2, 1]) {
            // These releases know none of iptables' names. The name of a code matches that code in
            // any type, and an echo request has code 0.
            names::nft_icmp_codes(v6)
                .position(|code| code == text)
                .map(|index| index == 0)
        } else {
            // The table of iptables' names in these releases misspells reject-route.
            let known = if v6 {
                names::is_icmpv6_type
            } else {
                names::is_icmp_type
            };
            (known(text) && text != "reject-route").then_some(false)
        }
    }

    /// Returns the rules that use a guest's set named `management`. Since 1.2.0, proxmox-firewall
    /// never creates that set.
    pub fn uses_of_uncreated_set(self, guest: &FirewallFile) -> Vec<Skipped> {
        if !self.merges_local_network() || !guest.sets.contains_key("management") {
            return Vec::new();
        }
        let is_that_set = |operand: &Operand| {
            let Operand::Set(set) = operand else {
                return false;
            };
            set.name == "management" && matches!(set.scope, Scope::Guest | Scope::Unscoped)
        };
        let uses_it = |draft: &&ParsedRule| {
            let Body::Filter(filter) = &draft.body else {
                return false;
            };
            draft.enabled
                && filter
                    .source
                    .iter()
                    .chain(&filter.destination)
                    .any(is_that_set)
        };
        let problem = Problem::fatal(
            "proxmox-firewall never creates a guest's set called management",
            "rename the set",
        );
        guest
            .rules
            .iter()
            .filter(uses_it)
            .map(|draft| problem.clone().at(&guest.path, &draft.line))
            .collect()
    }

    /// Returns the lines that this release rejects but the current release accepts.
    pub fn refused_lines(self, file: &FirewallFile) -> Vec<Skipped> {
        let drafts = file.rules.iter().chain(file.groups.values().flatten());
        let mut found = Vec::new();
        for draft in drafts {
            if let Some(problem) = self.refuses_rule(draft) {
                found.push(problem.at(&file.path, &draft.line));
            }
        }
        if !self.is_before([1, 2, 0]) {
            return found;
        }
        for set in file.sets.values() {
            for member in &set.members {
                if matches!(&member.target, MemberValue::Alias(name) if name.scope == Scope::Unscoped)
                {
                    found.push(unscoped().at(&file.path, &member.line));
                }
            }
            if let Some(member) = overlapping(&set.members, file) {
                let reason = "the entry overlaps another entry, which proxmox-firewall before 1.2.0 cannot load";
                found.push(
                    Problem::fatal(reason, "remove the narrower one").at(&file.path, &member.line),
                );
            }
        }
        found
    }

    fn refuses_rule(self, draft: &ParsedRule) -> Option<Problem> {
        if self.is_before([1, 2, 3])
            && draft
                .comment
                .as_ref()
                .is_some_and(|comment| comment.contains('#'))
        {
            let reason = "proxmox-firewall before 1.2.3 refuses a # inside a comment";
            return Some(Problem::fatal(reason, "reword the comment"));
        }
        let Body::Filter(filter) = &draft.body else {
            return None;
        };
        let is_unscoped = |operand: &Operand| match operand {
            Operand::Alias(name) | Operand::Set(name) => name.scope == Scope::Unscoped,
            Operand::Literal(..) => false,
        };
        let has_unscoped = filter
            .source
            .iter()
            .chain(&filter.destination)
            .any(is_unscoped);
        if has_unscoped && self.is_before([1, 2, 0]) {
            Some(unscoped())
        } else {
            None
        }
    }
}

fn unscoped() -> Problem {
    Problem::fatal(
        "proxmox-firewall before 1.2.0 refuses a name without a scope",
        "put dc/ or guest/ before it",
    )
}

/// Returns an entry that overlaps another. CIDR networks are either nested or disjoint, so it is
/// enough to compare neighbours in sorted order.
fn overlapping<'a>(members: &'a [IpSetMember], file: &FirewallFile) -> Option<&'a IpSetMember> {
    let span = |member: &IpSetMember| {
        let cidr = match &member.target {
            MemberValue::Cidr(cidr) => cidr,
            MemberValue::Alias(alias) => &file.aliases.get(&alias.name)?.1,
        };
        cidr.network().map(Span::from)
    };
    let mut spans: Vec<_> = members
        .iter()
        .filter_map(|member| Some((member.nomatch, span(member)?, member)))
        .collect();
    spans.sort_by_key(|&(nomatch, span, _)| (nomatch, span));
    spans.windows(2).find_map(|pair| match pair {
        [a, b] if a.0 == b.0 && a.1 != b.1 && a.1.overlaps(b.1) => Some(b.2),
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use crate::firewall::{GuestFirewall, Inputs, NodeFirewall, Skipped};

    const PVE_8: [u32; 3] = [0, 7, 1];
    const CURRENT: [u32; 3] = [1, 2, 3];

    fn node(version: [u32; 3], cluster_fw: &str) -> NodeFirewall {
        NodeFirewall::read(&Inputs {
            cluster_fw: Some(cluster_fw.into()),
            host_fw: Some("[OPTIONS]\nnftables: 1\n".into()),
            nftables_installed: true,
            nftables_version: Some(version),
            ..Inputs::default()
        })
    }

    fn outcome(skipped: &[Skipped]) -> &'static str {
        skipped.first().map_or("loads", |line| {
            if line.stops_updates {
                "stops"
            } else {
                "skipped"
            }
        })
    }

    #[test]
    fn releases_differ_in_the_rules_that_they_accept() {
        for (rule, old, current) in [
            (
                "IN ACCEPT -p icmp -icmp-type source-quench",
                "loads",
                "loads",
            ),
            (
                "IN ACCEPT -p icmp -icmp-type port-unreachable",
                "loads",
                "loads",
            ),
            (
                "IN ACCEPT -p icmp -icmp-type fragmentation-needed",
                "stops",
                "loads",
            ),
            (
                "IN ACCEPT -p icmp -icmp-type admin-prohibited",
                "loads",
                "stops",
            ),
            (
                "IN ACCEPT -p ipv6-icmp -icmp-type neighbor-solicitation",
                "stops",
                "loads",
            ),
            (
                "IN ACCEPT -p ipv6-icmp -icmp-type reject-route",
                "loads",
                "stops",
            ),
            ("IN NeighborDiscovery(ACCEPT)", "loads", "loads"),
            ("FORWARD ACCEPT -i vmbr0", "stops", "skipped"),
            ("|FORWARD ACCEPT -i vmbr0", "loads", "loads"),
        ] {
            let read = |version| outcome(node(version, &format!("[RULES]\n{rule}\n")).skipped());
            assert_eq!((read(PVE_8), read(CURRENT)), (old, current), "{rule}");
        }
    }

    #[test]
    fn a_guests_set_called_management_cannot_be_used() {
        let read = |version, scope: &str| {
            let file = format!(
                "[OPTIONS]\nenable: 1\n[IPSET management]\n[RULES]\nIN ACCEPT -source +{scope}management"
            );
            outcome(
                GuestFirewall::read(file.as_bytes(), &node(version, "[IPSET management]"))
                    .skipped(),
            )
        };
        assert_eq!([read(CURRENT, "guest/"), read(CURRENT, "")], ["stops"; 2]);
        assert_eq!([read(CURRENT, "dc/"), read(PVE_8, "guest/")], ["loads"; 2]);
    }
}
