//! Where older releases of proxmox-firewall differ from 1.2.3, which the parser follows.

use crate::pve::firewall::addresses::Span;
use crate::pve::firewall::file::{Body, Draft, File, Member, Operand, Problem, Scope, Skipped, Target};

/// The package's version. `None` counts as current.
#[derive(Clone, Copy)]
pub(in crate::pve::firewall) struct Release(pub Option<[u32; 3]>);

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
    pub fn aggravate(self, skipped: &mut [Skipped]) {
        skipped.iter_mut().for_each(|line| line.stops_updates |= self.is_before([1, 2, 3]));
    }

    /// The lines that this release refuses and the current one takes.
    pub fn objections(self, file: &File) -> Vec<Skipped> {
        let drafts = file.rules.iter().chain(file.groups.values().flatten());
        let mut found: Vec<Skipped> =
            drafts.filter_map(|draft| Some(self.to_rule(draft)?.at(&file.path, &draft.line))).collect();
        for set in file.sets.values().filter(|_| self.is_before([1, 2, 0])) {
            let is_unscoped = |member: &&Member| matches!(&member.target, Target::Alias(name) if name.scope == Scope::Unscoped);
            found.extend(
                set.members.iter().filter(is_unscoped).map(|member| unscoped().at(&file.path, &member.line)),
            );
            found.extend(overlapping(&set.members, file).map(|member| {
                let reason = "it overlaps another entry, which proxmox-firewall before 1.2.0 cannot load";
                Problem::stops(reason, "remove the narrower one").at(&file.path, &member.line)
            }));
        }
        found
    }

    fn to_rule(self, draft: &Draft) -> Option<Problem> {
        if self.is_before([1, 2, 3]) && draft.comment.as_ref().is_some_and(|comment| comment.contains('#')) {
            let reason = "proxmox-firewall before 1.2.3 refuses a # inside a comment";
            return Some(Problem::stops(reason, "reword the comment"));
        }
        let Body::Filter(filter) = &draft.body else { return None };
        let is_unscoped = |operand: &Operand| matches!(operand, Operand::Alias(name) | Operand::Set(name) if name.scope == Scope::Unscoped);
        (self.is_before([1, 2, 0]) && filter.source.iter().chain(&filter.destination).any(is_unscoped))
            .then(unscoped)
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
    let mut spans: Vec<_> =
        members.iter().filter_map(|member| Some((member.nomatch, span(member)?, member))).collect();
    spans.sort_by_key(|&(nomatch, span, _)| (nomatch, span));
    spans.windows(2).find_map(|pair| match pair {
        [a, b] if a.0 == b.0 && a.1 != b.1 && a.1.overlaps(b.1) => Some(b.2),
        _ => None,
    })
}
