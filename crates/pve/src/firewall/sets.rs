//! Resolves a file's aliases and IP sets to addresses.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;

use ipnetwork::IpNetwork;

use super::addresses::{AddressSet, Pool, Span, canonical};
use super::file::{
    Backend, Cidr, FirewallFile, MemberValue, Problem, Scope, ScopedName, Skipped, SourceLine,
};

/// The resolved aliases and IP sets of one file.
#[derive(Clone, Debug, Default)]
pub(super) struct Names {
    pub aliases: HashMap<String, Cidr>,
    pub sets: HashMap<String, Arc<AddressSet>>,
    /// For `cluster.fw`, the `management` set merged with the local network. It is present even if
    /// the file does not define the set.
    pub management: Arc<AddressSet>,
}

/// The names visible to a rule. Those of the rule's guest or host take precedence over the
/// datacenter's.
#[derive(Clone, Copy)]
pub(super) struct Scopes<'a> {
    pub own: Option<&'a Names>,
    pub cluster: &'a Names,
}

impl<'a> Scopes<'a> {
    fn within(self, scope: Scope) -> impl Iterator<Item = &'a Names> {
        let visible = match scope {
            Scope::Unscoped => [self.own, Some(self.cluster)],
            Scope::Guest => [self.own, None],
            Scope::Datacenter => [None, Some(self.cluster)],
            Scope::Sdn => [None, None],
        };
        visible.into_iter().flatten()
    }

    pub fn alias(self, alias: &ScopedName) -> Result<Cidr, Problem> {
        let found = self
            .within(alias.scope)
            .find_map(|names| names.aliases.get(&alias.name));
        found.copied().ok_or_else(|| missing("alias", &alias.name))
    }

    pub fn set(self, set: &ScopedName) -> Result<&'a Arc<AddressSet>, Problem> {
        self.within(set.scope)
            .find_map(|names| names.sets.get(&set.name))
            .ok_or_else(|| missing("set", &set.name))
    }
}

fn missing(what: &str, name: &str) -> Problem {
    let fix = "define it, or correct its name and its dc/ or guest/ prefix";
    Problem::skipped(format!("there is no {what} '{name}' in that scope"), fix)
}

pub(super) fn bad_prefix(cidr: Cidr) -> Problem {
    let reason = format!(
        "the prefix length after {} is refused or misread by iptables and ipset",
        cidr.address
    );
    Problem::fatal(
        reason,
        "write one that fits the address, without a leading zero",
    )
}

#[derive(Clone, Copy)]
pub(super) struct ResolvedMember<'a> {
    cidr: Cidr,
    nomatch: bool,
    /// `None` for the detected local network, which does not come from a file.
    line: Option<&'a SourceLine>,
}

impl<'a> ResolvedMember<'a> {
    pub fn detected(networks: &[IpNetwork]) -> Vec<Self> {
        networks
            .iter()
            .map(|&network| Self {
                cidr: network.into(),
                nomatch: false,
                line: None,
            })
            .collect()
    }

    /// Returns the `local_network` alias if it is defined, and the detected networks otherwise.
    pub fn local_network(cluster: &'a FirewallFile, detected: &[IpNetwork]) -> Vec<Self> {
        match cluster.aliases.get("local_network") {
            Some((line, cidr)) => vec![Self {
                cidr: *cidr,
                nomatch: false,
                line: Some(line),
            }],
            None => Self::detected(detected),
        }
    }

    pub fn network(&self) -> Option<IpNetwork> {
        self.cidr.network().map(canonical)
    }
}

