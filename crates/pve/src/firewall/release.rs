//! Where older releases of proxmox-firewall differ from 1.2.3, which the parser follows.

use super::addresses::Span;
use super::file::{Body, Draft, File, Member, Operand, Problem, Scope, Skipped, Target};
use super::names;

/// The package's version. `None` counts as current.
#[derive(Clone, Copy)]
pub(super) struct Release(pub Option<[u32; 3]>);

impl Release {
    fn is_before(self, version: [u32; 3]) -> bool {
        self.0.is_some_and(|own| own < version)
    }

    /// Before 1.2.0, so on all of PVE 8, a management set replaces the local network, and the
    /// `local_network` alias means nothing.
    pub fn merges_local_network(self) -> bool {
        !self.is_before([1, 2, 0])
    }

    /// Before 1.2.3, a rule that names something missing is not skipped: nothing is loaded.
    pub fn mark_fatal(self, skipped: &mut [Skipped]) {
        if self.is_before([1, 2, 3]) {
            for line in skipped {
                line.stops_updates = true;
            }
        }
    }

    /// Whether this `-icmp-type` matches a ping. `None` if the release refuses it.
    pub fn icmp_type_pings(self, text: &str, v6: bool) -> Option<bool> {
        let pings = text != "255" && names::includes_ping(text, v6);
        if pings || names::is_nft_icmp_type(text, v6) || text.parse::<u8>().is_ok() {
            Some(pings)
        } else if self.is_before([1, 2, 1]) {
            // It knows none of iptables' names. A code's name matches that code in any type, and a ping's is 0.
            names::nft_icmp_codes(v6)
                .position(|code| code == text)
                .map(|index| index == 0)
        } else {
            // Its table of iptables' names misspells reject-route.
            let known = if v6 {
                names::is_icmpv6_type
            } else {
                names::is_icmp_type
            };
            (known(text) && text != "reject-route").then_some(false)
        }
    }

    /// Since 1.2.0, a guest's own set is never created if it is called `management`.
    pub fn uses_of_uncreated_set(self, guest: &File) -> Vec<Skipped> {
        if !self.merges_local_network() || !guest.sets.contains_key("management") {
            return Vec::new();
        }
        let is_that_set = |operand: &Operand| {
            let Operand::Set(set) = operand else {
                return false;
            };
            set.name == "management" && matches!(set.scope, Scope::Guest | Scope::Unscoped)
        };
        let uses_it = |draft: &&Draft| {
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
        let problem = Problem::stops(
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

    /// The lines that this release refuses and the current one accepts.
    pub fn refused_lines(self, file: &File) -> Vec<Skipped> {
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
                if matches!(&member.target, Target::Alias(name) if name.scope == Scope::Unscoped) {
                    found.push(unscoped().at(&file.path, &member.line));
                }
            }
            if let Some(member) = overlapping(&set.members, file) {
                let reason =
                    "it overlaps another entry, which proxmox-firewall before 1.2.0 cannot load";
                found.push(
                    Problem::stops(reason, "remove the narrower one").at(&file.path, &member.line),
                );
            }
        }
        found
    }

    fn refuses_rule(self, draft: &Draft) -> Option<Problem> {
        if self.is_before([1, 2, 3])
            && draft
                .comment
                .as_ref()
                .is_some_and(|comment| comment.contains('#'))
        {
            let reason = "proxmox-firewall before 1.2.3 refuses a # inside a comment";
            return Some(Problem::stops(reason, "reword the comment"));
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
    Problem::stops(
        "proxmox-firewall before 1.2.0 refuses a name without a scope",
        "put dc/ or guest/ before it",
    )
}

/// Networks nest or are apart, so in sorted order any overlap shows between neighbours.
fn overlapping<'a>(members: &'a [Member], file: &File) -> Option<&'a Member> {
    let span = |member: &Member| {
        let cidr = match &member.target {
            Target::Cidr(cidr) => cidr,
            Target::Alias(alias) => &file.aliases.get(&alias.name)?.1,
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
    fn each_release_takes_its_own_rules() {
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
