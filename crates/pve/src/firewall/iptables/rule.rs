//! Parses and validates one rule line as pve-firewall does.

use super::address;
use super::service::{ServiceOptions, non_zero};
use super::state::{ParseState, undefined};
use super::syntax::{alias_name, is_name, word};
use crate::firewall::addresses::IpFamily;
use crate::firewall::file::{
    Body, Filter, FirewallFileKind, Operand, ParsedRule, Problem, Scope, ScopedName, SourceLine,
};
use crate::firewall::names::{LOG_LEVELS, is_digits};
use crate::firewall::rule::{Action, RuleDirection};
use crate::value::is_space;

#[derive(Default)]
struct RuleOptions<'a> {
    interface: Option<&'a str>,
    source: Option<&'a str>,
    destination: Option<&'a str>,
    service: ServiceOptions<'a>,
}

impl<'a> RuleOptions<'a> {
    /// Parses a rule's options. Exactly one space must separate an option from its value. If an
    /// option is repeated, the last value wins.
    fn parse(mut text: &'a str, is_call: bool) -> Result<Self, Problem> {
        let mut options = Self::default();
        while !text.is_empty() {
            let rest = options.take(text, is_call).ok_or_else(|| {
                let fix = if is_call {
                    "a GROUP line takes only -i"
                } else {
                    "use -i, -p, -source, -dest, -sport, -dport, -icmp-type and -log, each followed by \
                     exactly one space and its value"
                };
                Problem::skipped(format!("'{text}' is not understood"), fix)
            })?;
            text = rest.trim_start_matches(is_space);
        }
        Ok(options)
    }