impl Names {
    /// Resolves the names that `file` defines. For `cluster.fw`, pass `cluster` as `None`, and
    /// `local` is added to the management set. For other files, `cluster` holds the datacenter's
    /// names.
    pub fn resolve(
        backend: Backend,
        file: &FirewallFile,
        cluster: Option<&Names>,
        local: &[ResolvedMember<'_>],
        skipped: &mut Vec<Skipped>,
    ) -> Self {
        let aliases = file
            .aliases
            .iter()
            .map(|(name, &(_, cidr))| (name.clone(), cidr))
            .collect();
        let mut names = Self {
            aliases,
            ..Self::default()
        };
        let mut report =
            |problem: Problem, line: &SourceLine| skipped.push(problem.at(&file.path, line));
        let scopes = match cluster {
            Some(cluster) => Scopes {
                own: Some(&names),
                cluster,
            },
            None => Scopes {
                own: None,
                cluster: &names,
            },
        };

        let mut entries: HashMap<&str, Vec<ResolvedMember<'_>>> = HashMap::new();
        for (name, set) in &file.sets {
            let entries = entries.entry(name).or_default();
            for member in &set.members {
                let cidr = match &member.target {
                    MemberValue::Cidr(cidr) => Ok(*cidr),
                    MemberValue::Alias(alias) => scopes.alias(alias),
                };
                match cidr {
                    Ok(cidr) => entries.push(ResolvedMember {
                        cidr,
                        nomatch: member.nomatch,
                        line: Some(&member.line),
                    }),
                    Err(problem) => {
                        report(
                            Problem {
                                stops_updates: backend == Backend::Nftables,
                                ..problem
                            },
                            &member.line,
                        );
                    }
                }
            }
        }
        if cluster.is_none() {
            entries.entry("management").or_default().extend(local);
        }
        for (name, entries) in entries {
            let set = Arc::new(match backend {
                Backend::Iptables => most_specific_wins(&entries, &mut report),
                Backend::Nftables => exceptions_win(&entries),
            });
            if name == "management" {
                names.management = set.clone();
            }
            if file.sets.contains_key(name) {
                names.sets.insert(name.into(), set);
            }
        }
        names
    }
}

/// Builds the set as proxmox-firewall does: a `nomatch` entry overrides all other entries.
fn exceptions_win(entries: &[ResolvedMember<'_>]) -> AddressSet {
    let side = |nomatch| {
        AddressSet::of(
            entries
                .iter()
                .filter(|entry| entry.nomatch == nomatch)
                .filter_map(|e| e.cidr.network()),
        )
    };
    side(false).without(&side(true))
}

/// Builds the set as ipset does: the most specific entry wins. If an entry is repeated exactly, the
/// last one wins. ipset rejects a network that appears in two notations.
fn most_specific_wins(
    entries: &[ResolvedMember<'_>],
    report: &mut impl FnMut(Problem, &SourceLine),
) -> AddressSet {
    let mut networks: HashMap<Span, (u8, &ResolvedMember<'_>)> = HashMap::new();
    for entry in entries {
        let mut line = entry.line;
        let problem = match entry.cidr.network() {
            None => Some(bad_prefix(entry.cidr)),
            Some(network) if network.prefix() == 0 => Some(Problem::fatal(
                "the line adds a /0 network to a set, which ipset refuses",
                "use a narrower network",
            )),
            Some(network) => {
                let span = Span::from(network);
                let earlier = networks.insert(span, (network.prefix(), entry));
                match earlier {
                    Some((_, earlier)) if earlier.cidr != entry.cidr => {
                        line = line.or(earlier.line);
                        let reason = format!(
                            "the set has {span} twice, written in two ways, and ipset refuses that"
                        );
                        Some(Problem::fatal(
                            reason,
                            format!("write it as {span} everywhere"),
                        ))
                    }
                    _ => None,
                }
            }
        };
        if let Some(problem) = problem
            && let Some(line) = line
        {
            report(problem, line);
        }
    }
    let mut networks: Vec<_> = networks.into_iter().collect();
    networks.sort_unstable_by_key(|&(_, (prefix, _))| Reverse(prefix));
    let mut unclaimed = Pool::new(&AddressSet::everything());
    let mut members = Vec::new();
    for (span, (_, entry)) in networks {
        let claimed = unclaimed.take(span);
        if !entry.nomatch {
            members.extend(claimed);
        }
    }
    AddressSet::of(members)
}
