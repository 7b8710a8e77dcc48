//! Resolves parsed rules into the kernel rules that each back end would compile them to.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::addresses::{AddressSet, IpFamily};
use super::file::{
    Backend, Body, Filter, FirewallFile, Operand, ParsedRule, Problem, Scope, Skipped,
};
use super::rule::{Addresses, Cause, FirewallRule, GroupCall, KernelMatch, RuleDirection, Step};
use super::sets::{Names, Scopes, bad_prefix};

/// The kernel's limit on the length of an interface name.
const MAX_INTERFACE: usize = 15;
/// The longest group name that fits into the name of an iptables chain.
const MAX_GROUP: usize = 18;

#[derive(Clone, Debug, Default)]
pub(super) struct Group {
    rules: Arc<[FirewallRule]>,
    skipped: Vec<Skipped>,
    /// True if one of the rules does not compile, which makes pve-firewall abandon the group
    /// partway through.
    abandoned: bool,
}

pub(super) type Groups = HashMap<String, Group>;

#[derive(Clone, Copy)]
pub(super) struct RuleResolver<'a> {
    pub backend: Backend,
    pub scopes: Scopes<'a>,
    pub altnames: &'a [(String, String)],
}

/// The result of resolving the rules of one or more files.
#[derive(Default)]
pub(super) struct Resolved {
    pub steps: Vec<Step>,
    pub skipped: Vec<Skipped>,
    /// The rule that made pve-firewall abandon a called group.
    pub abandoned: Option<Skipped>,
    called: HashSet<String>,
}