    /// Parses the first option and returns the remaining text. `is_call` is true for a `GROUP`
    /// line.
    fn take(&mut self, text: &'a str, is_call: bool) -> Option<&'a str> {
        let (name, rest) = text.split_once(' ')?;
        let slot = match name {
            "-i" => &mut self.interface,
            _ if is_call => return None,
            "-p" | "-proto" | "--proto" => &mut self.service.protocol,
            "-dport" | "--dport" => &mut self.service.ports,
            "-sport" | "--sport" => &mut self.service.source_ports,
            "-icmp-type" | "--icmp-type" => &mut self.service.icmp_type,
            "-source" | "--source" => &mut self.source,
            "-dest" | "--dest" => &mut self.destination,
            "-log" | "--log" => {
                return LOG_LEVELS.iter().find_map(|level| rest.strip_prefix(level));
            }
            _ => return None,
        };
        let (value, rest) = word(rest)?;
        *slot = Some(value);
        Some(rest)
    }
}

fn is_interface(name: &str) -> bool {
    let (base, number) = name.split_once([':', '.']).unwrap_or((name, "0"));
    (2..=21).contains(&base.len())
        && base.starts_with(|c: char| c.is_ascii_alphabetic())
        && base.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        && is_digits(number)
}

fn action(text: &str) -> Result<(Option<&str>, Action), Problem> {
    let call = text
        .strip_suffix(')')
        .and_then(|text| text.rsplit_once('('));
    let (name, action) = match call {
        Some((name, action)) if !name.is_empty() => (Some(name), action),
        _ => (None, text),
    };
    let action = Action::parse(action).ok_or_else(|| {
        Problem::skipped(
            format!("'{action}' is not an action"),
            "write ACCEPT, DROP or REJECT, in upper case",
        )
    })?;
    Ok((non_zero(name), action))
}

/// Parses a rule. Returns `None` for an invalid rule that is disabled, which is not worth
/// reporting.
pub(super) fn parse(
    state: &mut ParseState<'_>,
    line: &SourceLine,
    in_group: bool,
) -> Result<Option<ParsedRule>, Problem> {
    match parse_rule(state, line, in_group) {
        Err(_) if line.text.starts_with('|') => Ok(None),
        result => result.map(Some),
    }
}

fn parse_rule(
    state: &mut ParseState<'_>,
    line: &SourceLine,
    in_group: bool,
) -> Result<ParsedRule, Problem> {
    let (text, comment) = match line.text.split_once('#') {
        Some((text, comment)) => (text, Some(comment)),
        None => (line.text.as_str(), None),
    };
    let not_a_rule = || {
        Problem::skipped(
            "the line is not a valid rule",
            "start it like 'IN ACCEPT' or 'GROUP name'",
        )
    };
    let (first, rest) = word(text.strip_prefix('|').unwrap_or(text)).ok_or_else(not_a_rule)?;
    let (second, rest) = word(rest.trim_start_matches(is_space)).ok_or_else(not_a_rule)?;
    let is_call = first.eq_ignore_ascii_case("group");
    let options = RuleOptions::parse(rest.trim_start_matches(is_space), is_call)?;
    record_lookups(state, &options);

    let mut compile_problem = None;
    let body = if !is_call {
        let direction = RuleDirection::parse(first).ok_or_else(not_a_rule)?;
        Body::Filter(filter(
            state,
            direction,
            second,
            &options,
            &mut compile_problem,
        )?)
    } else if in_group {
        return Err(Problem::skipped(
            "a group cannot call a group",
            "call both from [RULES]",
        ));
    } else if is_name(second) {
        Body::Group(second.into())
    } else {
        return Err(undefined("group", second));
    };
    let interface = non_zero(options.interface);
    if let Some(name) = interface {
        check_interface(state, name, in_group)?;
    }
    Ok(ParsedRule {
        line: SourceLine {
            number: line.number,
            text: text.trim_end_matches(is_space).into(),
        },
        comment: comment.map(|comment| comment.trim_matches(is_space).into()),
        enabled: !text.starts_with('|'),
        interface: interface.map(Into::into),
        body,
        compile_problem,
    })
}

/// Mirrors a side effect in pve-firewall: looking up a name can enable the alias or set sections of
/// `host.fw`.
fn record_lookups(state: &mut ParseState<'_>, options: &RuleOptions<'_>) {
    for text in options.source.iter().chain(&options.destination) {
        if let Some(set) = text.strip_prefix('+').map(ScopedName::split) {
            state.accepts_sets |=
                is_name(&set.name) && !state.cluster().sets.contains_key(&set.name);
        } else if let Some(ScopedName { scope, name }) = alias_name(text) {
            state.accepts_aliases |=
                scope != Scope::Datacenter || !state.cluster().aliases.contains_key(&name);
        }
    }
}

fn check_interface(state: &ParseState<'_>, name: &str, in_group: bool) -> Result<(), Problem> {
    if in_group {
        Err(Problem::skipped(
            "a group's rule cannot have -i",
            "put -i on the GROUP line",
        ))
    } else if state.context.kind == FirewallFileKind::Guest
        && !name.strip_prefix("net").is_some_and(is_digits)
    {
        Err(Problem::skipped(
            format!("'{name}' is not a NIC"),
            "write it like '-i net0'",
        ))
    } else if !is_interface(name) {
        Err(Problem::skipped(
            format!("'{name}' is not an interface"),
            "name one interface, without a wildcard",
        ))
    } else {
        Ok(())
    }
}

fn filter(
    state: &ParseState<'_>,
    direction: RuleDirection,
    verb: &str,
    options: &RuleOptions<'_>,
    compile_problem: &mut Option<Problem>,
) -> Result<Filter, Problem> {
    let (macro_name, action) = action(verb)?;
    if direction == RuleDirection::Forward && state.context.kind == FirewallFileKind::Guest {
        return Err(Problem::skipped(
            "a guest has no FORWARD rules",
            "write IN or OUT",
        ));
    } else if direction == RuleDirection::Forward && action == Action::Reject {
        return Err(Problem::skipped(
            "a FORWARD rule cannot reject",
            "write DROP",
        ));
    }
    let service = options
        .service
        .read(state.context.services, compile_problem)?;
    let source = non_zero(options.source)
        .map(|text| operand(state, text, compile_problem))
        .transpose()?;
    let destination = non_zero(options.destination)
        .map(|text| operand(state, text, compile_problem))
        .transpose()?;

    let of_operands = source
        .iter()
        .chain(&destination)
        .filter_map(|operand| family_of(state, operand));
    let mut families = of_operands.chain(options.service.family());
    let family = families.next();
    if families.any(|other| Some(other) != family) {
        return Err(address::mixed_families());
    }
    let services = match macro_name {
        Some(name) => {
            options
                .service
                .with_macro(name, family, state.context.services, compile_problem)?
        }
        None => vec![(family, service)],
    };
    Ok(Filter {
        direction,
        action,
        services,
        source,
        destination,
    })
}

/// Parses the value of `-source` or `-dest`. A name only has to exist in some scope here. Its scope
/// is checked when the rule is compiled.
fn operand(
    state: &ParseState<'_>,
    text: &str,
    compile_problem: &mut Option<Problem>,
) -> Result<Operand, Problem> {
    let files = [&state.file, state.cluster()];
    if let Some(set) = text.strip_prefix('+').map(ScopedName::split) {
        let known =
            set.may_be_sdn_set() || files.iter().any(|file| file.sets.contains_key(&set.name));
        let valid = known && is_name(&set.name) && text.len() <= 65;
        if valid {
            Ok(Operand::Set(set))
        } else {
            Err(undefined("set", &text[1..]))
        }
    } else if let Some(alias) = alias_name(text) {
        let valid = files
            .iter()
            .any(|file| file.aliases.contains_key(&alias.name))
            && text.len() <= 64;
        if valid {
            Ok(Operand::Alias(alias))
        } else {
            Err(undefined("alias", text))
        }
    } else {
        address::list(text, compile_problem)
    }
}

fn family_of(state: &ParseState<'_>, operand: &Operand) -> Option<IpFamily> {
    match operand {
        Operand::Literal(family, _) => Some(*family),
        Operand::Alias(alias) => state
            .find_alias(alias)
            .map(|cidr| IpFamily::of(cidr.address)),
        Operand::Set(_) => None,
    }
}