impl RuleResolver<'_> {
    /// Resolves the security groups. pve-firewall compiles a group only when it is called, whereas
    /// proxmox-firewall compiles all of them.
    pub fn groups(
        backend: Backend,
        file: &FirewallFile,
        names: &Names,
        altnames: &[(String, String)],
        skipped: &mut Vec<Skipped>,
    ) -> Groups {
        let resolver = RuleResolver {
            backend,
            scopes: Scopes {
                own: None,
                cluster: names,
            },
            altnames,
        };
        let mut groups = Groups::new();
        for (name, drafts) in &file.groups {
            let mut group = resolver.group(file, drafts);
            if backend == Backend::Nftables {
                skipped.append(&mut group.skipped);
            }
            groups.insert(name.clone(), group);
        }
        groups
    }

    fn group(&self, file: &FirewallFile, drafts: &[ParsedRule]) -> Group {
        let mut rules = Vec::new();
        let mut skipped = Vec::new();
        for draft in drafts {
            let rule = match &draft.body {
                Body::Filter(filter) => self.rule(file, draft, filter),
                Body::Group(_) => Err(Problem::fatal(
                    "a group cannot call a group",
                    "call both from [RULES]",
                )),
            };
            match rule {
                Ok(rule) => rules.push(rule),
                Err(problem) if self.compiles(draft) => {
                    skipped.push(problem.at(&file.path, &draft.line))
                }
                Err(_) => {}
            }
        }
        let abandoned = self.backend == Backend::Iptables && !skipped.is_empty();
        if abandoned {
            for rule in &mut rules {
                rule.caveat = Some(
                    "Proxmox fails on another rule of this group, and may leave the group out",
                );
            }
        }
        Group {
            rules: rules.into(),
            skipped,
            abandoned,
        }
    }

    pub fn rules(&self, file: &FirewallFile, groups: &Groups, into: &mut Resolved) {
        for draft in &file.rules {
            let step = match &draft.body {
                Body::Filter(filter) => self.rule(file, draft, filter).map(Step::Rule),
                Body::Group(name) => self.call(draft, name, groups, into).map(Step::Call),
            };
            match step {
                Ok(step) => into.steps.push(step),
                Err(problem) if self.compiles(draft) => {
                    into.skipped.push(problem.at(&file.path, &draft.line))
                }
                Err(_) => {}
            }
        }
    }

    fn compiles(&self, draft: &ParsedRule) -> bool {
        let forwards = matches!(&draft.body, Body::Filter(filter) if filter.direction == RuleDirection::Forward);
        draft.enabled && !(forwards && self.backend == Backend::Iptables)
    }

    fn call(
        &self,
        draft: &ParsedRule,
        name: &str,
        groups: &Groups,
        into: &mut Resolved,
    ) -> Result<GroupCall, Problem> {
        let interface = self.interface(draft)?;
        let group = groups.get(name).ok_or_else(|| Problem {
            reason: format!("there is no group '{name}'"),
            fix: "define it in cluster.fw, and write its name in lower case".into(),
            stops_updates: self.backend == Backend::Nftables || name.len() > MAX_GROUP,
        })?;
        if draft.enabled && into.called.insert(name.into()) {
            into.skipped.extend_from_slice(&group.skipped);
            if group.abandoned {
                into.abandoned = group.skipped.first().cloned();
            }
        }
        Ok(GroupCall {
            line: draft.line.number,
            enabled: draft.enabled,
            interface,
            rules: group.rules.clone(),
        })
    }

    fn interface(&self, draft: &ParsedRule) -> Result<Option<String>, Problem> {
        let Some(written) = &draft.interface else {
            return Ok(None);
        };
        let name = self
            .altnames
            .iter()
            .find(|(altname, _)| altname == written)
            .map_or(written, |(_, name)| name);
        if name.len() > MAX_INTERFACE {
            return Err(Problem::fatal(
                format!("'{name}' is too long for an interface"),
                "use its real name",
            ));
        }
        Ok(Some(name.clone()))
    }

    fn rule(
        &self,
        file: &FirewallFile,
        draft: &ParsedRule,
        filter: &Filter,
    ) -> Result<FirewallRule, Problem> {
        let (source_family, source) = self.operand(filter.source.as_ref())?;
        let (destination_family, destination) = self.operand(filter.destination.as_ref())?;
        if let Some(problem) = &draft.compile_problem {
            return Err(problem.clone());
        }
        let mut cases = Vec::new();
        for (family, service) in &filter.services {
            let case = KernelMatch {
                family: *family,
                service: service.clone(),
                source: source.clone(),
                destination: destination.clone(),
            };
            match self.backend {
                Backend::Nftables => {
                    cases.extend(split_by_family(case, source_family, destination_family))
                }
                Backend::Iptables
                    if source_family
                        .iter()
                        .chain(&destination_family)
                        .all(|&f| *family == Some(f)) =>
                {
                    cases.push(case);
                }
                Backend::Iptables => {
                    let reason =
                        "the rule's alias is redefined with an address of the other family";
                    return Err(Problem::fatal(reason, "define the alias once"));
                }
            }
        }
        Ok(FirewallRule {
            file: file.path.clone(),
            line: draft.line.number,
            text: draft.line.text.clone(),
            comment: draft.comment.clone(),
            enabled: draft.enabled,
            direction: filter.direction,
            action: filter.action,
            interface: self.interface(draft)?,
            source,
            destination,
            called_at: None,
            cases,
            cause: Cause::Rule,
            caveat: None,
        })
    }

    /// Resolves a source or destination to its family and addresses. A set has no family, because
    /// it may contain both.
    fn operand(&self, operand: Option<&Operand>) -> Result<(Option<IpFamily>, Addresses), Problem> {
        Ok(match operand {
            None => (None, Addresses::Any),
            Some(Operand::Literal(family, set)) => (Some(*family), Addresses::Only(set.clone())),
            Some(Operand::Alias(alias)) => {
                let cidr = self.scopes.alias(alias)?;
                let network = cidr.network().ok_or_else(|| bad_prefix(cidr))?;
                (
                    Some(IpFamily::of(cidr.address)),
                    Addresses::Only(Arc::new(AddressSet::of([network]))),
                )
            }
            Some(Operand::Set(name)) => {
                let unscoped = name.scope == Scope::Unscoped && self.backend == Backend::Iptables;
                match self.scopes.set(name) {
                    Ok(set) => (None, Addresses::Only(set.clone())),
                    Err(_) if name.may_be_sdn_set() && (unscoped || name.scope == Scope::Sdn) => {
                        (None, Addresses::Unknown)
                    }
                    Err(problem) => return Err(problem),
                }
            }
        })
    }
}

/// Splits a match by address family as proxmox-firewall does. A kernel rule gets its family from
/// its protocol, else its source, else its destination, and a set produces one rule per family. An
/// address of the other family is then omitted, as if the rule did not specify it.
fn split_by_family(
    case: KernelMatch,
    source: Option<IpFamily>,
    destination: Option<IpFamily>,
) -> Vec<KernelMatch> {
    let source_is_set = source.is_none() && !matches!(case.source, Addresses::Any);
    let families = match case.family.or(source) {
        None if source_is_set && destination.is_some() => {
            vec![Some(IpFamily::V4), Some(IpFamily::V6)]
        }
        fixed => vec![fixed.or(destination)],
    };
    let keep = |addresses: &Addresses, address_family: Option<IpFamily>, family| {
        if address_family.is_none() || address_family == family {
            addresses.clone()
        } else {
            Addresses::Any
        }
    };
    let narrowed = |family| KernelMatch {
        family,
        service: case.service.clone(),
        source: keep(&case.source, source, family),
        destination: keep(&case.destination, destination, family),
    };
    families.into_iter().map(narrowed).collect()
}
